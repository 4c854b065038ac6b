"""Checks a user's checkpoint or adapter before a server sees it: a bad folder can leave the server half updated."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from vllm_conformance.errors import ConformanceError
from vllm_conformance.files import read_json
from vllm_conformance.servers.tensor_files import (
    HEAD,
    NOT_LEARNT,
    Stored,
    has_pickles,
    language_config,
    stored_in,
    weight_files,
)

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_SHAPE_KEYS = ("vocab_size", "hidden_size", "num_hidden_layers")
_LAYER = re.compile(r"\.layers\.(\d+)\.")
_HALF = re.compile(r"(?<=\.lora_)(embedding_)?([AB])(?=\.weight$|$)")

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
    if not (given := stored_in(*files)):
        raise _no_weights(folder, "checkpoint", "tensor")
    ours, theirs = (language_config(each) if (each / "config.json").exists() else {} for each in (model, folder))
    served = stored_in(*(file for file in weight_files(model) if file.exists()))
    differences = [(key, theirs[key], ours[key]) for key in _SHAPE_KEYS if key in ours and key in theirs]
    differences += [(name, each.shape, served[name].shape) for name, each in given.items() if name in served]
    for name, found, wanted in differences:
        if found != wanted:
            raise ConformanceError(
                f"The checkpoint {folder} is of another model: its {name} is {found}, "
                f"and the served model's is {wanted}."
            )
    if lacking := _lacking(given, served, ours):
        raise ConformanceError(
            f"The checkpoint {folder} lacks {len(lacking)} of the model's tensors, such as {lacking[0]}. "
            "vLLM would accept it and keep their old values."
        )


def _lacking(given: Mapping[str, Stored], served: Mapping[str, Stored], config: dict[str, Any]) -> list[str]:
    """A trainer may save under other names, for example with its experts stacked. Then only the sizes can tell."""

    def is_needed(name: str) -> bool:
        # transformers saves neither a tied head nor the layers for multi-token prediction.
        layer = _LAYER.search(name)
        is_extra = "mtp" in name or (
            layer and "vis" not in name and int(layer[1]) >= config.get("num_hidden_layers", 1e9)
        )
        return not (is_extra or name.endswith(NOT_LEARNT) or (HEAD.search(name) and config.get("tie_word_embeddings")))

    lacking = sorted(name for name in served if name not in given and is_needed(name))
    renamed = sum(each.rows * each.width for name, each in given.items() if name not in served and is_needed(name))
    return lacking if renamed < sum(served[name].rows * served[name].width for name in lacking) else []


def require_adapter(folder: Path) -> int:
    """Returns its largest rank, which `--max-lora-rank` must reach."""
    _require_folder(folder, "adapter")
    if not (folder / ADAPTER_CONFIG).exists():
        hint = f" It holds a checkpoint: give it as --weights {folder}." if weight_files(folder) else ""
        raise ConformanceError(f"The adapter {folder} has no {ADAPTER_CONFIG}.{hint}")
    if (kind := read_json(folder / ADAPTER_CONFIG, _Kind).peft_type).upper() != "LORA":
        raise ConformanceError(f"The adapter {folder} is of type {kind}, and vLLM serves only LoRA.")
    config = read_json(folder / ADAPTER_CONFIG, _Lora)
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise _no_weights(folder, "adapter", ADAPTER_WEIGHTS)
    tensors = stored_in(folder / ADAPTER_WEIGHTS)
    if not (halves := {name: found for name in tensors if (found := _HALF.search(name))}):
        raise _no_weights(folder, "adapter", "tensor named lora_A or lora_B")
    ranks = {config.r, *(config.rank_pattern or {}).values()}
    for name, found in halves.items():
        other = name[: found.start(2)] + "AB"[found[2] == "A"] + name[found.end(2) :]
        if other not in tensors:
            raise ConformanceError(f"The adapter {folder} has {name} but lacks {other}.")
        # Stacked experts have a rank for each expert.
        if found[2] == "A" and "experts" not in name and tensors[name].rows not in ranks:
            raise ConformanceError(
                f"In the adapter {folder}, {name} has rank {tensors[name].rows}, but {ADAPTER_CONFIG} says {config.r}."
            )
    return max(ranks)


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
