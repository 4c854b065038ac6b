"""The time and peak memory of `diff`.

usage: python benchmarks/diff_cost.py RUN RUN [diff's options]
"""

import os
import subprocess
import sys
import time

TARGET_SECONDS = 5
TARGET_BYTES = 500e6

if __name__ == "__main__":
    started = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "vllm_conformance", "diff", *sys.argv[1:]])
    peak = os.wait4(process.pid, 0)[2].ru_maxrss * 1024
    seconds = time.monotonic() - started
    print(f"Cost: {seconds:.1f} s ({seconds / TARGET_SECONDS:.2f} of the target), ", end="")
    print(f"{peak / 1e6:.0f} MB ({peak / TARGET_BYTES:.2f})")
