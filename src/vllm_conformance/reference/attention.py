"""Attention for a chunk that follows cached tokens, as fast as for a whole sequence.

transformers gives such a chunk a mask. That rules out the fast kernels, and is copied as floats in every layer.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


@contextmanager
def unmasked_attention() -> Iterator[None]:
    """Anything but plain causal attention, such as a sliding window, still goes the way of transformers."""
    usual = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
        extras = any(isinstance(each, Tensor) for name, each in options.items() if name not in _HARMLESS)
        if extras or options.get("softcap") or key.shape != value.shape or not _is_causal(attention_mask):
            return usual(module, query, key, value, attention_mask, **options)
        attention = in_two_parts if query.is_cpu else with_causal_bias
        return attention(query, key, value, options.get("scaling")).transpose(1, 2).contiguous(), None

    ALL_ATTENTION_FUNCTIONS["sdpa"] = attend
    try:
        yield
    finally:
        ALL_ATTENTION_FUNCTIONS["sdpa"] = usual


_HARMLESS = ("position_ids", "cache_position")


def _is_causal(mask: Tensor | None) -> bool:
    """The first row sees the cache and itself, and the last row everything."""
    if mask is None or mask.dtype != torch.bool or (cached := mask.shape[-1] - mask.shape[-2]) <= 0:
        return False
    return bool(mask[..., -1, :].all() and (mask[..., 0, :].sum(-1) == cached + 1).all())


def with_causal_bias(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """The GPU's kernels know this bias, so it is never built."""
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    bias = causal_lower_right(query.shape[2], key.shape[2])
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, bias, scale=scale)


def in_two_parts(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """The CPU's kernel does not. So attend to the cache and to the chunk apart, and weigh the two by their mass."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    batch, heads, length, size = query.shape
    grouped = query.reshape(batch, key.shape[1], -1, size)
    cached, cached_mass = kernel(grouped, key[:, :, :-length], value[:, :, :-length], scale=scale)
    key, value = (each[:, :, -length:].repeat_interleave(heads // key.shape[1], 1) for each in (key, value))
    own, own_mass = kernel(query, key, value, is_causal=True, scale=scale)
    share = (own_mass - cached_mass.reshape(own_mass.shape)).sigmoid()
    merged: Tensor = torch.lerp(cached.reshape(own.shape).float(), own.float(), share[..., None])
    return merged.to(query.dtype)
