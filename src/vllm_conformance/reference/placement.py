"""Where the reference model goes, and in which precision. It needs no torch, so it can be asked before a download."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from vllm_conformance.errors import ConformanceError
from vllm_conformance.servers.gpus import gpu_memory, gpu_names
from vllm_conformance.servers.room import GIB, free_memory, gib

_HEADROOM = 2 * GIB
_WEIGHTS_SHARE = 0.75
"""Of a GPU. In float32, attention may build whole score matrices: half a GiB each for 32 heads and one chunk."""
_BYTES = {"float32": 4, "bfloat16": 2}


@dataclass(frozen=True)
class Placement:
    device_map: Any
    dtype: str
    gpus: list[int]
    max_memory: dict[int | str, int] | None = None
    """Without it, transformers would open every GPU to ask, and fill the first to the brim."""


def arrange(parameters: int, device: str, dtype: str, gpu_count: int, ask_gpu: Callable[[int], int]) -> Placement:
    """`ask_gpu` gives the free bytes of a GPU that nvidia-smi says nothing about. Asking takes memory from it."""
    takes_all = device.startswith(("{", "balanced"))
    best = parameters * _BYTES.get(dtype, _BYTES["float32"])
    gpus: dict[int, int] = {}
    for index, free in _candidates(device, gpu_count).items():
        if takes_all or not _is_roomy(best, sum(gpus.values())):
            gpus[index] = ask_gpu(index) if free is None else free
    memory = free_memory()
    device_map, dtype = place(parameters, device, dtype, _places(device, sum(gpus.values()), memory))
    if device_map == "cpu":
        return Placement(device_map, dtype, [])
    if device.startswith(("{", "cuda")):
        return Placement(device_map, dtype, list(gpus))
    size = parameters * _BYTES[dtype]
    too_few = sum(not _is_roomy(size, free) for free in accumulate(gpus.values()))
    used = dict(sorted(list(gpus.items())[: None if takes_all else too_few + 1]))
    if len(used) == 1:
        return Placement(f"cuda:{min(used)}", dtype, list(used))
    return Placement(device_map, dtype, list(used), _limits(size, used) | {"cpu": memory})


def place(parameters: int, device: str, dtype: str, free_bytes: dict[str, int]) -> tuple[Any, str]:
    """The device map and dtype. `free_bytes` has the places to try, best first."""
    names = list(_BYTES) if dtype == "auto" else [dtype]
    for where, free in free_bytes.items():
        for name in names:
            size = parameters * _BYTES[name]
            if _is_roomy(size, free) or (size + _HEADROOM <= free and (where == "cpu" or name == names[-1])):
                return (json.loads(device) if device.startswith("{") else where), name
    needed = parameters * _BYTES[names[-1]] + _HEADROOM
    places = ", ".join(f"{gib(free)} on {where}" for where, free in free_bytes.items()).replace("sequential", "GPUs")
    raise ConformanceError(f"The weights are too large: they need {gib(needed)}, and free are {places}.")


def _is_roomy(size: int, free: int) -> bool:
    return size + _HEADROOM <= free and size <= _WEIGHTS_SHARE * free


def _candidates(device: str, gpu_count: int) -> dict[int, int | None]:
    """The GPUs that `--reference` allows, best first, with their free bytes where those are known."""
    if device == "cpu":
        return {}
    names = gpu_names()[:gpu_count]
    read = gpu_memory(names)
    known = {index: read[name] for index, name in enumerate(names) if name in read}
    allowed = list(range(gpu_count))
    if device == "auto":
        allowed = [index for index in allowed if not (index in known and known[index].busy)]
        allowed.sort(key=lambda index: -known[index].total if index in known else 0)
    elif device.startswith(("{", "cuda")):
        places = json.loads(device).values() if device.startswith("{") else [device]
        named = (re.fullmatch(r"cuda|(?:cuda:)?(\d+)", str(each)) for each in places)
        allowed = sorted({int(match[1] or 0) for match in named if match})
    if device != "auto" and max(allowed, default=-1 if device.startswith("{") else 0) >= gpu_count:
        raise ConformanceError(f"--reference {device} needs a GPU that torch cannot use; it can use {gpu_count}.")
    return {index: known[index].free if index in known else None for index in allowed}


def _places(device: str, on_gpus: int, memory: int) -> dict[str, int]:
    if device.startswith("{"):
        return {"the mapped devices": on_gpus + memory}
    if device in ("auto", "cpu"):
        return ({"sequential": on_gpus} if on_gpus else {}) | {"cpu": memory}
    return {device: on_gpus}


def _limits(size: int, gpus: Mapping[int, int]) -> dict[int | str, int]:
    """Layers are placed whole, so the last GPU takes what the others' limits leave over."""
    share = max(_WEIGHTS_SHARE, size / sum(gpus.values()))
    return {index: free - _HEADROOM if index == max(gpus) else int(share * free) for index, free in gpus.items()}
