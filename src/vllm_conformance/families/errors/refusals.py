"""Sends what may harm a server one request at a time, so that a death has one cause."""

from collections.abc import Callable, Sequence

from vllm_conformance.checks.endings import expect_accepted
from vllm_conformance.checks.survival import expect_alive, harmless
from vllm_conformance.contract.expect import expect
from vllm_conformance.contract.target import Target
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.connection import BUSY_STATUSES
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.schemas import first_problem
from vllm_conformance.wire.server import Server

REFUSAL_SECONDS = 30
"""A refusal needs no place in the engine's queue."""


def expect_refused(server: Server, target: Target, requests: Sequence[Request]) -> None:
    """After a death the server is restarted for the requests that remain."""
    for nth, request in enumerate(requests):
        if nth == 0 or server.killed:
            server.send_alone(harmless(target))
        (reply,) = server.begin([request]).land(REFUSAL_SECONDS)
        settled = _is_refusal(reply) and nth < len(requests) - 1
        alive = settled or expect_alive(server, target, reply, may_be_busy=_is_refusal(reply))
        if alive and reply.exchange.status not in BUSY_STATUSES:
            _expect_refusal(reply)


def expect_survived(
    server: Server, target: Target, requests: Sequence[Request], judge: Callable[[Reply], object] | None = None
) -> None:
    """Each may be served or refused. All provoke one fault, so the first death ends them."""
    server.send_alone(harmless(target))
    for request in requests:
        # Its `max_tokens` says nothing of the time that it may fairly take.
        (reply,) = server.begin([request]).land(server.patience.for_batch([request.with_params(max_tokens=1)]))
        if not expect_alive(server, target, reply):
            return
        (judge or _expect_answer)(reply)


def expect_survived_in_a_batch(server: Server, target: Target, request: Request, neighbour: Request) -> None:
    with server.begin([neighbour.streamed()]) as flight:
        if not flight.await_tokens(0):
            return
        (reply,) = server.begin([request]).land()
        beside = flight.drop()
    if expect_alive(server, target, reply, *beside):
        expect_accepted(reply)


def _is_refusal(reply: Reply) -> bool:
    status = reply.exchange.status or 0
    return (400 <= status < 500 and status not in BUSY_STATUSES) or bool(reply.stream and reply.stream.errors)


def _expect_answer(reply: Reply) -> None:
    answered = reply.exchange.status == 200 or _is_refusal(reply)
    expect(reply).that("answer to a risky request", answered, expected="HTTP 200 or 4xx", observed=reply.answer)


def _expect_refusal(reply: Reply) -> None:
    expected = "HTTP 4xx or an error event" if reply.request.streams else "HTTP 4xx"
    if not expect(reply).that(
        "answer to an invalid request", _is_refusal(reply), expected=expected, observed=reply.answer
    ):
        return
    body = reply.stream.errors[0] if reply.stream else reply.document
    # vLLM's check of the API key answers with a bare string under "error".
    bare = reply.exchange.status == 401 and isinstance(body.get("error"), str)
    explained = bare or first_problem("error", body) is None
    expect(reply).that("error body", explained, expected="an error object", observed=reply.exchange.response)
