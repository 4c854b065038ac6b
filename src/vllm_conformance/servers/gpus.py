"""Counts and names GPUs, and reads their memory, without torch: a CUDA context would itself take memory from each."""

import os
import platform
import re
import subprocess
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

VISIBLE = "CUDA_VISIBLE_DEVICES"

_ORDER, _BY_BUS = "CUDA_DEVICE_ORDER", "PCI_BUS_ID"
_IDLE_SHARE = 0.05
_DESKTOP_BYTES = 2 * 2**30
_RELEASE_SECONDS = 20


@dataclass(frozen=True)
class GpuMemory:
    used: int
    total: int

    @property
    def free(self) -> int:
        return self.total - self.used

    @property
    def busy(self) -> bool:
        """With a job, and not just a display."""
        return self.used > max(_IDLE_SHARE * self.total, _DESKTOP_BYTES)


def gpu_count() -> int:
    """The number of GPUs that a server started from here could use."""
    present = _nvidia_gpus() or _amd_gpus()
    visible = os.environ.get(VISIBLE)
    if visible is None:
        return present
    # CUDA stops reading the list at its first invalid entry, such as "" or -1.
    names = (name.strip() for name in visible.split(","))
    return min(present, len(list(takewhile(lambda name: name.isdigit() or name.startswith(("GPU-", "MIG-")), names))))


def gpu_names() -> list[str]:
    """Those GPUs, as CUDA_VISIBLE_DEVICES names them."""
    visible, count = os.environ.get(VISIBLE), gpu_count()
    return [name.strip() for name in visible.split(",")][:count] if visible else list(map(str, range(count)))


def gpu_memory(names: Sequence[str]) -> dict[str, GpuMemory]:
    """For those of these GPUs whose use can be read."""
    by_index, by_uuid = {}, {}
    for line in nvidia_smi("--query-gpu=index,uuid,memory.used,memory.total", "--format=csv,noheader,nounits"):
        with suppress(ValueError):
            index, uuid, *mebibytes = (field.strip() for field in line.split(","))
            used, total = (int(float(each) * 2**20) for each in mebibytes)
            by_index[index] = by_uuid[uuid] = GpuMemory(used, total)
    # nvidia-smi numbers GPUs by bus, and CUDA by speed unless it is told. Of unlike ones, the user may mean others.
    unlike = len({memory.total >> 32 for memory in by_index.values()}) > 1
    if unlike and VISIBLE in os.environ and os.environ.get(_ORDER) != _BY_BUS:
        by_index = {}
    # CUDA takes the beginning of a UUID too.
    found = {name: memory for name in names for uuid, memory in by_uuid.items() if uuid.startswith(name)}
    return found | {name: by_index[name] for name in names if name in by_index}


def busy_gpus(names: Sequence[str]) -> list[str]:
    """One whose use cannot be read counts as idle."""
    return [name for name, memory in gpu_memory(names).items() if memory.busy]


def free_gpus() -> list[str]:
    """Those of `gpu_names` whose memory no job holds."""
    busy = busy_gpus(names := gpu_names())
    return [name for name in names if name not in busy]


def await_release(names: Sequence[str]) -> None:
    """The driver frees a killed engine's memory some seconds late, and whoever comes next would find the GPU busy."""
    deadline = time.monotonic() + _RELEASE_SECONDS
    while names and busy_gpus(names) and time.monotonic() < deadline:
        time.sleep(0.5)


def gpu_numbering() -> dict[str, str]:
    """Makes a child's CUDA number the GPUs as nvidia-smi does, unless that would change what the user has named."""
    return {} if VISIBLE in os.environ else {_ORDER: _BY_BUS}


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
    return [line for line in nvidia_smi("--list-gpus") if line.startswith("GPU ")]


def nvidia_smi(*arguments: str) -> list[str]:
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
