"""What ten times the output length costs the suite, reference aside. It uses AN INSTANT STUB, not vLLM.

usage: python benchmarks/length.py [WORD...]        words keep only the rows whose name has one of them

Each size is one whole run of own traffic in one process, with every reply rule and pooled rule. Start-up is part of
both, so the time that a token adds is shown too. It would rise with the length if anything were quadratic.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import stub
from measuring import Cost, cost_of

from vllm_conformance.results.folder import RunFolder
from vllm_conformance.wire.request import NEUTRAL

TARGET_TIME, TARGET_MEMORY = 11, 1.5
ROWS: dict[str, tuple[int, int, dict[str, Any]]] = {
    "64 at once": (64, 8192, {}),
    "16 at once, longest": (16, 32_768, {}),
    "5 alternatives": (8, 8192, {"logprobs": 5}),
    "groups of 8": (4, 8192, {"n": 8}),
    "groups of 16": (2, 8192, {"n": 16}),
    "streamed": (16, 8192, {"stream": True}),
}
"""The number of prompts, the longer length, and what differs from one logprob a token."""


def measure(url: str, prompts: int, length: int, settings: dict[str, Any]) -> tuple[Cost, int]:
    sampling = NEUTRAL | {"max_tokens": length, "ignore_eos": True, "logprobs": 0} | settings
    with tempfile.TemporaryDirectory() as scratch:
        file, out = Path(scratch, "prompts.jsonl"), Path(scratch, "run")
        file.write_text("".join(json.dumps({"token_ids": [nth, 1, 2]}) + "\n" for nth in range(prompts)))
        own = ["--only", "rollout.own-traffic", "--prompts", file, "--sampling", json.dumps(sampling)]
        cost = cost_of("run", "--url", url, *own, "--out", out)
        report, tokens = RunFolder(out).load(), prompts * length * settings.get("n", 1)
    if cost.status or report.coverage["generated_tokens"] < tokens:
        sys.exit(f"The run on the stub went wrong: {report.findings} {report.problems}")
    return cost, tokens


def main(words: list[str]) -> None:
    print(f"Our CPU time and peak memory. Targets: {TARGET_TIME} and {TARGET_MEMORY} times.")
    with stub.running() as url:
        for name, (prompts, length, settings) in ROWS.items():
            if words and not any(word in name for word in words):
                continue
            lengths = round(length / 10), length
            (short, few), (long, many) = (measure(url, prompts, each, settings) for each in lengths)
            print(
                f"{name + ':':21} {lengths[0]:4} and {length:5} tokens, "
                f"{short.cpu_seconds:.1f} and {long.cpu_seconds:4.1f} s ({long.cpu_seconds / short.cpu_seconds:.1f} "
                f"times, {(long.cpu_seconds - short.cpu_seconds) / (many - few) * 1e6:3.0f} microseconds a token), "
                f"{short.largest_process_bytes / 1e6:3.0f} and {long.largest_process_bytes / 1e6:3.0f} MB "
                f"({long.largest_process_bytes / short.largest_process_bytes:.2f} times)",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
