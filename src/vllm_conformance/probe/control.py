"""Which of streams, aborts and the dev-mode routes the server has. None of these probes disturbs it."""

import secrets
from dataclasses import replace

from vllm_conformance.contract.irrelevant import Irrelevant, irrelevant_if
from vllm_conformance.contract.target import Target
from vllm_conformance.results.report import RELOAD
from vllm_conformance.wire import metrics
from vllm_conformance.wire.address import API_KEY_VARIABLE
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server

WEIGHTS_KEPT = (
    "a reload replaces the weights in memory, which may be a trainer's latest, with those on disk; "
    f"with --url, give --weights or --only {RELOAD}"
)

_NO_ABORTS = "no route aborts a request; that takes vLLM 0.32, or 0.26 with VLLM_SERVER_DEV_MODE=1"
_NO_DEV_MODE = "the server has no routes to pause, sleep and reset; start it with VLLM_SERVER_DEV_MODE=1"
_NO_METRICS = "/metrics does not count the running requests; start the server without --disable-log-stats"
_ABORT_PATHS = ("/inference/v1/abort_requests", "/abort_requests")


def probe_control(server: Server, target: Target, may_disrupt: bool, has_key: bool) -> Target:
    abort_path = next((path for path in _ABORT_PATHS if _takes_aborts(server, path)), None)
    dev_mode = "is_paused" in server.connection.ask("/is_paused").json()
    return replace(target, abort_path=abort_path).lacking(
        {
            "abort": None if abort_path else irrelevant_if(target.is_before("0.26"), _NO_ABORTS),
            "dev_routes": None if dev_mode else _NO_DEV_MODE,
            "disruption": None if may_disrupt else "it can pause, reset or kill the server; give --disruptive",
            "metrics": None if server.counter(metrics.RUNNING) is not None else _NO_METRICS,
            "api_key": _no_api_key(server, has_key),
        }
    )


def _takes_aborts(server: Server, path: str) -> bool:
    # In dev mode an empty list would abort everyone's requests, so this names one that nobody has.
    return server.connection.ask(path, {"request_ids": [secrets.token_hex(16)]}).status == 200


def _no_api_key(server: Server, has_key: bool) -> str | None:
    if not has_key:
        return Irrelevant(f"no API key is in use (--api-key, {API_KEY_VARIABLE})")
    keyless = replace(Request.to("/v1/models", method="GET"), headers={"Authorization": None})
    return Irrelevant("the server asks for no API key") if server.send_alone(keyless).exchange.status == 200 else None
