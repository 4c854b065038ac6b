"""Writes SkyRL's dump of a training batch as JSONL for `vllm-conformance audit`.

    python from_skyrl.py dumped_data/global_step_1_training_input.pkl rollouts.jsonl

Run it in SkyRL's environment, and only on a file of your own: loading a pickle runs code from it.
"""

import json
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def lines(batch: Any, copies: int) -> Iterator[dict[str, Any]]:
    """The last `copies` rows only fill the batch up."""
    if batch.get("rollout_logprobs") is None:
        sys.exit("The batch has no logprobs. Set generator.sampling_params.logprobs=1.")
    for row in range(len(batch["sequences"]) - copies):
        # Everything is padded on the left.
        ids, is_response = batch["sequences"][row][batch["attention_mask"][row] > 0], batch["response_mask"][row] > 0
        mask = batch["loss_mask"][row][is_response] > 0
        start, end = len(ids) - len(mask), int(mask.nonzero().max()) + 1 if mask.any() else 0
        line = {
            "prompt_token_ids": ids[:start],
            "token_ids": ids[start : start + end],
            "logprobs": batch["rollout_logprobs"][row][is_response][:end],
            "loss_mask": mask[:end],
        }
        if batch.get("action_log_probs") is not None:
            line["trainer_logprobs"] = batch["action_log_probs"][row][is_response][:end]
        if batch.get("rollout_expert_indices") is not None and end:
            line["routed_experts"] = batch["rollout_expert_indices"][row][: start + end - 1]
        yield {name: values.tolist() for name, values in line.items()}


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    batch = pickle.loads(Path(sys.argv[1]).read_bytes())
    with Path(sys.argv[2]).open("w") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines(batch, batch.metadata.get("pad_size", 0)))
