"""Whether a server that has dropped its cache, slept or reloaded its weights answers as before, and anew."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vllm_conformance.checks.agreement import prompt_comparison
from vllm_conformance.checks.closeness import expect_close
from vllm_conformance.checks.conditions import send_warm
from vllm_conformance.checks.rescoring import scoring_request
from vllm_conformance.contract.expect import Ledger, expect, recording_into
from vllm_conformance.contract.target import Target
from vllm_conformance.errors import ConformanceError
from vllm_conformance.families.lifecycle.interruptions import expect_unbroken
from vllm_conformance.wire import metrics
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server

_TEXT_TOKENS = 40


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
