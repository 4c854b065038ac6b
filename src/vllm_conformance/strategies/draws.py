"""Requests that show what the sampler does."""

from typing import Any

from hypothesis import strategies as st

from vllm_conformance.strategies.batches import scored, text_batch
from vllm_conformance.strategies.sampling import GREEDY, seeds
from vllm_conformance.strategies.tokens import real_text, text_requests, words
from vllm_conformance.target import Target
from vllm_conformance.wire.request import NEUTRAL, Request, Route

SEED_VOTES = 6
NEARLY_ONE = 0.999
"""Raw logprobs still give the whole distribution here, while a sampler cannot skip its temperature step."""

_LONGEST_CHAT = 128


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
    plan += [("generate", {"top_p": draw(st.sampled_from([0.3, 0.1, 0.6]))}), ("generate", {"temperature": 0.0})]
    base = NEUTRAL | scored(target, 20) | {"max_tokens": 8}
    return [
        draw(text_requests(target, route, nth)).with_params(**base | setting)
        for nth, (route, setting) in enumerate(plan)
    ]


@st.composite
def with_bad_words(draw: st.DrawFn, target: Target) -> list[Request]:
    """Two possible words, of which each in turn is forbidden: the model prefers one of them."""
    pair = draw(words(target, 2))
    params = GREEDY | target.confining([word.id for word in pair]) | {"max_tokens": 2}
    return [
        target.saying(route, pair[:1]).with_params(**params, bad_words=[word.text])
        for route in target.routes
        for word in pair
    ]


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
    batch = draw(text_batch(target, target.routes, params | {"temperature": 0.35, "max_tokens": 32}))
    filters: list[dict[str, Any]] = [
        {"top_k": 10},
        {"top_k": 12, "top_p": 0.9},
        *([{"min_p": 0.1}] if target.has("min_p") else []),
    ]
    for nth, setting in enumerate(filters):
        prompt = draw(real_text(target, 3, 3, nth))[::-1]
        batch.append(Request("generate", prompt, params | setting | {"temperature": 2.0, "max_tokens": 16}))
    return batch


@st.composite
def omitted_fields(draw: st.DrawFn, target: Target) -> list[Request]:
    prompts = [draw(real_text(target, 3, 3, nth))[::-1] for nth in range(2)]
    return [
        Request("generate", prompt, {"seed": draw(seeds), "max_tokens": 10, "ignore_eos": True}) for prompt in prompts
    ]


@st.composite
def several_samples(draw: st.DrawFn, target: Target) -> list[Request]:
    """Choice i draws with seed + i, so the seeds lie far enough apart not to overlap."""
    params = NEUTRAL | scored(target, 20) | {"temperature": 2.0, "max_tokens": 10}
    generate = Request("generate", [draw(words(target, 1))[0].id], params)
    chat = draw(text_batch(target, ["chat"], params))
    seed = draw(seeds)
    return [
        generate.with_params(n=2, seed=seed),
        generate.with_params(seed=seed + 100),
        generate.with_params(n=2),
        generate,
        *(request.with_params(n=2) for request in chat),
    ]


@st.composite
def seeded_samples(draw: st.DrawFn, target: Target) -> list[Request]:
    """For each kind of request, one long sample and short ones that vote if it does not repeat."""
    kinds: list[tuple[Route, int]] = [
        *((route, 1) for route in target.routes),
        ("generate", min(2, target.max_choices)),
    ]
    if not target.has("split_seeded_prompts") and (target.prefill_chunk or _LONGEST_CHAT) < _LONGEST_CHAT:
        kinds = [kind for kind in kinds if kind[0] != "chat"]
    batch = []
    for route, count in kinds:
        params = NEUTRAL | {"temperature": 2.0, "ignore_eos": True, "n": count}
        for nth, request in enumerate(draw(text_batch(target, [route] * SEED_VOTES, params))):
            batch.append(request.with_params(seed=draw(seeds) + 10 * nth, max_tokens=2 if nth else 8))
    return batch
