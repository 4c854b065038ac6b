"""Reads the tensors of a model folder with numpy alone. The safetensors library needs torch to read bfloat16."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from vllm_conformance.errors import ConformanceError
from vllm_conformance.files import read_json

Floats = NDArray[np.float32]

INDEX = "model.safetensors.index.json"
FLOATS: dict[str, Any] = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$")
NOT_LEARNT = ("inv_freq", ".attn.bias", ".attention.bias", "masked_bias")
"""Buffers that some checkpoints hold."""
ROWS_TOGETHER = 256
_LEAST_IN_A_BLOCK = 2**18
_PICKLES = ("*.bin", "*.pt", "*.pth")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class Stored:
    """Where a tensor lies. Its rows run along the last axis, so a vector is one row."""

    file: Path
    start: int
    size: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def read(self, first: int = 0, end: int | None = None) -> Floats:
        """Those rows, as a matrix."""
        dtype, rows = np.dtype(FLOATS[self.dtype]), min(self.rows if end is None else end, self.rows) - first
        values = np.fromfile(
            self.file, dtype, rows * self.width, offset=self.start + first * self.width * dtype.itemsize
        )
        return values.reshape(rows, self.width).astype(np.float32, copy=False)

    def blocks(self) -> Iterator[tuple[int, Floats]]:
        """Each with its first row, which is a multiple of `ROWS_TOGETHER`. They are small enough for a CPU's cache."""
        step = ROWS_TOGETHER * math.ceil(_LEAST_IN_A_BLOCK / (ROWS_TOGETHER * self.width))
        return ((first, self.read(first, first + step)) for first in range(0, self.rows, step))

    def raw(self) -> bytes:
        return np.fromfile(self.file, np.uint8, self.size, offset=self.start).tobytes()


def exact_in_bfloat16(values: NDArray[np.floating]) -> Floats:
    """Rounded, so that a server in any dtype holds the same numbers as the reference."""
    return np.ascontiguousarray(values.astype(ml_dtypes.bfloat16), np.float32)


def language_config(folder: Path) -> dict[str, Any]:
    whole = read_json(folder / "config.json", dict[str, Any])
    inner = whole.get("text_config") or whole.get("llm_config")
    return whole | (inner if isinstance(inner, dict) else {})


def weight_files(folder: Path) -> list[Path]:
    """Those that the index names, as in vLLM, or else all."""
    if (folder / INDEX).exists():
        return [folder / name for name in sorted(set(read_json(folder / INDEX, _Index).weight_map.values()))]
    files = sorted(file for file in folder.glob("*.safetensors") if not file.name.startswith("adapter_model"))
    return [file for file in files if not file.name.startswith("consolidated")] or files


def has_pickles(folder: Path) -> bool:
    return any(file.name != "training_args.bin" for pattern in _PICKLES for file in folder.glob(pattern))


def stored_in(*files: Path) -> dict[str, Stored]:
    return {name: tensor for file in files for name, tensor in _listed(file).items()}


def _listed(file: Path) -> dict[str, Stored]:
    try:
        with file.open("rb") as stream, safe_open(file, "np"):  # The library checks the header against the length.
            length = int.from_bytes(stream.read(8), "little")
            header = msgspec.json.decode(stream.read(length))
    except OSError as error:
        raise ConformanceError(f"Cannot read {file}: {error.strerror or error}.") from error
    except SafetensorError as error:
        raise ConformanceError(f"{file} is cut short or damaged ({error}). Is it still being written?") from error
    header.pop("__metadata__", None)
    spans = {name: entry["data_offsets"] for name, entry in header.items()}
    return {
        name: Stored(file, 8 + length + start, end - start, header[name]["dtype"], tuple(header[name]["shape"]))
        for name, (start, end) in spans.items()
    }
