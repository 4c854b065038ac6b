"""Checks a user's checkpoint or adapter before a server sees it: a bad folder can leave the server half updated."""

from pathlib import Path
from typing import Annotated

import msgspec

from vllm_conformance.errors import ConformanceError
from vllm_conformance.files import read_json
from vllm_conformance.servers.tensor_files import has_pickles, stored_in, weight_files

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_Rank = Annotated[int, msgspec.Meta(gt=0)]


class _Kind(msgspec.Struct):
    peft_type: str = "LORA"


class _Lora(msgspec.Struct):
    r: _Rank
    lora_alpha: float
    rank_pattern: dict[str, _Rank] | None = None


def require_checkpoint(folder: Path, model: Path) -> None:
    """`model` is the folder of the served model. Shapes are compared only if its weights are there."""
    _require_folder(folder, "checkpoint")
    if not (files := weight_files(folder)):
        if (folder / ADAPTER_CONFIG).exists():
            raise ConformanceError(f"{folder} holds an adapter, not a checkpoint. Give it as --adapter NAME={folder}.")
        raise _no_weights(folder, "checkpoint", ".safetensors file")
    stored_in(*files)


def require_adapter(folder: Path) -> int:
    """Returns its largest rank, which `--max-lora-rank` must reach."""
    _require_folder(folder, "adapter")
    config = read_json(folder / ADAPTER_CONFIG, _Lora)
    return max([config.r, *(config.rank_pattern or {}).values()])


def _require_folder(folder: Path, kind: str) -> None:
    if not folder.is_dir():
        problem = "is a file; give its folder" if folder.exists() else "does not exist"
        raise ConformanceError(f"The {kind} {folder} {problem}.")


def _no_weights(folder: Path, kind: str, wanted: str) -> ConformanceError:
    if has_pickles(folder):
        return ConformanceError(
            f"The {kind} {folder} has its weights only as pickles, which can run code when they are loaded. "
            "Save it as safetensors."
        )
    return ConformanceError(f"The {kind} {folder} has no weights: there is no {wanted} in it.")
