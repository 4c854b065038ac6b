"""Requests that show what a router does, where it sent them, and what it did to them and their replies."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from vllm_conformance.contract.target import Target
from vllm_conformance.strategies.parameters import GREEDY, MIXED, sampling_params
from vllm_conformance.strategies.tokens import text_requests, words
from vllm_conformance.wire import metrics
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.request import Request, Route
from vllm_conformance.wire.server import Server

_TURNS = 10  # A router that ignores the session keeps so many together once in 500 tries.

_TOP_LEVEL: dict[Route, dict[str, Any]] = {
    "generate": {"priority": 0, "return_token_ids": True},
    "completions": {"priority": 0, "return_token_ids": True, "return_tokens_as_token_ids": True},
    "chat": {"priority": 0, "return_token_ids": True, "return_tokens_as_token_ids": True, "chat_template_kwargs": {}},
}

SESSION_HEADER = "x-session-id"

_MOST_SESSIONS = 24
_OF_NO_TYPE = [["wrong"]]
# What two workers, or two runs on a GPU, may rightly give other values.
_VARYING = frozenset(
    {"id", "request_id", "created", "system_fingerprint", "metrics", "routed_experts", "weight_versions"}
    | {"logprobs", "prompt_logprobs", "prompt_tokens_details"}
)


def _routes(target: Target) -> list[Route]:
    return [*target.routes, "completions"] if target.has("completions") else target.routes


@st.composite
def conversation(draw: st.DrawFn, target: Target) -> list[Request]:
    """Each turn is one word longer than the last, and they take the routes in turn."""
    said, routes = draw(words(target, 8)) * 2, _routes(target)
    turns = (target.saying(routes[nth % len(routes)], said[: nth + 1]) for nth in range(_TURNS))
    return [turn.with_params(**GREEDY, max_tokens=2, ignore_eos=True) for turn in turns]


@st.composite
def forced_with_every_field(draw: st.DrawFn, target: Target) -> list[Request]:
    """Outputs that are the same on any worker, and whose length, ending or text each parameter changes."""
    opener, word = draw(words(target, 2))
    count = min(2, target.max_logprobs)
    changes: list[dict[str, Any]] = [
        {"n": min(2, target.max_choices), "temperature": 1.0, "logprobs": count, "prompt_logprobs": count},
        {"stop_token_ids": [word.id]},
    ]
    if target.has("stop_strings"):
        changes.append({"stop": [word.text], "include_stop_str_in_output": True, "min_tokens": 1})
    params = GREEDY | target.confining([word.id]) | {"max_tokens": draw(st.integers(3, 6))}
    return [
        target.saying(route, [opener]).with_params(**params | change).with_extra(request_id=f"{route}-{nth}")
        for route in _routes(target)
        for nth, change in enumerate(changes)
    ]


@st.composite
def with_every_parameter(draw: st.DrawFn, target: Target) -> list[Request]:
    """One request for each route. A grammar rules out other parameters, so it gets one of its own."""
    *most, grammar = MIXED
    batch = []
    for route in _routes(target):
        request = draw(text_requests(target, route)).with_extra(**_TOP_LEVEL[route])
        batch += [request.with_params(**draw(sampling_params(target, route, names))) for names in (most, [grammar])]
    return batch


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
