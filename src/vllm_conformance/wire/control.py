"""The calls with which a trainer steers a server. All but `abort` take dev mode, and reach every user of it."""

from collections.abc import Sequence
from typing import Literal

from vllm_conformance.wire.request import Request

PauseMode = Literal["abort", "wait", "keep"]

RESUME = Request.to("/resume")
SLEEP = Request.to("/sleep?level=1")
WAKE_UP = Request.to("/wake_up")
IS_SLEEPING = Request.to("/is_sleeping", method="GET")
RESET_CACHE = Request.to("/reset_prefix_cache")
RELOAD_WEIGHTS = Request.to("/collective_rpc", {"method": "reload_weights"})
MOVING_WEIGHTS = ("/sleep", "/wake_up", "/collective_rpc")
"""These take as long as the model is large, and its disk slow."""


def pause(mode: PauseMode, clear_cache: bool = False) -> Request:
    return Request.to(f"/pause?mode={mode}&clear_cache={str(clear_cache).lower()}")


def abort(path: str, request_ids: Sequence[str]) -> Request:
    assert request_ids, "in dev mode, an empty list aborts every request on the server"
    return Request.to(path, {"request_ids": list(request_ids)})
