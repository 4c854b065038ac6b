"""What ten times the rollouts cost an audit, and what an audit costs beyond its forward passes. Run it on an idle CPU.

usage: python benchmarks/audit_scale.py MODEL [ROLLOUTS [LENGTH]]

It audits three JSONL files with the real command: one rollout, ROLLOUTS (1,000) of up to LENGTH tokens (128), and ten
times as many. transformers draws them in bfloat16, in groups of eight, since copies of recorded rollouts would share
their forward passes. The one rollout gives the cost of starting, and each ratio of times is shown without it too.

Memory is the peak of the command plus the peak of its reference process. The command's is also shown alone, since
torch and the weights would hide its growth. It grows until three batches are under way, so the smaller
file should have about 100,000 tokens.

The bare passes are `model(input_ids)` on every rollout and nothing else, with the model loaded, one at a time or in
padded batches, whichever is faster. There are two, as in an audit: float32 for the reference, and bfloat16 for what
rounding explains. Where the CPU has no bfloat16 kernels, both sides use the reference's faster stand-ins for them. The
bare passes are timed on the smaller file, and count ten times against the larger.
"""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from measuring import cost_of
from reference_speed import bare

from vllm_conformance.reference.launch import orders_for
from vllm_conformance.reference.model import load_model
from vllm_conformance.reference.rounding import in_precision
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.servers.catalog import resolve_model
from vllm_conformance.servers.model_facts import load_model_facts

GROWTH, MOST_TIME, MOST_MEMORY, MOST_OVER_BARE = 10, 11, 1.5, 1.3
GROUP, AT_ONCE, PROMPT_LENGTH = 8, 128, 16
ROUNDS = 2
MIB = 2**20


@dataclass(frozen=True)
class Audit:
    seconds: float
    cpu_seconds: float
    command_bytes: int
    reference_bytes: int

    @property
    def all_bytes(self) -> int:
        return self.command_bytes + self.reference_bytes


def drawn(model: Any, count: int, length: int, vocabulary: int) -> Iterator[dict[str, Any]]:
    """Healthy rollouts, of between half the length and all of it."""
    for first in range(0, count, AT_ONCE):
        prompts = torch.randint(vocabulary, (AT_ONCE // GROUP, PROMPT_LENGTH)).repeat_interleave(GROUP, 0)
        prompts = last = prompts[: count - first]
        cache, tokens, logprobs = None, [], []
        for _ in range(length):
            output = model(last, cache=cache, use_cache=True, logits_to_keep=1)
            cache, scores = output.past_key_values, output.logits[:, -1].float().log_softmax(1)
            tokens.append(last := torch.multinomial(scores.exp(), 1))
            logprobs.append(scores.gather(1, last))
        for prompt, its_tokens, its_logprobs in zip(prompts, torch.cat(tokens, 1), torch.cat(logprobs, 1), strict=True):
            end = int(torch.randint(length // 2, length + 1, ()))
            yield {
                "prompt_token_ids": prompt.tolist(),
                "token_ids": its_tokens[:end].tolist(),
                "logprobs": its_logprobs[:end].tolist(),
                "finish_reason": "length",
                "sampling_params": {"temperature": 1.0, "max_tokens": end, "ignore_eos": True},
            }


def audit(lines: list[str], model: str) -> Audit:
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "rollouts.jsonl")).write_text("\n".join(lines))
        out = Path(scratch, "run")
        cost = cost_of("audit", file, "--model", model, "--reference=cpu", "--reference-dtype=float32", "--out", out)
        report = RunFolder(out).load() if (out / "report.json").exists() else None
    if cost.status or not (report and report.audit) or report.audit["rollouts"]["compared"] != len(lines):
        said = [*report.problems, *(each.likely_cause for each in report.findings)] if report else []
        sys.exit(f"The audit of {len(lines):,} rollouts did not pass them all, so its cost says nothing: {said}")
    found = Audit(cost.seconds, cost.cpu_seconds, cost.peak_bytes, report.audit["reference"]["peak_bytes"])
    print(
        f"{len(lines):,} rollouts, {report.audit['tokens']['compared']:,} tokens: {found.seconds:.1f} s, "
        f"{found.cpu_seconds:.1f} s of CPU, {found.command_bytes / MIB:.0f} MiB and "
        f"{found.reference_bytes / MIB:.0f} MiB in the reference process",
        flush=True,
    )
    return found


def bare_cost(model: Any, sequences: list[tuple[int, ...]]) -> tuple[float, float]:
    """Seconds on the clock and of CPU."""
    costs = []
    for batched in (True, False) * ROUNDS:
        started, cpu_started = time.monotonic(), time.process_time()
        bare(model, sequences, batched)
        costs.append((time.monotonic() - started, time.process_time() - cpu_started))
    return min(costs)


def main(model: str, rollouts: str = "1000", length: str = "128") -> None:
    entry, count = resolve_model(model), int(rollouts)
    vocabulary = load_model_facts(entry, []).vocab_size
    loaded = load_model(orders_for(entry, "cpu", "float32", vocabulary, print, "bfloat16", 0))
    with torch.no_grad():
        with in_precision(loaded, "bfloat16"):
            lines = list(map(json.dumps, drawn(loaded, GROWTH * count, int(length), vocabulary)))
        sequences = [(*each["prompt_token_ids"], *each["token_ids"][:-1]) for each in map(json.loads, lines[:count])]
        single, single_cpu = bare_cost(loaded, sequences)
        with in_precision(loaded, "bfloat16"):
            half, half_cpu = bare_cost(loaded, sequences)
    print(f"Bare passes over {count:,} rollouts: {single:.1f} s in float32 and {half:.1f} s in bfloat16", flush=True)
    start, small, large = (audit(lines[:size], model) for size in (1, count, GROWTH * count))

    work, floor = large.seconds - start.seconds, GROWTH * (single + half)
    rows = {
        "Time for ten times the rollouts": (large.seconds / small.seconds, MOST_TIME),
        "The same, without the start": (work / (small.seconds - start.seconds), MOST_TIME),
        "Memory for ten times the rollouts": (large.all_bytes / small.all_bytes, MOST_MEMORY),
        "The same, of the command alone": (large.command_bytes / small.command_bytes, MOST_MEMORY),
        "Time of the larger audit over its bare passes": (large.seconds / floor, MOST_OVER_BARE),
        "The same, without its start": (work / floor, MOST_OVER_BARE),
        "The same, in CPU time": (
            (large.cpu_seconds - start.cpu_seconds) / (GROWTH * (single_cpu + half_cpu)),
            MOST_OVER_BARE,
        ),
    }
    print("\n| Ratio | Measured | Target |\n|---|---|---|")
    for name, (ratio, target) in rows.items():
        print(f"| {name} | {ratio:.2f} | {target} |")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
