"""What the benchmarks share: one command of the suite, and what it cost."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event, Thread

import httpx
import psutil

from vllm_conformance.results.folder import RunFolder

CHECKOUT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Cost:
    status: int
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    """Of its processes together, apart from the reference's."""
    largest_process_bytes: int


def cost_of(*words: object, checkout: Path = CHECKOUT, shown: bool = False) -> Cost:
    """Runs `vllm-conformance WORDS` from the source of that checkout."""
    started, peak, ended = time.monotonic(), 0, Event()
    process = subprocess.Popen(
        [sys.executable, "-m", "vllm_conformance", *map(str, words)],
        env=os.environ | {"PYTHONPATH": str(checkout.resolve() / "src")},
        stdout=None if shown else subprocess.DEVNULL,
    )

    def watch_memory(root: psutil.Process) -> None:
        nonlocal peak
        while not ended.wait(0.25):
            peak = max(peak, _own_memory(root))

    Thread(target=watch_memory, args=(psutil.Process(process.pid),), daemon=True).start()
    _, status, usage = os.wait4(process.pid, 0)
    ended.set()
    seconds, cpu_seconds = time.monotonic() - started, usage.ru_utime + usage.ru_stime
    return Cost(os.waitstatus_to_exitcode(status), seconds, cpu_seconds, peak, usage.ru_maxrss * 1024)


def _own_memory(root: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            if "vllm_conformance.reference.worker" not in process.cmdline():
                total += process.memory_info().rss
    return total


def cold_run(url: str, options: Sequence[str], out: Path, checkout: Path = CHECKOUT) -> Cost:
    """A run that passes, from an empty prefix cache. The server must be in dev mode."""
    reset_cache(url)
    cost = cost_of("run", "--url", url, *options, "--out", out, checkout=checkout)
    if cost.status:
        report = RunFolder(out).load() if (out / "report.json").exists() else None
        causes = (
            [*report.problems, *(each.clause for each in report.findings if not each.known_fault)] if report else []
        )
        sys.exit(f"The run from {checkout} ended with status {cost.status}, so its time says nothing: {causes}")
    return cost


def reset_cache(url: str) -> None:
    httpx.post(f"{url}/reset_prefix_cache", trust_env=False).raise_for_status()
