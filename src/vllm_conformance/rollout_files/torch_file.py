"""Loads a file of `torch.save` without running code from it."""

import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vllm_conformance.rollout_files.fields import UnreadableError

MOST_BYTES = 16 * 2**30
MOST_PICKLED_BYTES = 2**29
"""Tensors are mapped from the disk. Lists are not, and take about six times their size in the file."""


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.code, self.order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]


class _Array:
    """Stands in for numpy's own classes. Allowing those would let a file build an array of raw pointers."""

    def __init__(self, *_: object) -> None:
        self.state: tuple[Any, ...] = ()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state

    def __array__(self, *_: object, **__: object) -> NDArray[Any]:
        _version, shape, dtype, is_fortran, data = self.state
        if not isinstance(dtype, _Dtype) or not re.fullmatch("[<>=|][biuf][1248]", code := dtype.order + dtype.code):
            raise TypeError("it holds other things than numbers")
        return np.frombuffer(data, code).reshape(shape if data else 0, order="F" if is_fortran else "C")

    def tolist(self) -> Any:
        return self.__array__().tolist()


def _scalar(dtype: _Dtype, data: bytes) -> _Array:
    (array := _Array()).state = 1, (), dtype, False, data
    return array


def _reconstruct(*_: object) -> _Array:
    return _Array()


def _no_bytes() -> bytes:
    return b""


# Routing and rewards are often numpy's, which `weights_only` refuses by default.
_STAND_INS: list[Any] = [
    (_Dtype, "numpy.dtype"),
    (_Array, "numpy.ndarray"),
    (_no_bytes, "builtins.bytes"),
    *((_reconstruct, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *((_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]


class NeedsCodeError(UnreadableError):
    pass


def load_torch_file(path: Path) -> Any:
    _require_within_limits(path)
    try:
        import torch
    except ImportError as error:
        raise UnreadableError(
            'it needs torch. Run pip install ".[reference]" in a clone of vllm-conformance'
        ) from error
    try:
        with torch.serialization.safe_globals(_STAND_INS), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        if name := str(error).partition("GLOBAL ")[2].partition(" ")[0][:100]:
            raise NeedsCodeError(f"loading it would run code ({name}), which an audit never does") from error
        raise UnreadableError("it is damaged, or holds more than torch.load reads with weights_only") from error
    except Exception as error:  # Damaged data fails anywhere in torch's reader, with any type.
        raise UnreadableError(f"it is damaged ({type(error).__name__} in torch.load)") from error


def _require_within_limits(path: Path) -> None:
    if not path.is_file():
        raise UnreadableError("a .pt file cannot be read from a pipe. Give the file's name")
    if path.stat().st_size > MOST_BYTES:
        raise UnreadableError(f"it is larger than the limit of {MOST_BYTES >> 30} GiB for a .pt file")
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise UnreadableError("it is a .pt or zip file that is cut short or damaged") from error
    pickled = [each.file_size for each in members if each.filename.endswith("/data.pkl")]
    if not pickled or any(each.compress_type != zipfile.ZIP_STORED for each in members):
        raise UnreadableError("it is a zip file that torch.save did not write. Unpack it first")
    if max(pickled) > MOST_PICKLED_BYTES:
        raise UnreadableError(f"its lists and text are larger than the limit of {MOST_PICKLED_BYTES >> 20} MiB")
