"""Makes the model compute as the server's precision does, which measures what that precision can explain."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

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
        dtype = getattr(torch, precision)
        _cast(model, dtype)
        with nullcontext() if _has_fast_kernels(model.device, dtype) else _Float32Kernels():
            yield
        _cast(model, torch.float32)


def _has_fast_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or dtype == torch.float32:
        return True
    question = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return bool(getattr(torch.ops.mkldnn, question, lambda: False)())  # A build without oneDNN may lack it.


class _Float32Kernels(TorchFunctionMode):
    """A 16-bit kernel also sums in float32 and rounds once, but a CPU without one takes several times as long."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and not kwargs:
            return func(*(None if each is None else each.float() for each in args)).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


def _cast(model: Any, dtype: torch.dtype) -> None:
    """As when transformers loads in that dtype, buffers keep float32, and so do such weights as a router's bias.
    Rounding those would move the scores further than any server does, and the limits with them."""
    kept = list(model._keep_in_fp32_modules_strict or ())
    kept += model._keep_in_fp32_modules or () if dtype == torch.float16 else ()
    for name, parameter in model.named_parameters():
        if not any(fnmatchcase(name, f"*{pattern}*") for pattern in kept):
            parameter.data = parameter.data.to(dtype)
    torch.cuda.empty_cache()
