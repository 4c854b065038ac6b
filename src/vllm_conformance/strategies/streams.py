"""Requests to be streamed. A case holds them unstreamed."""

from hypothesis import strategies as st

from vllm_conformance.strategies.batches import scored
from vllm_conformance.strategies.sampling import GREEDY
from vllm_conformance.strategies.tokens import real_text, words
from vllm_conformance.target import OVERWHELMING_BIAS, Target
from vllm_conformance.wire.request import NEUTRAL, Request

# Two bytes each in UTF-8, and too rare for most vocabularies to hold whole. The last two are unassigned.
_RARE_CHARACTERS = "\u04a9\u01c5\u0223\u07cb\u0496\u0182\u0378\u07fb"
ANCHOR = "a"
"""Goes before such a character, since some tokenizers mark the start of a text."""


@st.composite
def endings(draw: st.DrawFn, target: Target) -> list[Request]:
    """Forced outputs that end by length on each route, by a stop id and by a stop string."""
    opener, word = draw(words(target, 2))
    params = GREEDY | target.confining([word.id]) | scored(target, draw(st.integers(0, 3)) + 2)
    params["max_tokens"] = draw(st.integers(3, 8))
    batch = [target.saying(route, [opener]).with_params(**params) for route in target.routes]
    batch.append(batch[0].with_params(stop_token_ids=[word.id]))
    if target.has("stop_strings") and target.has("logit_bias"):
        # Its start is held back from the text while it may still match, but not from the ids.
        batch.append(batch[draw(st.integers(0, len(target.routes) - 1))].with_params(stop=[word.text * 2]))
    return batch


@st.composite
def endings_and_free_text(draw: st.DrawFn, target: Target) -> list[Request]:
    free = Request("generate", draw(real_text(target)), GREEDY | scored(target, 5) | {"max_tokens": 6})
    return [*draw(endings(target)), free]


@st.composite
def one_a_route(draw: st.DrawFn, target: Target) -> list[Request]:
    params = GREEDY | {"max_tokens": draw(st.integers(2, 8)), "ignore_eos": True}
    return [target.saying(route, draw(words(target, 1))).with_params(**params) for route in target.routes]


@st.composite
def ragged_choices(draw: st.DrawFn, target: Target) -> list[Request]:
    cast = draw(words(target, 4))
    ids = [word.id for word in cast[1:]]
    params = NEUTRAL | scored(target, 0) | target.confining(ids) | {"temperature": 2.0, "stop_token_ids": ids[:1]}
    counts = {"generate": target.max_choices, "chat": 2}
    return [
        target.saying(route, cast[:1]).with_params(**params, n=counts[route], max_tokens=draw(st.integers(4, 8)))
        for route in target.routes
    ]


def scored_prompts(target: Target) -> st.SearchStrategy[list[Request]]:
    counts = st.integers(0, min(2, target.max_logprobs))
    return st.builds(
        lambda prompt, count: [Request("generate", prompt, GREEDY | {"max_tokens": 1, "prompt_logprobs": count})],
        real_text(target),
        counts,
    )


def rare_characters(target: Target) -> st.SearchStrategy[list[Request]]:
    """Asks for the ids of `ANCHOR`, and then of each character after it."""
    return st.permutations(_RARE_CHARACTERS).map(
        lambda characters: [
            Request.to("/tokenize", {"prompt": ANCHOR + text, "add_special_tokens": False})
            for text in ["", *characters]
        ]
    )


def spelling(target: Target, first: int, second: int) -> Request:
    """A chat reply of these two tokens: the bias puts them in order, and the penalty sinks each once it is out."""
    bias = {str(first): OVERWHELMING_BIAS, str(second): 0.55 * OVERWHELMING_BIAS}
    params = GREEDY | scored(target, 0) | {"logit_bias": bias, "repetition_penalty": 100.0, "max_tokens": 2}
    return target.saying("chat", target.words[:1]).with_params(**params)
