"""Decodes `routed_experts`: a `.npy` file in base64."""

import numpy as np
from numpy.typing import NDArray

from vllm_conformance.wire.npy import decode_array

Routing = NDArray[np.int64]
"""Expert ids by row, layer and slot. Row r is the routing when token r was the input."""


def decode_routing(encoded: object) -> Routing:
    """Raises `ValueError` with the cause."""
    array = decode_array(encoded, lambda dtype, shape: dtype.kind in "iu" and len(shape) == 3 and 0 not in shape[1:])
    return array.astype(np.int64)
