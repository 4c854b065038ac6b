"""The memory and disk space that this process can still have."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from vllm_conformance.errors import ConformanceError

GIB = 2**30
CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")

_CGROUP_FILES = (
    ("memory.max", "memory.current", ("inactive_file", "active_file", "file_mapped")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file", "total_mapped_file"),
    ),
)
"""In cgroup v2 and v1: the limit, the usage, and the page cache's keys in memory.stat."""


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"


def free_memory() -> int:
    """A container's limit can be far below the machine's memory, and a live server may have used most of it."""
    return min([psutil.virtual_memory().available, *(room for group in _cgroups() for room in _room_in(group))])


def _cgroups() -> set[Path]:
    """Ours and all above it. In a container, the top of the mount is the container's own."""
    tops = {"": CGROUPS, "memory": CGROUPS / "memory"}
    groups = set(tops.values())
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if top := tops.get(controllers):
                own = Path(path.lstrip("/"))
                groups |= {top / each for each in (own, *own.parents)}
    return groups


def _room_in(group: Path) -> Iterator[int]:
    for limit, usage, cache_keys in _CGROUP_FILES:
        with suppress(OSError, ValueError):  # the other version's files, or a limit of "max"
            most, used = (int((group / name).read_text()) for name in (limit, usage))
            yield max(most - used + _droppable(group, cache_keys), 0)


def _droppable(group: Path, cache_keys: tuple[str, ...]) -> int:
    """Usage counts the page cache, which is full of weights that were read once. The kernel drops those."""
    try:
        counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    except OSError:
        return 0
    inactive, active, mapped = (int(counts.get(key, 0)) for key in cache_keys)
    return max(inactive + active - mapped, 0)


def free_disk(folder: Path) -> int:
    return shutil.disk_usage(nearest_existing(folder)).free


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())


def require_disk(folder: Path, needed: float, purpose: str, variable: str) -> None:
    if needed > (free := free_disk(folder)):
        raise ConformanceError(
            f"{purpose} needs {gib(needed)} in {folder}, and that disk has {gib(free)} free. "
            f"Make room, or set {variable} to a folder on another disk."
        )
