"""Tells whether two folders hold the same model, without reading all of either."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_conformance.errors import ConformanceError
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.servers.model_facts import model_location

_SAMPLED_BYTES = 64 * 2**20
_LEAST_OF_A_TENSOR = 4096
_LONGEST_HEADER = 100_000_000  # safetensors' own limit


@dataclass(frozen=True)
class Fingerprint:
    tensors: str
    """Of each one's name, type, shape and middle bytes, however they are split into files."""
    config: str


def fingerprint(entry: ModelEntry) -> Fingerprint | None:
    """`None` unless the weights are on this machine, and whole. It downloads nothing."""
    try:
        folder = _cached_snapshot(entry) if entry.on_hub else Path(model_location(entry))
        if folder is None:
            return None
        config = json.dumps(json.loads((folder / "config.json").read_bytes()), sort_keys=True)
        return Fingerprint(_digest_of_tensors(_weight_files(folder)), hashlib.sha256(config.encode()).hexdigest())
    except (ConformanceError, OSError, ValueError, LookupError, TypeError, AttributeError):
        return None  # The reference pass says what is wrong with such files.


def _cached_snapshot(entry: ModelEntry) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(entry.source, "config.json", revision=entry.revision)
    return Path(config).parent if isinstance(config, str) else None


def _weight_files(folder: Path) -> list[Path]:
    """Those that transformers would load."""
    if (whole := folder / "model.safetensors").exists():
        return [whole]
    index = json.loads((folder / "model.safetensors.index.json").read_bytes())
    return [folder / name for name in set(index["weight_map"].values())]


def _digest_of_tensors(files: list[Path]) -> str:
    headers = {path: _header(path) for path in files}
    share = max(_SAMPLED_BYTES // max(sum(len(tensors) for _, tensors in headers.values()), 1), _LEAST_OF_A_TENSOR)
    digests = {}
    for path, (start, tensors) in headers.items():
        with path.open("rb") as file:
            for name, tensor in tensors.items():
                first, end = tensor["data_offsets"]
                size = min(end - first, share)
                file.seek(start + first + (end - first - size) // 2)
                if len(sample := file.read(size)) != size:
                    raise ValueError(f"{path} is cut short")
                digests[name] = [tensor["dtype"], tensor["shape"], hashlib.sha256(sample).hexdigest()]
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


def _header(path: Path) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and the tensors. The safetensors library needs torch to read bfloat16."""
    with path.open("rb") as file:
        length = min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER)
        listed = json.loads(file.read(length))
    return 8 + length, {name: tensor for name, tensor in listed.items() if name != "__metadata__"}
