"""How large a model's weights are, which is known before they are fetched."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from vllm_conformance.errors import ConformanceError
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.servers.hub import ask_worker, cached_bytes, hub_cache
from vllm_conformance.servers.model_facts import model_location
from vllm_conformance.servers.process import Say
from vllm_conformance.servers.room import require_disk

_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Weights:
    """Each figure is a lower bound, and 0 if it cannot be told, so that nothing is refused which would have fitted."""

    size: int = 0
    parameters: int = 0
    missing: int = 0
    """The bytes that are still to be fetched."""

    def require_disk(self, model: str) -> None:
        if self.missing:
            require_disk(hub_cache(), self.missing, f"Fetching the weights of {model}", "HF_HUB_CACHE")


def weigh(entry: ModelEntry, say: Say) -> Weights:
    if not entry.on_hub:
        return _of_folder(Path(model_location(entry)))
    listing = ask_worker("listing", entry.source, say, revision=entry.revision)
    folder = Path(listing["folder"])
    if (whole := _of_folder(folder)).size:
        return whole
    totals = _document(folder / _INDEX).get("metadata", {})
    shards = _shards(folder)
    large = [(size, blob) for name, size, blob in listing["large"] if name in shards]
    # The files' own sizes come first, since a quantised checkpoint may carry the original's total.
    size = sum(size for size, _ in large) or int(totals.get("total_size", 0))
    config = _document(folder / "config.json")
    bytes_each = 2 if config.get("dtype", config.get("torch_dtype")) in ("bfloat16", "float16") else 4
    # A trainer may save float32 under a config that says otherwise.
    parameters = min(size // bytes_each, listing["parameters"] or totals.get("total_parameters") or size)
    # Another revision may have the very same files. Where the hub names none, any in the cache may be those.
    fetched = sum(cached_bytes(entry.source, blob) for _, blob in large or [(size, "")])
    return Weights(size, parameters, max(size - fetched, 0))


def count_parameters(files: Iterable[Path]) -> int:
    count = 0
    for file in files:
        try:
            with safe_open(file, "np") as tensors:
                count += sum(math.prod(tensors.get_slice(name).get_shape()) for name in list(tensors.keys()))
        except (SafetensorError, OSError) as error:
            raise ConformanceError(f"The weights in {file} cannot be read: {error}") from error
    return count


def parameters_in(folder: Path) -> int:
    """Raises if the folder's weights are missing or cannot be read."""
    files = [file for file in sorted(folder.glob("*.safetensors")) if not file.name.startswith("consolidated")]
    if not files:
        raise ConformanceError(f"The weights are missing: {folder} has no .safetensors file.")
    if not (folder / "model.safetensors").is_file() and (folder / _INDEX).is_file():
        for name in sorted(name for name in _shards(folder) if not (folder / name).is_file()):
            raise ConformanceError(f"The weights are incomplete: {folder} lacks {name}.")
    return count_parameters(files)


def _of_folder(folder: Path) -> Weights:
    """Whoever loads the model says what is wrong with its files."""
    files = [folder / name for name in _shards(folder)]
    with suppress(OSError, ConformanceError):
        return Weights(sum(file.stat().st_size for file in files), count_parameters(files))
    return Weights()


def _shards(folder: Path) -> set[str]:
    return set(_document(folder / _INDEX).get("weight_map", {}).values()) or {"model.safetensors"}


def _document(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}
