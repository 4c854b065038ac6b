"""Checkpoints and adapters that differ from the model in every part, so that a part left out shows."""

from vllm_conformance.servers.derived.adapter import ADAPTER_RANK, derive_adapter, derived_adapter_bytes
from vllm_conformance.servers.derived.checkpoint import derive_checkpoint, derived_bytes
from vllm_conformance.servers.pushed_folders import require_adapter, require_checkpoint

__all__ = [
    "ADAPTER_RANK",
    "derive_adapter",
    "derive_checkpoint",
    "derived_adapter_bytes",
    "derived_bytes",
    "require_adapter",
    "require_checkpoint",
]
