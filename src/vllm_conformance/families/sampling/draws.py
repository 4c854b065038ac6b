"""Requests that show what the sampler does."""

from hypothesis import strategies as st

from vllm_conformance.contract.target import Target
from vllm_conformance.strategies.parameters import GREEDY, scored, seeds
from vllm_conformance.strategies.texts import text_batch
from vllm_conformance.strategies.tokens import real_text, words
from vllm_conformance.wire.request import NEUTRAL, Request, Route

SEED_VOTES = 6
"""Noise can change a seeded draw, so a seed counts as ignored only if five of these six repeats differ."""

_LONGEST_CHAT = 128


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
