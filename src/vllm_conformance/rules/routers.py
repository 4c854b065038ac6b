"""Where a router sent a request, and what it did to the request and the reply."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from vllm_conformance.target import Target
from vllm_conformance.wire import metrics
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server

SESSION_HEADER = "x-session-id"

_MOST_SESSIONS = 24
_OF_NO_TYPE = [["wrong"]]
# What two workers, or two runs on a GPU, may rightly give other values.
_VARYING = frozenset(
    {"id", "request_id", "created", "system_fingerprint", "metrics", "routed_experts", "weight_versions"}
    | {"logprobs", "prompt_logprobs", "prompt_tokens_details"}
)


def send_traced(server: Server, target: Target, request: Request, session: str) -> tuple[Reply, str | None]:
    """The reply, and the worker that served it. `None` if others' requests leave that open."""
    before = _prompt_tokens(server, target)
    reply = server.send_alone(replace(request, headers={SESSION_HEADER: session}))
    after = _prompt_tokens(server, target)
    if not reply.readable or len(before) + len(after) < 2 * len(target.worker_urls):
        return reply, None
    rose = [worker for worker in after if after[worker] > before[worker]]
    return reply, rose[0] if len(rose) == 1 else None


def _prompt_tokens(server: Server, target: Target) -> dict[str, float]:
    """The count rises at a request's first token, so well before its reply."""
    pages = {worker: server.connection.ask(f"{worker}/metrics").text for worker in target.worker_urls}
    return {
        worker: count
        for worker in pages
        if (count := metrics.counter(pages[worker], metrics.PROMPT_TOKENS)) is not None
    }


def open_sessions(server: Server, target: Target, opening: Request) -> list[tuple[str, Reply, str]]:
    """Two sessions on different workers, each with its first reply and worker. Only one if all reach the same."""
    by_worker: dict[str, tuple[str, Reply, str]] = {}
    for session in (secrets.token_hex(8) for _ in range(_MOST_SESSIONS)):
        reply, worker = send_traced(server, target, opening, session)
        if worker:
            by_worker[worker] = (session, reply, worker)
        if len(by_worker) == 2:
            break
    return list(by_worker.values())


def send_routed_and_direct(server: Server, target: Target, requests: Sequence[Request]) -> list[tuple[Reply, Reply]]:
    """Each request's reply through the router, and straight from a worker."""
    direct = [replace(request, other_path=target.worker_urls[0] + request.path) for request in requests]
    return list(zip(server.send(requests), server.send(direct), strict=True))


def each_spoilt(requests: Sequence[Request]) -> list[tuple[str, Request]]:
    """For each route's parameters in turn, a request that a worker refuses unless that parameter is lost on the way."""
    spoilt: dict[tuple[str, str], Request] = {}
    for request in requests:
        plain = replace(request, params={"max_tokens": 1})
        spoilt |= {(request.route, name): plain.with_params(**{name: _OF_NO_TYPE}) for name in request.params}
        top_level = (*request.extra, "cache_salt")
        spoilt |= {(request.route, name): plain.with_extra(**{name: _OF_NO_TYPE}) for name in top_level}
    return [(name, request) for (_, name), request in spoilt.items()]


def field_names(reply: Reply) -> set[str]:
    """The paths of the fields that hold something. A null is as good as no field."""
    return {".".join(path) for path, _ in _leaves(reply.document)}


def settled_values(reply: Reply) -> dict[str, list[Any]]:
    """By path, the values that forced tokens decide."""
    values: dict[str, list[Any]] = {}
    for path, value in _leaves(reply.document):
        if _VARYING.isdisjoint(path):
            values.setdefault(".".join(path), []).append(value)
    return values


def _leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, dict):
        for key, member in value.items():
            # Some objects are keyed by token, and near-ties decide which tokens those are.
            yield from _leaves(member, (*path, "*" if key.removeprefix("token_id:").isdecimal() else key))
    elif isinstance(value, list):
        for member in value:
            yield from _leaves(member, path)
    elif value is not None:
        yield path, value
