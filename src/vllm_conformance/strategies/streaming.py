"""Turns part of a batch into streams, which the reply rules then judge at no cost in generation."""

import zlib
from collections import Counter
from collections.abc import Callable

from hypothesis import strategies as st

from vllm_conformance.contract.target import Target
from vllm_conformance.wire.request import Request

Batches = Callable[[Target], st.SearchStrategy[list[Request]]]


def can_stream(request: Request, target: Target) -> bool:
    """Whether its stream is due to hold all that its whole reply would."""
    several_may_crash = request.route == "generate" and not target.is_at_least("0.32")
    crashes = several_may_crash and request.params.get("n", 1) > 1
    # A grammar has a known fault that is recognised by its HTTP status, which a stream has sent by then.
    return (
        target.has("streams") and {"prompt_logprobs", "structured_outputs"}.isdisjoint(request.params) and not crashes
    )


def half_streamed(batches: Batches) -> Batches:
    """Every second of a batch's requests with one route and the same parameters, so that no kind is only ever
    streamed. A nightly run has batches enough to take half of every kind."""

    def halve(batch: list[Request], target: Target) -> list[Request]:
        seen: Counter[str] = Counter()

        def is_due(request: Request) -> bool:
            seen[kind := repr((request.route, request.params))] += 1
            turn = zlib.crc32(kind.encode()) if target.nightly else 0
            return (seen[kind] + turn) % 2 == 0 and can_stream(request, target)

        return [request.streamed(usage=True) if is_due(request) else request for request in batch]

    return lambda target: batches(target).map(lambda batch: halve(batch, target))
