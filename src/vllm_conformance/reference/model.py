"""Loads the reference model, in the best precision that fits."""

import json
import math
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch
import transformers
from safetensors import SafetensorError, safe_open

from vllm_conformance.errors import ConformanceError
from vllm_conformance.reference.jobs import Orders

_HEADROOM = 2 * 2**30
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_STRATEGIES = ("balanced", "balanced_low_0", "sequential")


def load_model(orders: Orders) -> Any:
    folder = Path(orders.location)
    parameters = _count_parameters(folder)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=orders.trust_remote_code)
    if (size := config.get_text_config().vocab_size) != orders.vocab_size:
        raise ConformanceError(f"{folder} has a vocabulary of {size}, but the served model's is {orders.vocab_size}.")
    device_map, dtype = place(parameters, orders.device, orders.dtype, _free_bytes(orders.device))
    takes_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    loader: Any = transformers.AutoModelForImageTextToText if takes_images else transformers.AutoModelForCausalLM
    # Mapped into memory, the files would stay resident beside the weights until loading ends.
    with patch("transformers.modeling_utils.safe_open", _unmapped):
        model, loading = loader.from_pretrained(
            folder,
            dtype=_DTYPES[dtype],
            device_map=device_map,
            trust_remote_code=orders.trust_remote_code,
            use_safetensors=True,
            output_loading_info=True,
        )
    # transformers would fill them with random numbers, and the server would take the blame.
    if missing := sorted(loading["missing_keys"]):
        raise ConformanceError(f"The weights in {folder} lack {len(missing)} tensors, such as {missing[0]}.")
    return model.eval()


def place(parameters: int, device: str, dtype: str, free_bytes: dict[str, int]) -> tuple[Any, str]:
    """The device map and dtype. `free_bytes` has the places to try, best first."""
    for where, free in free_bytes.items():
        for name in _DTYPES if dtype == "auto" else [dtype]:
            if parameters * _DTYPES[name].itemsize + _HEADROOM <= free:
                return (json.loads(device) if device.startswith("{") else where), name
    needed = parameters * _DTYPES.get(dtype, torch.bfloat16).itemsize + _HEADROOM
    places = ", ".join(f"{free / 2**30:.1f} GiB on {where}" for where, free in free_bytes.items())
    raise ConformanceError(f"The weights are too large: they need {needed / 2**30:.1f} GiB, and free are {places}.")


def _unmapped(*arguments: Any, **options: Any) -> Any:
    return safe_open(*arguments, **options | {"backend": "pread"})


def _count_parameters(folder: Path) -> int:
    files = [file for file in sorted(folder.glob("*.safetensors")) if not file.name.startswith("consolidated")]
    if not files:
        raise ConformanceError(f"The weights are missing: {folder} has no .safetensors file.")
    count = 0
    for file in files:
        try:
            with safe_open(file, "pt") as tensors:
                count += sum(math.prod(tensors.get_slice(name).get_shape()) for name in list(tensors.keys()))
        except (SafetensorError, OSError) as error:
            raise ConformanceError(f"The weights in {file} cannot be read: {error}") from error
    return count


def _free_bytes(device: str) -> dict[str, int]:
    memory = {"cpu": _free_memory()}
    if device == "cpu":
        return memory
    gpus = [torch.cuda.mem_get_info(index)[0] for index in range(torch.cuda.device_count())]
    if device.startswith("{"):
        return {"the mapped devices": sum(gpus) + memory["cpu"]}
    if device == "auto":
        return ({"sequential": sum(gpus)} if gpus else {}) | memory
    index = int(device.partition(":")[2] or 0)
    if index >= len(gpus):
        raise ConformanceError(f"--reference {device} needs a GPU that torch does not see; it sees {len(gpus)}.")
    return {device: sum(gpus) if device in _STRATEGIES else gpus[index]}


def _free_memory() -> int:
    """A container's limit can be far below the machine's memory."""
    free: int = psutil.virtual_memory().available
    try:
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return free
