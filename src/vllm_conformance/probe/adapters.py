"""Which adapters a server has, and whether it takes others. Neither probe loads one."""

from dataclasses import replace

from vllm_conformance.contract.target import Target
from vllm_conformance.probe.reach import Identity
from vllm_conformance.wire import adapters
from vllm_conformance.wire.connection import Connection
from vllm_conformance.wire.rendering import NO_SUCH_ROUTE

RUNTIME_LOADING = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


def probe_adapters(connection: Connection, identity: Identity, target: Target) -> Target:
    listed = adapters.listed_in(connection.ask(adapters.LIST.path).json()) if identity.serves_adapters else []
    limits = (identity.setting("lora_config", name) for name in ("max_lora_rank", "max_loras"))
    rank, slots = (each if isinstance(each, int) and each > 0 else None for each in limits)
    return replace(target, served_adapters=listed, max_adapter_rank=rank, adapter_slots=slots)


def no_loading(connection: Connection, target: Target) -> str | None:
    if not target.has("adapter_loading"):
        return target.absent["adapter_loading"]
    if target.frontend == "router":
        return "a router would load an adapter on one worker only; give a worker's own --url"
    if not target.has("disruption"):
        return "loading an adapter changes the server, and can push one of its own out of memory; give --disruptive"
    # A route that is there refuses an empty body with 400.
    if (status := connection.ask(adapters.LOAD, {}).status) in (401, *NO_SUCH_ROUTE):
        return f"{adapters.LOAD} answers HTTP {status}; it takes {RUNTIME_LOADING}=1 and --api-server-count 1"
    return None
