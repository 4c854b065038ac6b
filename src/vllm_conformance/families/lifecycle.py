"""`lifecycle.`: interrupts running requests or drops the cache, with evidence that it came about."""

import math
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from hypothesis import strategies as st

from vllm_conformance.checks.agreement import expect_same_answers, prompt_comparison
from vllm_conformance.checks.closeness import expect_close
from vllm_conformance.checks.conditions import send_warm
from vllm_conformance.checks.endings import expect_accepted, expect_ok
from vllm_conformance.checks.rescoring import scoring_request
from vllm_conformance.checks.streams import expect_no_error, expect_scored
from vllm_conformance.contract.expect import Ledger, Violation, expect, recording_into
from vllm_conformance.contract.symptom import symptom
from vllm_conformance.contract.target import Target
from vllm_conformance.errors import ConformanceError, ServerLostError
from vllm_conformance.strategies.parameters import GREEDY, scored
from vllm_conformance.strategies.prefixes import cacheable_length
from vllm_conformance.strategies.tokens import real_text, words
from vllm_conformance.wire import control, metrics
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.connection import OWN_CONNECTION
from vllm_conformance.wire.flight import Flight
from vllm_conformance.wire.interrupts import postponing_interrupts
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server

_SHORTEST_OUTPUT = 12
_ROOM_FOR_THE_PROMPT = 48

_TOKENS_FIRST = 3
_ABORT_AGAIN_SECONDS = 0.25
_MOST_REPEATS = 8
_CONNECTIONS_A_REPEAT = 16
_PAUSED_SECONDS = 0.5
_CHUNKS_IN_TRANSIT_SECONDS = 0.1
_STILL_GENERATING_SECONDS = 1.0
_GRACE_SECONDS = 0.5
"""An interruption may come too late for a request that ends this soon after it."""

_TEXT_TOKENS = 40


def _lasting(target: Target, seconds: float) -> int:
    """A number of tokens that takes at least about this long, if the context holds them."""
    return min(
        max(round(seconds / target.seconds_per_token), _SHORTEST_OUTPUT), target.context_length - _ROOM_FOR_THE_PROMPT
    )


def _greedy(target: Target, prompt: list[int], max_tokens: int) -> Request:
    return Request("generate", prompt, GREEDY | scored(target, 5) | {"max_tokens": max_tokens})


def endless(target: Target) -> st.SearchStrategy[list[Request]]:
    """It is meant never to reach its end."""
    return real_text(target).map(lambda prompt: [_greedy(target, prompt, _lasting(target, 8))])


@st.composite
def endless_on_each_route(draw: st.DrawFn, target: Target) -> list[Request]:
    (request,) = draw(endless(target))
    said = [target.saying(route, draw(words(target, 2))).with_params(**request.params) for route in target.routes]
    # A template's frame can be long, and before 0.32 chat refuses a `max_tokens` that does not fit beside it.
    limit = min(request.params["max_tokens"], *(target.context_length - len(each.prompt) for each in said))
    return [each.with_params(max_tokens=limit) for each in said]


def pausable(target: Target) -> st.SearchStrategy[list[Request]]:
    return real_text(target).map(lambda prompt: [_greedy(target, prompt, _lasting(target, 0.3))])


def cached(target: Target) -> st.SearchStrategy[list[Request]]:
    """Its blocks are those of every long prompt, so it is most likely cached already."""
    length = cacheable_length(target) if target.has("prefix_cache") else 8
    prefix = target.of_length("generate", length).prompt
    return real_text(target, 1, 4).map(lambda tail: [_greedy(target, prefix + tail, 4)])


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


@contextmanager
def expecting_a_fresh_start(
    subject: str, server: Server, target: Target, request: Request, doubt: str | None = None
) -> Iterator[None]:
    """Where the server has a prefix cache, nothing is judged unless the request was seen to hit it beforehand.

    `doubt` says why other answers afterwards need not be the server's fault. They then leave the clause undecided.
    """
    # Of an MoE's few greedy tokens hardly any count, so a text is scored as well.
    text = [] if target.tolerance.single_tokens_count else [scoring_request(target.text_ids[:_TEXT_TOKENS], 0)]
    scored_earlier = server.send(text)
    earlier = server.send_alone(request)
    caches = target.has("prefix_cache")
    was_cached = caches and bool(send_warm(server, [request.with_params(max_tokens=1)], request))
    yield
    before = server.metrics()
    later = server.send_alone(request)
    after = server.metrics()
    if caches and not was_cached:
        return
    rescored = list(map(prompt_comparison, server.send(text), scored_earlier))

    def compare() -> None:
        if expect_close(f"scores of a text {subject}", rescored, target.tolerance):
            expect_unbroken(subject, earlier, later, target)

    if doubt and later.readable and _would_fail(compare):
        raise ConformanceError(f"The answers changed {subject}. {doubt}")
    compare()
    only_ours = metrics.rise(before, after, metrics.CACHE_QUERIES) == len(request.prompt)
    counted = metrics.rise(before, after, metrics.CACHE_HITS) if only_ours else None
    if caches and (hits := counted if later.cached_tokens is None else later.cached_tokens) is not None:
        expect(later, earlier).equal(f"cached tokens {subject}", observed=round(hits), expected=0)


def _would_fail(check: Callable[[], None]) -> bool:
    with recording_into(trial := Ledger(lambda violation: None)):
        check()
    return trial.failures > 0


def doubt_about_a_reload(server: Server, target: Target) -> str | None:
    if server.is_ours or _reload_spoils_experts(target):
        return None
    return (
        "Either the server had other weights in memory than on disk, and now has those on disk, or the reload spoils "
        "them. A server that the run starts (--vllm) tells which."
    )


def _reload_spoils_experts(target: Target) -> bool:
    return target.on_a_cpu and target.model is not None and target.model.moe


@symptom("abort-reaches-one-process")
def _abort_missed(reply: Reply, violation: Violation, target: Target) -> bool:
    return not target.has("one_api_process")


@symptom("aborted-stream-unfinished")
def _unfinished(reply: Reply, violation: Violation, target: Target) -> bool:
    return reply.request.streams and violation.observed is None


@symptom("reload-spoils-experts")
def _experts_spoilt(reply: Reply, violation: Violation, target: Target) -> bool:
    return _reload_spoils_experts(target)
