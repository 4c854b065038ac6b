"""Checkpoints and adapters that differ from the model in every part, so that a part left out shows."""

from pathlib import Path

ADAPTER_RANK = 8


def derived_bytes(model: Path) -> int:
    """The disk space that one derived checkpoint takes."""
    return sum(file.stat().st_size for file in model.glob("*.safetensors"))


def derive_checkpoint(model: Path, folder: Path, seed: int) -> None:
    """Writes a whole model folder, with the model's tensor names, dtypes and shards. The seed decides its numbers."""
    raise NotImplementedError


def derive_adapter(model: Path, folder: Path, seed: int, rank: int = ADAPTER_RANK) -> None:
    """Writes a LoRA adapter in PEFT's format. The seed decides its numbers."""
    raise NotImplementedError
