"""Writes verl's gen_batch.dp or tq_batch.pt as JSONL for `vllm-conformance audit`.

    python from_verl.py gen_batch.dp rollouts.jsonl

Run it in verl's environment, and only on a file of your own: loading a pickle runs code from it.
"""

import json
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch


def load(path: Path) -> Any:
    if path.suffix == ".pt":
        return torch.load(path, map_location="cpu", weights_only=False)["tensordict"]
    return pickle.loads(path.read_bytes()).batch


def lines(batch: Any) -> Iterator[dict[str, Any]]:
    names = set(batch.keys())
    if "rollout_log_probs" not in names:
        sys.exit("The batch has no logprobs. Set actor_rollout_ref.rollout.calculate_log_probs=True.")
    for row in range(batch["prompts"].size(0)):
        prompt, mask = batch["prompts"][row], batch["response_mask"][row]
        # gen_batch.dp pads the prompt on the left and the response on the right. tq_batch.pt has no padding.
        start = int((batch["attention_mask"][row][: len(prompt)] == 0).sum()) if "attention_mask" in names else 0
        end = int(mask.nonzero().max()) + 1 if mask.any() else 0
        line = {
            "prompt_token_ids": prompt[start:],
            "token_ids": batch["responses"][row][:end],
            "logprobs": batch["rollout_log_probs"][row][:end],
            "loss_mask": mask[:end],
        }
        if "routed_experts" in names and end:
            line["routed_experts"] = batch["routed_experts"][row][start : len(prompt) + end - 1]
        yield {name: values.tolist() for name, values in line.items()}


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    batch = load(Path(sys.argv[1]))
    with Path(sys.argv[2]).open("w") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines(batch))
