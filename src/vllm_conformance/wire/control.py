"""The calls with which a trainer steers a server. All but `abort` take dev mode, and reach every user of it."""

from collections.abc import Sequence
from typing import Literal

from vllm_conformance.wire.request import Request

PauseMode = Literal["abort", "wait", "keep"]
Way = Literal["reload", "transfer"]
"""Of updating: `reload_weights` with a path, or the start, update and finish routes."""

PAUSE = Request.to("/pause")
"""With vLLM's defaults: it aborts, and clears the cache."""
RESUME = Request.to("/resume")
SLEEP = Request.to("/sleep?level=1")
WAKE_UP = Request.to("/wake_up")
IS_SLEEPING = Request.to("/is_sleeping", method="GET")
RESET_CACHE = Request.to("/reset_prefix_cache")
RELOAD_WEIGHTS = Request.to("/collective_rpc", {"method": "reload_weights"})
IMPOSSIBLE_RELOAD = RELOAD_WEIGHTS.with_extra(kwargs={"no_such_argument": "1"})
"""It fails before anything is loaded."""
INIT_TRANSFER = Request.to("/init_weight_transfer_engine", {"init_info": {}})
START_TRANSFER = Request.to("/start_weight_update")
FINISH_TRANSFER = Request.to("/finish_weight_update")
WEIGHT_INFO = Request.to("/weight_info", method="GET")
MODELS = Request.to("/v1/models", method="GET")
CHECKSUMS = Request.to("/weight_checker", {"action": "checksum"})
HEALTH_CHECKS = (Request.to("/health", method="GET"), Request.to("/health_generate", method="GET"))
MOVING_WEIGHTS = ("/sleep", "/wake_up", "/collective_rpc", "/update_weights", FINISH_TRANSFER.path, CHECKSUMS.path)
"""These take as long as the model is large, and its disk slow."""
REPLICA_HEADER = "X-data-parallel-rank"

_CHUNKS = 3


def pause(mode: PauseMode, clear_cache: bool = False) -> Request:
    return Request.to(f"/pause?mode={mode}&clear_cache={str(clear_cache).lower()}")


def sleep(level: int = 1) -> Request:
    return Request.to(f"/sleep?level={level}")


def wake_up(part: str | None = None) -> Request:
    return Request.to(f"/wake_up?tags={part}") if part else WAKE_UP


def reset_cache(running: bool = False) -> Request:
    return Request.to(f"{RESET_CACHE.path}?reset_running_requests=true") if running else RESET_CACHE


def label(version: str) -> Request:
    return Request.to("/update_weight_version", {"new_version": version})


def update(way: Way, folder: str, version: str | None = None) -> list[Request]:
    """The calls, in order. A transfer is for the engine in `fixtures/transfer_engine`. A reload needs no folder."""
    if way == "reload":
        reload = RELOAD_WEIGHTS.with_extra(kwargs={"weights_path": folder} if folder else None)
        return [reload, *([label(version)] if version else [])]
    chunks = [{"folder": folder, "part": part, "parts": _CHUNKS} for part in range(_CHUNKS)]
    updates = [Request.to("/update_weights", {"update_info": chunk}) for chunk in chunks]
    return [START_TRANSFER, *updates, FINISH_TRANSFER.with_extra(weight_version=version)]


def abort(path: str, request_ids: Sequence[str]) -> Request:
    assert request_ids, "in dev mode, an empty list aborts every request on the server"
    return Request.to(path, {"request_ids": list(request_ids)})
