"""How fast a server the suite could keep busy, and how its cost grows. It uses AN INSTANT STUB, not vLLM.

usage: python benchmarks/throughput.py [REQUESTS]

Each size is one whole `replay` in one process: start-up, sending, recording, schemas, the reply rules, the pooled test
and the reports. The cases are stored, so the time to draw them is left out.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_conformance.contract.clause import Phase
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.runner.suites import all_clauses
from vllm_conformance.wire.cases import add_case
from vllm_conformance.wire.request import NEUTRAL, Request

BATCH = 32
TARGET_RATE, TARGET_TIME, TARGET_MEMORY = 200, 11, 1.5
COMMAND = [sys.executable, "-m", "vllm_conformance"]
SETTINGS: list[dict[str, Any]] = [{}, {}, {"temperature": 0.0}, {"top_k": 3}]
RULES = [clause.id for clause in all_clauses() if clause.phase == Phase.RECORDING]


@dataclass(frozen=True)
class Cost:
    requests: int
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def measure(url: str, source: RunFolder, requests: int) -> Cost:
    shutil.rmtree(source.cases)
    for first in range(0, requests, BATCH):
        params = NEUTRAL | {"max_tokens": 16, "logprobs": 5, "ignore_eos": True}
        case = [Request("generate", [nth, 1, 2, 3], params | SETTINGS[nth % 4]) for nth in range(first, first + BATCH)]
        add_case(source.cases, "traffic.mixed", case)
    out, started = RunFolder(source.path.with_name(str(requests))), time.monotonic()
    words = [*COMMAND, "replay", str(source.path), ",".join(RULES), "--url", url, "--out", str(out.path)]
    _, _, usage = os.wait4(subprocess.Popen(words, stdout=subprocess.DEVNULL).pid, 0)
    seconds, report = time.monotonic() - started, out.load()
    if report.findings or report.problems or report.requests < requests:
        sys.exit(f"The run on the stub went wrong: {report.findings} {report.problems}")
    cost = Cost(report.requests, seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)
    print(
        f"Stub, {cost.requests} requests, {report.outcomes['pass']} rules met: {cost.seconds:.1f} s, "
        f"{cost.requests / cost.cpu_seconds:.0f} checked requests a second of one core, {cost.peak_bytes / 1e6:.0f} MB",
        flush=True,
    )
    return cost


def main(requests: int = 2000) -> None:
    stub = subprocess.Popen([sys.executable, Path(__file__).with_name("stub.py")], stdout=subprocess.PIPE, text=True)
    assert stub.stdout
    with stub, tempfile.TemporaryDirectory() as scratch:
        try:
            url, source = stub.stdout.readline().strip(), RunFolder(Path(scratch, "source"))
            probing = [*COMMAND, "run", "--url", url, "--only", "isolation.own-tokens", "--out", str(source.path)]
            subprocess.run(probing, stdout=subprocess.DEVNULL, check=False)
            small, large = (measure(url, source, factor * requests) for factor in (1, 10))
        finally:
            stub.terminate()
    print(f"Rate:   {large.requests / large.cpu_seconds / TARGET_RATE:.2f} times the target of {TARGET_RATE}")
    print(f"Time:   {large.seconds / small.seconds:.1f} times, for ten times the requests (target: {TARGET_TIME})")
    print(f"Memory: {large.peak_bytes / small.peak_bytes:.2f} times (target: {TARGET_MEMORY})")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
