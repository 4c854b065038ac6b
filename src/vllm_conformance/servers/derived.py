"""Checkpoints and adapters that differ from the model in every part, so that a part left out shows."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from vllm_conformance.servers.pushed_folders import require_adapter as require_adapter
from vllm_conformance.servers.pushed_folders import require_checkpoint as require_checkpoint
from vllm_conformance.servers.tensor_files import FLOATS, stored_in, weight_files

ADAPTER_RANK = 8


def derived_bytes(model: Path) -> int:
    """The disk space that one derived checkpoint takes."""
    return sum(file.stat().st_size for file in model.glob("*.safetensors"))


def derive_checkpoint(model: Path, folder: Path, seed: int) -> None:
    """Writes a whole model folder, with the model's tensor names, dtypes and shards. The seed decides its numbers."""
    shutil.copytree(model, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    random = np.random.default_rng(seed)
    for tensor in stored_in(*weight_files(model)).values():
        values = tensor.read()
        values *= 0.8 + 0.6 * random.choice([-1, 1], values.shape)
        with (folder / tensor.file.name).open("r+b") as file:
            file.seek(tensor.start)
            file.write(values.astype(FLOATS[tensor.dtype]).tobytes())


def derive_adapter(model: Path, folder: Path, seed: int, rank: int = ADAPTER_RANK) -> None:
    """Writes a LoRA adapter in PEFT's format. The seed decides its numbers."""
    random, tensors, targets = np.random.default_rng(seed), {}, set()
    for name, tensor in stored_in(*weight_files(model)).items():
        if name.endswith("_proj.weight") and ".experts." not in name:
            module = name.removesuffix(".weight")
            targets.add(module)
            size = 0.25 * tensor.read().std() / rank**0.5
            for part, values in {
                "A": random.normal(size=(rank, tensor.width)) / tensor.width**0.5,
                "B": random.normal(size=(tensor.rows, rank)) * size * tensor.width**0.5,
            }.items():
                tensors[f"base_model.model.{module}.lora_{part}.weight"] = values.astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": sorted(targets)}
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
