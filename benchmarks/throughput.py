"""How fast a server the suite could keep busy, and how its cost grows. It uses AN INSTANT STUB, not vLLM.

usage: python benchmarks/throughput.py [REQUESTS]

Each size is one whole `replay` in one process: start-up, sending, recording, schemas, the reply rules, the pooled test
and the reports. The cases are stored, so the time to draw them is left out.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import stub
from measuring import Cost, cost_of

from vllm_conformance.families.own_traffic import CLAUSE
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.wire.cases import add_case
from vllm_conformance.wire.request import NEUTRAL, Request

BATCH = 32
TARGET_RATE, TARGET_TIME, TARGET_MEMORY = 200, 11, 1.5
SETTINGS: list[dict[str, Any]] = [{}, {}, {"temperature": 0.0}, {"top_k": 3}]


def measure(url: str, source: RunFolder, requests: int) -> Cost:
    shutil.rmtree(source.cases)
    for first in range(0, requests, BATCH):
        params = NEUTRAL | {"max_tokens": 16, "logprobs": 5, "ignore_eos": True}
        case = [Request("generate", [nth, 1, 2, 3], params | SETTINGS[nth % 4]) for nth in range(first, first + BATCH)]
        add_case(source.cases, CLAUSE, case)
    out = RunFolder(source.path.with_name(str(requests)))
    cost = cost_of("replay", source.path, CLAUSE, "--url", url, "--out", out.path)
    report = out.load()
    if report.findings or report.problems or report.requests < requests:
        sys.exit(f"The run on the stub went wrong: {report.findings} {report.problems}")
    print(
        f"Stub, {requests} requests: {cost.seconds:.1f} s, "
        f"{requests / cost.cpu_seconds:.0f} checked requests a second of one core, "
        f"{cost.largest_process_bytes / 1e6:.0f} MB",
        flush=True,
    )
    return cost


def main(requests: int = 2000) -> None:
    with stub.running() as url, tempfile.TemporaryDirectory() as scratch:
        source = RunFolder(Path(scratch, "source"))
        (prompts := Path(scratch, "prompts.jsonl")).write_text('{"token_ids": [1]}')
        cost_of("run", "--url", url, "--only", CLAUSE, "--prompts", prompts, "--out", source.path)
        small, large = (measure(url, source, factor * requests) for factor in (1, 10))
    print(f"Rate:   {10 * requests / large.cpu_seconds / TARGET_RATE:.2f} times the target of {TARGET_RATE}")
    print(f"Time:   {large.seconds / small.seconds:.1f} times, for ten times the requests (target: {TARGET_TIME})")
    print(f"Memory: {large.largest_process_bytes / small.largest_process_bytes:.2f} times (target: {TARGET_MEMORY})")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
