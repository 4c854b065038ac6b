"""Concurrent batches of ordinary requests."""

from collections.abc import Sequence
from typing import Any

from hypothesis import strategies as st

from vllm_conformance.strategies.sampling import GREEDY, MIXED, sampling_params
from vllm_conformance.strategies.tokens import SHORT_PROMPTS, block_edge_lengths, text_requests, words
from vllm_conformance.target import Target
from vllm_conformance.wire.request import NEUTRAL, Request, Route

_CHAT_FEATURES = (("n", "logprobs", "stop"), ("prompt_logprobs", "logprobs", "stop_token_ids"))


def scored(target: Target, alternatives: int) -> dict[str, Any]:
    """Parameters for an output of fixed length whose every token is scored."""
    return {"logprobs": min(alternatives, target.max_logprobs), "ignore_eos": True}


@st.composite
def text_batch(draw: st.DrawFn, target: Target, routes: Sequence[Route], params: dict[str, Any]) -> list[Request]:
    """One request of real text for each of `routes` that the server has."""
    return [
        draw(text_requests(target, route, nth)).with_params(**params)
        for nth, route in enumerate(routes)
        if route in target.routes
    ]


@st.composite
def mixed(draw: st.DrawFn, target: Target) -> list[Request]:
    """Every kind of short prompt and every sampling parameter, at least once each."""
    *shared, grammar = MIXED
    batch = []
    for nth, prompts in enumerate(SHORT_PROMPTS):
        always = shared[nth :: len(SHORT_PROMPTS)] + (["logprobs"] if nth % 2 else [])
        batch.append(Request("generate", draw(prompts(target)), draw(sampling_params(target, "generate", always))))
    extras: list[tuple[Route, Sequence[str]]] = [("generate", [grammar]), *(("chat", each) for each in _CHAT_FEATURES)]
    for nth, (route, features) in enumerate(extras):
        if route in target.routes:
            params = draw(sampling_params(target, route, features))
            batch.append(draw(text_requests(target, route, nth)).with_params(**params))
    return batch


@st.composite
def ragged_choices(draw: st.DrawFn, target: Target) -> list[Request]:
    """Several choices that end at different steps, and each count of alternatives that has a rule of its own."""
    batch = []
    for nth, count in enumerate((0, 1, 2)):
        cast = [word.id for word in draw(words(target, 3, nth))]
        params = NEUTRAL | {"temperature": 2.0, "n": target.max_choices, "max_tokens": 4}
        params |= target.confining(cast) | {"stop_token_ids": cast[:1], "logprobs": min(count, target.max_logprobs)}
        batch.append(Request("generate", cast[1:2], params))
    return batch + draw(text_batch(target, ["chat"], GREEDY | scored(target, 0) | {"max_tokens": 2}))


@st.composite
def block_edges(draw: st.DrawFn, target: Target) -> list[Request]:
    """Prompts that end around a KV block's edge, with outputs that cross it."""
    params = GREEDY | scored(target, 5) | {"max_tokens": 3}
    return [target.of_length("generate", length).with_params(**params) for length in draw(block_edge_lengths(target))]
