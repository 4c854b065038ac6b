"""Counts and names GPUs without importing torch."""

import os
import platform
import re
import subprocess
from collections import Counter
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path

_IDLE_SHARE = 0.05  # vLLM takes 90% of a GPU by default.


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


def free_gpus() -> list[str]:
    """Those of `gpu_names` whose memory nobody holds. One whose use cannot be read counts as free."""
    busy: set[str] = set()
    for line in _nvidia_smi("--query-gpu=index,uuid,memory.used,memory.total", "--format=csv,noheader,nounits"):
        with suppress(ValueError):
            index, uuid, used, total = (field.strip() for field in line.split(","))
            busy |= {index, uuid} if float(used) > _IDLE_SHARE * float(total) else set()
    return [name for name in gpu_names() if name not in busy]


@cache
def hardware() -> str:
    """This machine, for a report's provenance."""
    processor = platform.machine()
    with suppress(OSError):
        names = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
        processor = names[0] if names else processor
    gpus = Counter(line.partition(": ")[2].partition(" (UUID")[0] for line in _nvidia_listing())
    return ", ".join(f"{count} x {name}" for name, count in [*gpus.items(), (processor, os.cpu_count() or 1)])


def _nvidia_gpus() -> int:
    return len(_nvidia_listing())


def _nvidia_listing() -> list[str]:
    return [line for line in _nvidia_smi("--list-gpus") if line.startswith("GPU ")]


def _nvidia_smi(*arguments: str) -> list[str]:
    try:
        listing = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return []
    return listing.stdout.splitlines()


def _amd_gpus() -> int:
    try:
        return sum(int(node.read_text()) != 0 for node in Path("/sys/class/kfd/kfd/topology/nodes").glob("*/gpu_id"))
    except (OSError, ValueError):
        return 0
