"""Aborts, pauses or drops running requests, with evidence that it came about."""

import math
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from vllm_conformance.checks.agreement import expect_same_answers
from vllm_conformance.checks.endings import expect_accepted, expect_ok
from vllm_conformance.checks.streams import expect_no_error, expect_scored
from vllm_conformance.contract.expect import Violation, expect
from vllm_conformance.contract.symptom import symptom
from vllm_conformance.contract.target import Target
from vllm_conformance.errors import ServerLostError
from vllm_conformance.wire import control, metrics
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.connection import OWN_CONNECTION
from vllm_conformance.wire.flight import Flight
from vllm_conformance.wire.interrupts import postponing_interrupts
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server

_TOKENS_FIRST = 3
_ABORT_AGAIN_SECONDS = 0.25
_MOST_REPEATS = 8
_CONNECTIONS_A_REPEAT = 16
_PAUSED_SECONDS = 0.5
_CHUNKS_IN_TRANSIT_SECONDS = 0.1
_STILL_GENERATING_SECONDS = 1.0
_GRACE_SECONDS = 0.5
"""An interruption may come too late for a request that ends this soon after it."""


def _named(request: Request) -> Request:
    return request.with_extra(request_id=secrets.token_hex(16))


@contextmanager
def running_both_ways(server: Server, request: Request) -> Iterator[Flight | None]:
    """The request whole, then streamed. The stream's tokens are the only sign that the first runs too."""
    with server.begin([_named(request), _named(request).streamed(usage=True)]) as flight:
        # A busy server merges chunks, and a stream of one chunk has no seam at which a token could get lost.
        going = flight.await_tokens(1) and flight.await_tokens(1, max(_TOKENS_FIRST, flight.tokens(1) + 1))
        yield flight if going and not flight.ended(0) else None


def send_aborted(server: Server, target: Target, request: Request, report_misses: bool = False) -> list[Reply]:
    """The whole and the streamed reply; neither if they ended before the abort could act."""
    assert target.abort_path
    scattered = not target.has("one_api_process")
    with running_both_ways(server, request) as flight:
        if flight is None:
            return []
        abort = control.abort(target.abort_path, flight.server_ids(streaming=1))
        # Only the process that has a request can abort it, and a new connection may lead to any of them.
        again = [replace(abort, headers=dict(OWN_CONNECTION))] * _CONNECTIONS_A_REPEAT if scattered else [abort]
        # The first may reach the server before the request that is not streamed.
        first = server.send_alone(abort)
        repeats = 0
        while repeats < _MOST_REPEATS and not flight.await_all(_ABORT_AGAIN_SECONDS):
            server.send(again)
            repeats += 1
        replies = interrupted(flight.land(), by=first) if expect_ok(first) else []
    replies = [reply for reply in replies if not (scattered and _ran_to_its_end(reply))]
    # Unless a repeat got through, nothing shows that the choice of process was why the first did not.
    if scattered and repeats and replies and report_misses:
        expect(replies[-1], first, where=target.absent["one_api_process"]).that(
            "requests after one abort", False, expected="ended", observed="still running"
        )
    return replies


def _ran_to_its_end(reply: Reply) -> bool:
    return reply.only is not None and reply.only.finish_reason == "length"


def interrupted(replies: Sequence[Reply], by: Reply) -> list[Reply]:
    """Those that the call cut short, or had the time to."""
    too_late = by.exchange.ended + _GRACE_SECONDS
    return [reply for reply in replies if not _ran_to_its_end(reply) or reply.exchange.ended > too_late]


def expect_aborted(reply: Reply) -> None:
    if not (expect_accepted(reply) and reply.readable and expect_no_error(reply)):
        return
    if not expect(reply).equal("choice indexes after an abort", observed=reply.indexes, expected=[0]) or not reply.only:
        return
    expect_scored(reply.only)
    expect(reply.only).equal("finish reason after an abort", observed=reply.only.finish_reason, expected="abort")
    expect_all_counted_tokens(reply)


def expect_all_counted_tokens(reply: Reply) -> bool:
    """An output that lost its last tokens is still a true beginning, so only the server's count shows the loss."""
    if not (reply.usage and reply.only):
        return True
    counted, returned = reply.usage.completion_tokens, len(reply.only.token_ids)
    return expect(reply.only).equal("completion tokens in usage", observed=counted, expected=returned)


def joined(first: Reply, rest: Reply) -> Reply:
    """`rest`, as if it had generated the tokens of `first` too."""
    assert first.only and rest.only
    token_ids, logprobs = first.only.token_ids + rest.only.token_ids, first.only.positions + rest.only.positions
    return replace(rest, completions=[replace(rest.only, token_ids=token_ids, logprobs=logprobs)])


def expect_unbroken(subject: str, unbroken: Reply, reply: Reply, target: Target) -> None:
    if not (expect_accepted(reply) and expect_no_error(reply) and unbroken.only and reply.readable):
        return
    ending = [(len(each.token_ids), each.finish_reason) for each in reply.completions]
    due = [(len(unbroken.only.token_ids), unbroken.only.finish_reason)]
    if expect(reply, unbroken).equal(f"tokens and finish reason {subject}", observed=ending, expected=due):
        expect_scored(reply.completions[0])
        expect_same_answers(subject, [(unbroken, reply)], target)


@contextmanager
def held(server: Server, hold: Request, release: Request) -> Iterator[Reply | None]:
    """Yields the reply to `hold` if that was accepted. Whatever happens, the server is released."""
    with postponing_interrupts():
        try:
            reply = server.send_alone(hold)
            yield reply if expect_ok(reply) else None
        finally:
            released = server.send_last(release)
            if released.exchange.status is None:
                raise ServerLostError(released.answer)
            expect_ok(released)


def send_across_a_pause(server: Server, request: Request, mode: control.PauseMode, clear_cache: bool) -> Reply | None:
    """`None` if it had run to its end before the pause."""
    with server.begin([request.streamed()]) as flight:
        if not flight.await_tokens(0):
            return None
        with held(server, control.pause(mode, clear_cache), control.RESUME):
            ended = flight.await_all(_CHUNKS_IN_TRANSIT_SECONDS)
        (reply,) = flight.land()
    whole = reply.only and len(reply.only.token_ids) == request.params["max_tokens"]
    return None if mode == "keep" and ended and whole else reply


def answered_while_paused(server: Server, request: Request) -> Reply | None:
    with held(server, control.pause("keep"), control.RESUME) as paused:
        flight = server.begin([request])
        answered = flight.await_all(_PAUSED_SECONDS)
    (reply,) = flight.land()
    return reply if paused and expect_ok(reply) and answered else None


def tokens_until_idle(server: Server, before: str, prompt_tokens: int, seconds: float) -> float | None:
    """How many tokens were generated since the metrics `before`: infinitely many if they still come after `seconds`.

    `None` if other users' tokens may be among them, or ours are not, as behind a load balancer.
    """
    deadline = time.monotonic() + seconds
    while metrics.counter(now := server.metrics(), metrics.RUNNING) and time.monotonic() < deadline:
        if metrics.rise(before, now, metrics.PROMPT_TOKENS) > prompt_tokens:
            break
        time.sleep(0.1)
    generated = metrics.rise(before, now, metrics.GENERATED_TOKENS)
    if metrics.counter(now, metrics.RUNNING):
        time.sleep(_STILL_GENERATING_SECONDS)
        now = server.metrics()
        generated = math.inf if metrics.rise(before, now, metrics.GENERATED_TOKENS) > generated else generated
    shared = (
        metrics.counter(before, metrics.RUNNING) or metrics.rise(before, now, metrics.PROMPT_TOKENS) > prompt_tokens
    )
    return None if shared or generated <= 0 else generated


@symptom("abort-reaches-one-process")
def _abort_missed(reply: Reply, violation: Violation, target: Target) -> bool:
    return not target.has("one_api_process")


@symptom("aborted-stream-unfinished")
def _unfinished(reply: Reply, violation: Violation, target: Target) -> bool:
    return reply.request.streams and violation.observed is None
