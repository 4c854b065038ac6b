"""Folders that look like a checkpoint and are none, as when a trainer has not finished saving."""

import json
import shutil
from pathlib import Path

from vllm_conformance.servers.tensor_files import stored_in, weight_files


def without_weights(checkpoint: Path, folder: Path) -> None:
    if (config := checkpoint / "config.json").exists():
        shutil.copyfile(config, folder / config.name)


def with_few_tensors(checkpoint: Path, folder: Path) -> None:
    """Only the norms: they are small, and each is a whole layer."""
    without_weights(checkpoint, folder)
    tensors = stored_in(*weight_files(checkpoint))
    norms = [name for name, tensor in tensors.items() if "norm" in name and len(tensor.shape) == 1]
    header, data = {}, bytearray()
    for name in norms or [min(tensors, key=lambda name: tensors[name].size)]:
        tensor = tensors[name]
        span = [len(data), len(data) + tensor.size]
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
        data += tensor.raw()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
