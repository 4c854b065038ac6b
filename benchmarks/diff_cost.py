"""The time and peak memory of `diff`.

usage: python benchmarks/diff_cost.py RUN RUN [diff's options]
"""

import sys

from measuring import cost_of

TARGET_SECONDS = 5
TARGET_BYTES = 500e6

if __name__ == "__main__":
    cost = cost_of("diff", *sys.argv[1:], shown=True)
    print(f"Cost: {cost.seconds:.1f} s ({cost.seconds / TARGET_SECONDS:.2f} of the target), ", end="")
    print(f"{cost.largest_process_bytes / 1e6:.0f} MB ({cost.largest_process_bytes / TARGET_BYTES:.2f})")
