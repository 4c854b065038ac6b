"""The time of one run, and the peak memory of its own processes together, apart from the reference's.

usage: python benchmarks/run_cost.py --url URL [run's options]
"""

import subprocess
import sys
import time
from contextlib import suppress

import psutil

TARGET_SECONDS = 180
TARGET_BYTES = 1e9


def own_memory(root: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            if "vllm_conformance.reference.worker" not in process.cmdline():
                total += process.memory_info().rss
    return total


def main(options: list[str]) -> int:
    started, peak = time.monotonic(), 0
    run = subprocess.Popen([sys.executable, "-m", "vllm_conformance", "run", *options])
    root = psutil.Process(run.pid)
    while run.poll() is None:
        peak = max(peak, own_memory(root))
        time.sleep(0.5)
    seconds = time.monotonic() - started
    time_share, memory_share = seconds / TARGET_SECONDS, peak / TARGET_BYTES
    print(f"Cost:     {seconds:.0f} s ({time_share:.2f} of the target), {peak / 1e6:.0f} MB ({memory_share:.2f})")
    return run.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
