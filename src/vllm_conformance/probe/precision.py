"""The precision that a server computes in."""

import re
from typing import Any

from vllm_conformance.contract.model_facts import ModelFacts
from vllm_conformance.contract.target import Precision
from vllm_conformance.probe.reach import Identity
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.wire.metrics import cache_config

_PLAIN_DTYPES = ("bfloat16", "float16", "float32")
_FOUR_BITS = re.compile(r"[xv]fp4|_fp4|int4|4bit': True|w4|bits': [1-7]\b|turboquant")
_EIGHT_BITS = re.compile(r"fp8|int8|8bit': True|w8|bits': 8\b")


def probe_precision(identity: Identity, model: ModelFacts | None, entry: ModelEntry | None) -> Precision:
    """From the server's configuration (dev mode), its /metrics, the checkpoint, or the flags of the model's entry."""
    dtype = str(identity.setting("model_config", "dtype")).removeprefix("torch.")
    checkpoint = model and model.quantisation
    weights = identity.setting("model_config", "quantization")
    if not identity.config:
        flags = " ".join(entry.flags if entry else ())
        named = re.search(r"(?:--quantization|-q)[ =](\S+)", flags)
        weights = named[1] if named else checkpoint and checkpoint.get("quant_method", "quantised")
    cache = identity.setting("cache_config", "cache_dtype") or cache_config(identity.metrics).get("cache_dtype")
    parts = {f"{weights} weights": _bits(weights, checkpoint)} if weights else {}
    if cache not in (None, "auto", *_PLAIN_DTYPES):
        parts[f"a KV cache in {cache}"] = _bits(cache)
    return Precision(
        dtype if dtype in _PLAIN_DTYPES else "bfloat16", " and ".join(parts) or None, min(parts.values(), default=None)
    )


def _bits(*descriptions: Any) -> int:
    """A method that does not say, such as AWQ, mostly has 4."""
    text = str(descriptions)
    return 8 if _EIGHT_BITS.search(text) and not _FOUR_BITS.search(text) else 4
