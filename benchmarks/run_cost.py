"""The time of one run, and the peak memory of its own processes together, apart from the reference's.

usage: python benchmarks/run_cost.py --url URL [run's options]
"""

import sys

from measuring import cost_of

TARGET_SECONDS = 180
TARGET_BYTES = 1e9

if __name__ == "__main__":
    cost = cost_of("run", *sys.argv[1:], shown=True)
    print(f"Cost:     {cost.seconds:.0f} s ({cost.seconds / TARGET_SECONDS:.2f} of the target), ", end="")
    print(f"{cost.peak_bytes / 1e6:.0f} MB ({cost.peak_bytes / TARGET_BYTES:.2f})")
    sys.exit(cost.status)
