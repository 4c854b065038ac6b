"""Counts GPUs without importing torch."""

import os
import subprocess
from itertools import takewhile
from pathlib import Path


def gpu_count() -> int:
    """The number of GPUs that a server started from here could use."""
    present = _nvidia_gpus() or _amd_gpus()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return present
    # CUDA stops reading the list at its first invalid entry, such as "" or -1.
    names = (name.strip() for name in visible.split(","))
    return min(present, len(list(takewhile(lambda name: name.isdigit() or name.startswith(("GPU-", "MIG-")), names))))


def gpu_names() -> list[str]:
    """Those GPUs, as CUDA_VISIBLE_DEVICES names them."""
    visible, count = os.environ.get("CUDA_VISIBLE_DEVICES"), gpu_count()
    return [name.strip() for name in visible.split(",")][:count] if visible else list(map(str, range(count)))


def _nvidia_gpus() -> int:
    try:
        listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return sum(line.startswith("GPU ") for line in listing.stdout.splitlines())


def _amd_gpus() -> int:
    try:
        return sum(int(node.read_text()) != 0 for node in Path("/sys/class/kfd/kfd/topology/nodes").glob("*/gpu_id"))
    except (OSError, ValueError):
        return 0
