"""Short requests of real text, which several families send."""

from collections.abc import Sequence
from typing import Any

from hypothesis import strategies as st

from vllm_conformance.contract.target import Target
from vllm_conformance.strategies.parameters import GREEDY
from vllm_conformance.strategies.tokens import (
    text_requests,
    words,
)
from vllm_conformance.wire.request import Request, Route


@st.composite
def text_batch(draw: st.DrawFn, target: Target, routes: Sequence[Route], params: dict[str, Any]) -> list[Request]:
    """One request of real text for each of `routes` that the server has."""
    return [
        draw(text_requests(target, route, nth)).with_params(**params)
        for nth, route in enumerate(routes)
        if route in target.routes
    ]


@st.composite
def chosen_ids(draw: st.DrawFn, target: Target) -> list[Request]:
    forced, *chosen = (word.id for word in draw(words(target, draw(st.integers(3, 4)))))
    params = GREEDY | target.confining([forced]) | {"max_tokens": 2, "logprob_token_ids": chosen}
    # Chat before 0.26 does not have the field and drops it silently, so no probe could tell that from a fault.
    routes: list[Route] = ["generate", "chat"] if target.is_at_least("0.26") else ["generate"]
    return draw(text_batch(target, routes, params))


def counted_chosen_ids(target: Target) -> st.SearchStrategy[list[Request]]:
    return chosen_ids(target).map(
        lambda batch: [each.with_params(logprobs=len(each.params["logprob_token_ids"])) for each in batch]
    )


def chat_routes(target: Target) -> list[Route]:
    """A split counts against an MoE only if it happens twice."""
    return ["chat"] if target.tolerance.single_tokens_count else ["chat", "chat"]
