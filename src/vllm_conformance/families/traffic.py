"""Batches of ordinary requests, whose replies the reply rules judge."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from vllm_conformance.contract.target import Target
from vllm_conformance.strategies.parameters import GREEDY, MIXED, NEARLY_ONE, sampling_params, scored, seeds
from vllm_conformance.strategies.texts import text_batch
from vllm_conformance.strategies.tokens import (
    SHORT_PROMPTS,
    block_edge_lengths,
    long_text,
    real_text,
    text_requests,
    words,
)
from vllm_conformance.wire.request import NEUTRAL, Request, Route

_CHAT_FEATURES = (("n", "logprobs", "stop"), ("prompt_logprobs", "logprobs", "stop_token_ids"))
_NIGHTLY_OUTPUT = 2048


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


@st.composite
def filtered(draw: st.DrawFn, target: Target) -> list[Request]:
    """Each filter set so that most tokens would break it if it were ignored."""
    hot = {"temperature": draw(st.sampled_from([2.0, 1.5]))}
    settings: list[dict[str, Any]] = [
        hot | {"top_k": draw(st.sampled_from([2, 1, 3, 5]))},
        hot | {"top_k": 8, "top_p": draw(st.sampled_from([0.3, 0.1, 0.2]))},
        hot | {"top_p": 1e-6},
    ]
    if target.has("min_p"):
        settings.append(hot | {"min_p": draw(st.sampled_from([0.5, 0.2, 0.9]))})
    plan: list[tuple[Route, dict[str, Any]]] = [(route, each) for route in target.routes for each in settings]
    plan += [("generate", {"top_p": draw(st.sampled_from([0.3, 0.1, 0.6]))})]
    if target.has("min_p"):
        plan += [("generate", hot | {"min_p": 0.25, "top_p": 0.3})]
    # Decoding that is only nearly greedy shows at a near-tie, and one position in twenty is one.
    plan += [("generate", {"temperature": 0.0, "max_tokens": 12}) for _ in range(16)]
    base = NEUTRAL | scored(target, 20) | {"max_tokens": 8}
    return [
        draw(text_requests(target, route, nth)).with_params(**base | setting)
        for nth, (route, setting) in enumerate(plan)
    ]


@st.composite
def only_filtered(draw: st.DrawFn, target: Target) -> list[Request]:
    """Neither seeded nor greedy. A `top_p` of 0.95 removes a twentieth at most, so it takes many draws to show."""
    base = NEUTRAL | scored(target, 20) | {"max_tokens": 8}
    wide = {"top_p": draw(st.sampled_from([0.95, 0.9])), "max_tokens": 12}
    settings: list[dict[str, Any]] = [
        {"temperature": 2.0, "top_k": 3},
        *2 * [{"temperature": 2.0, "top_k": 19}],
        {"top_p": 0.3},
        *16 * [wide | {"temperature": 0.5}],
        *16 * [wide | {"top_k": 15}],
        wide | {"temperature": 0.6, "top_k": 20},
    ]
    return [
        Request("generate", draw(real_text(target, 3, 3, nth))[::-1], base | setting)
        for nth, setting in enumerate(settings)
    ]


def only_greedy(target: Target) -> st.SearchStrategy[list[Request]]:
    return text_batch(target, ["generate"] * 8, GREEDY | scored(target, 5) | {"max_tokens": 4})


@st.composite
def masked(draw: st.DrawFn, target: Target) -> list[Request]:
    """A request of one token leaves its batch slot before a leaky server can move it."""
    params = NEUTRAL | {"temperature": 2.0, "max_tokens": 4 if target.has("batched_masks") else 1}
    allowed = [word.id for word in draw(words(target, draw(st.integers(2, 6))))]
    return draw(text_batch(target, target.routes, params | {"allowed_token_ids": allowed}))


@st.composite
def plain_samples(draw: st.DrawFn, target: Target) -> list[Request]:
    """Prompts of unrelated tokens leave the model unsure, and a draw tells most about the sampler where it is."""
    params = NEUTRAL | scored(target, 20) | {"temperature": NEARLY_ONE, "max_tokens": 16}
    shapes = [{"n": min(3, target.max_choices)}, {}, {}, {}]
    prompts = [draw(real_text(target, 3, 3, nth))[::-1] for nth in range(len(shapes))]
    batch = [Request("generate", prompt, params | shape) for prompt, shape in zip(prompts, shapes, strict=True)]
    return batch + draw(text_batch(target, ["chat"], params | {"max_tokens": 32}))


@st.composite
def samples_with_seeds(draw: st.DrawFn, target: Target) -> list[Request]:
    """Prompts of one token, which no prefill can split."""
    params = NEUTRAL | scored(target, 20) | {"temperature": NEARLY_ONE, "max_tokens": 16}
    first = draw(seeds) + 10 * abs(target.seed) % 2**40
    return [
        Request("generate", [word.id], params | {"seed": first + nth})
        for nth, word in enumerate(draw(words(target, 3)))
    ]


@st.composite
def shaped_samples(draw: st.DrawFn, target: Target) -> list[Request]:
    """A low temperature on each route, and each filter left wide enough to show if it is narrower."""
    params = NEUTRAL | scored(target, 20)
    # One sample a route leaves a server that ignores the temperature too near the limit: it would sometimes pass.
    batch = 3 * draw(text_batch(target, target.routes, params | {"temperature": 0.35, "max_tokens": 32}))
    filters: list[dict[str, Any]] = [
        {"top_k": 10},
        {"top_k": 12, "top_p": 0.9},
        *([{"min_p": 0.1}] if target.has("min_p") else []),
    ]
    for nth, setting in enumerate(filters):
        prompt = draw(real_text(target, 3, 3, nth))[::-1]
        batch.append(Request("generate", prompt, params | setting | {"temperature": 2.0, "max_tokens": 16}))
    return batch


def fixed_texts(target: Target) -> st.SearchStrategy[list[Request]]:
    """The same in every run on this tokenizer, so that any two runs can be compared."""
    params = GREEDY | {"max_tokens": 1, "prompt_logprobs": min(2, target.max_logprobs)}
    return st.just([Request("generate", target.text_ids[start : start + 20], params) for start in (0, 40, 80)])


@st.composite
def long_sequences(draw: st.DrawFn, target: Target) -> list[Request]:
    """A long sampled output, and a short one at the far end of the context."""
    length = min(draw(st.integers(140, _NIGHTLY_OUTPUT if target.nightly else 400)), target.context_length // 2)
    sampled = NEUTRAL | scored(target, 20) | {"temperature": NEARLY_ONE, "max_tokens": length}
    # Just past the last block edge, nearly all of the prompt is in the prefix cache already.
    last_edge = (target.context_length - 16) // target.block_size * target.block_size
    deep = target.of_length("generate", last_edge + 4).with_params(**GREEDY | scored(target, 5), max_tokens=8)
    batch = [Request("generate", draw(real_text(target)), sampled), deep]
    if target.nightly:  # No cache has this one, and it may take all the context.
        prompt = draw(long_text(target, target.context_length - 16 - draw(st.integers(0, target.context_length // 2))))
        batch.append(replace(deep, prompt=prompt).with_params(max_tokens=16))
    return batch
