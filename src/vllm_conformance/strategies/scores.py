"""Requests whose logprobs are compared with another answer."""

from dataclasses import replace

from hypothesis import strategies as st

from vllm_conformance.strategies.batches import scored, text_batch
from vllm_conformance.strategies.draws import NEARLY_ONE
from vllm_conformance.strategies.sampling import GREEDY
from vllm_conformance.strategies.tokens import long_text, real_text, words
from vllm_conformance.target import Target
from vllm_conformance.wire.request import NEUTRAL, Request, Route

_LONGEST_RESCORED = 1024
_NIGHTLY_OUTPUT = 2048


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


def _chats(target: Target) -> list[Route]:
    """A split counts against an MoE only if it happens twice."""
    return ["chat"] if target.tolerance.single_tokens_count else ["chat", "chat"]


def greedy_texts(target: Target) -> st.SearchStrategy[list[Request]]:
    routes: list[Route] = ["generate", "generate", "generate", *_chats(target)]
    return text_batch(target, routes, GREEDY | scored(target, 10) | {"max_tokens": 6})


def greedy_chats(target: Target) -> st.SearchStrategy[list[Request]]:
    return text_batch(target, _chats(target), GREEDY | scored(target, 10) | {"max_tokens": 5})


@st.composite
def unfiltered_samples(draw: st.DrawFn, target: Target) -> list[Request]:
    """Neutral settings, under which raw and processed logprobs are the same, in each shape that trainers ask for."""
    routes: list[Route] = ["generate", "generate", "generate", "generate", "chat"]
    shapes = [
        {"max_tokens": 20},
        scored(target, 0),
        scored(target, 1),
        {"n": min(2, target.max_choices)},
        {"prompt_logprobs": 0},
    ]
    base = NEUTRAL | scored(target, 5) | {"max_tokens": 8}
    texts = draw(text_batch(target, routes, base))
    batch = [request.with_params(**shape) for request, shape in zip(texts, shapes, strict=False)]
    if target.nightly:
        # Prompt logprobs take full-vocabulary logits for a whole chunk, so this stays far below a long context.
        length = draw(st.integers(8, min(target.context_length - 16, _LONGEST_RESCORED)))
        batch.append(Request("generate", draw(long_text(target, length)), base))
    if not target.has("reference"):  # It scores far longer prompts, for less.
        batch.append(target.of_length("generate", min(129, target.context_length // 2)).with_params(**base))
    if not target.mode.processed:
        (stop,) = draw(words(target, 1))
        batch.append(texts[0].with_params(**target.confining([stop.id]), stop_token_ids=[stop.id]))
    return batch


def fixed_texts(target: Target) -> st.SearchStrategy[list[Request]]:
    """The same in every run on this tokenizer, so that any two runs can be compared."""
    params = GREEDY | {"max_tokens": 1, "prompt_logprobs": min(2, target.max_logprobs)}
    return st.just([Request("generate", target.text_ids[start : start + 20], params) for start in (0, 40, 80)])


def one_text_a_route(target: Target) -> st.SearchStrategy[list[Request]]:
    return text_batch(target, target.routes, {})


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
