"""The ways in which a server takes new weights. None of these probes disturbs it."""

from dataclasses import replace

from vllm_conformance.contract.irrelevant import Irrelevant, irrelevant_if
from vllm_conformance.contract.target import Target
from vllm_conformance.contract.updating import Updating
from vllm_conformance.probe.engine import shows_lora
from vllm_conformance.probe.reach import Identity
from vllm_conformance.servers import transfer_engine
from vllm_conformance.wire import control
from vllm_conformance.wire.connection import Connection

NEEDS_A_GPU = (
    "it needs a GPU and a trainer on the sending side, so the suite leaves it unchecked; weights.transfer checks "
    "the routes that it shares with every transport"
)
_ON_A_CPU = Irrelevant("it needs a GPU, and the server runs on a CPU")
_NO_VERSIONS = "/weight_info shows no version; that takes vLLM 0.27 and VLLM_SERVER_DEV_MODE=1"
_DRAFTING_WITHOUT_WEIGHTS = (None, "ngram", "ngram_gpu", "suffix")


def probe_updating(connection: Connection, identity: Identity, target: Target) -> Target:
    workers, every_worker = (_world_size(connection, target, flag) for flag in ("false", "true"))
    interval = identity.setting("scheduler_config", "stream_interval")
    updating = Updating(
        replicas=_local_replicas(identity) or (max(every_worker // workers, 1) if workers and every_worker else 1),
        workers=workers,
        holds_tokens_back=isinstance(interval, int) and interval > 1,
        has_lora=shows_lora(identity),
        has_draft_weights=identity.setting("speculative_config", "method") not in _DRAFTING_WITHOUT_WEIGHTS,
        reload_harm=_reload_harm(identity, target),
    )
    has_labels = target.has("dev_routes") and "weight_version" in connection.ask(control.WEIGHT_INFO.path).json()
    return replace(target, updating=updating).lacking(
        {
            "weight_transfer": _no_transfer(identity),
            "weight_versions": None if has_labels else irrelevant_if(target.is_before("0.27"), _NO_VERSIONS),
            "gpu_transport": _ON_A_CPU if target.on_a_cpu else NEEDS_A_GPU,
        }
    )


def _local_replicas(identity: Identity) -> int | None:
    """Behind an outside load balancer, a server has only its own replicas, and refuses the others' ranks."""
    balanced = any(identity.setting("parallel_config", f"data_parallel_{kind}_lb") for kind in ("external", "hybrid"))
    count = identity.setting("parallel_config", "data_parallel_size_local")
    return count if balanced and isinstance(count, int) and count > 0 else None


def _world_size(connection: Connection, target: Target, with_replicas: str) -> int | None:
    if not target.has("dev_routes"):
        return None
    size = connection.ask(f"/get_world_size?include_dp={with_replicas}").json().get("world_size")
    return size if isinstance(size, int) and size > 0 else None


def _reload_harm(identity: Identity, target: Target) -> str | None:
    if shows_lora(identity) and target.is_before("0.28"):
        return "before 0.28, a reload kills an engine that has --enable-lora"
    if target.on_a_cpu and target.model and target.model.moe:
        return "on a CPU, a reload spoils the experts of an MoE"
    return None


def _no_transfer(identity: Identity) -> str | None:
    backend = identity.setting("weight_transfer_config", "backend")
    if backend == transfer_engine.BACKEND:
        return None
    theirs = f"the server's transfer engine is {backend}, which needs its trainer; " if backend else ""
    return (
        f"{theirs}a transfer takes the suite's own engine and vLLM {transfer_engine.FIRST_RELEASE} or later; with "
        f"--vllm, give --weights auto, or else start the server with PYTHONPATH={transfer_engine.FOLDER} as "
        "docs/weights.md shows"
    )
