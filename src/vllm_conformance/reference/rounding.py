"""Makes the model compute as the server's precision does, which measures what that precision can explain."""

from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

import torch

from vllm_conformance.reference.jobs import QUANTISED
from vllm_conformance.reference.wobble import rounding_noise

_ROUNDS_ANEW = 2**-9
"""Noise in every layer that moves a bfloat16 pass about as far as other bfloat16 kernels do."""


def is_estimated(model: Any, precision: str) -> bool:
    """Weights that a device map has offloaded are loaded anew for each pass, so they cannot be lowered."""
    offloaded = any(parameter.is_meta for parameter in model.parameters())
    return model.dtype != torch.float32 or precision in QUANTISED or offloaded


@contextmanager
def in_precision(model: Any, precision: str) -> Iterator[None]:
    """There is no room for a copy, so the weights stay rounded afterwards, as the server's are."""
    torch.manual_seed(0)
    if precision in QUANTISED:  # The norms and the residual stream keep their precision.
        with rounding_noise(model, QUANTISED[precision], also=("Experts",)):
            yield
    elif is_estimated(model, precision):
        with rounding_noise(model, _ROUNDS_ANEW):
            yield
    else:
        _cast(model, getattr(torch, precision))
        yield
        _cast(model, torch.float32)


def _cast(model: Any, dtype: torch.dtype) -> None:
    """As when transformers loads in that dtype, buffers keep float32, and so do such weights as a router's bias.
    Rounding those would move the scores further than any server does, and the limits with them."""
    kept = list(model._keep_in_fp32_modules_strict or ())
    kept += model._keep_in_fp32_modules or () if dtype == torch.float16 else ()
    for name, parameter in model.named_parameters():
        if not any(fnmatchcase(name, f"*{pattern}*") for pattern in kept):
            parameter.data = parameter.data.to(dtype)
    torch.cuda.empty_cache()
