"""Derives a LoRA adapter in which any one module left unapplied shows."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from vllm_conformance.servers.derived.source import Source, random_for, writing
from vllm_conformance.servers.pushed_folders import ADAPTER_CONFIG, ADAPTER_WEIGHTS

ADAPTER_RANK = 8


def derive_adapter(model: Path, folder: Path, seed: int, rank: int = ADAPTER_RANK) -> None:
    """Writes a LoRA adapter in PEFT's format. The seed decides its numbers."""
    source = Source(model, "Give an adapter of your own with --adapter NAME=DIR.")
    tensors, targets = {}, set()
    for name, tensor in source.tensors.items():
        if name.endswith("_proj.weight") and ".experts." not in name:
            module, random = name.removesuffix(".weight"), random_for(seed, name)
            targets.add(module)
            size = 0.25 * tensor.read().std() / rank**0.5
            for part, values in {
                "A": random.normal(size=(rank, tensor.width)) / tensor.width**0.5,
                "B": random.normal(size=(tensor.rows, rank)) * size * tensor.width**0.5,
            }.items():
                tensors[f"base_model.model.{module}.lora_{part}.weight"] = values.astype(np.float32)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": sorted(targets)}
    with writing(folder, source):
        save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
        (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))
