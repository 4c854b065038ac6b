"""Decodes a `.npy` file in base64, as vLLM sends its arrays. Nothing in it is ever unpickled."""

import base64
import io
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray


def decode_array(encoded: object, fits: Callable[[np.dtype[Any], tuple[int, ...]], bool]) -> NDArray[Any]:
    """`fits` is asked about the type and shape that its header claims. Raises `ValueError` with the cause."""
    if not isinstance(encoded, str):
        raise ValueError("null" if encoded is None else f"a JSON {type(encoded).__name__}")
    try:
        file = io.BytesIO(base64.b64decode(encoded, validate=True))
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(file)
    except Exception as error:  # A damaged header fails in Python's tokenizer or parser, with their many types.
        raise ValueError(f"not a .npy file in base64 ({error})") from error
    if not (fits(dtype, shape) and all(0 <= size < 2**31 for size in shape)):
        raise ValueError(f"an array of {dtype} with shape {shape}")
    data = file.read()
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{len(data)} bytes of data for shape {shape} of {dtype}")
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran_order else "C")


def encode_array(array: NDArray[Any]) -> str:
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return base64.b64encode(file.getbuffer()).decode()
