"""Valid combinations of sampling parameters."""

from collections.abc import Collection
from typing import Any

from hypothesis import strategies as st

from vllm_conformance.contract.target import Target, Word
from vllm_conformance.strategies.tokens import words
from vllm_conformance.wire.request import NEUTRAL, Route

GREEDY: dict[str, Any] = NEUTRAL | {"temperature": 0.0}
"""`NEUTRAL` at temperature 0."""

MIXED = (
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty"),
    *("repetition_penalty", "min_tokens", "stop", "stop_token_ids", "ignore_eos", "logprobs", "prompt_logprobs"),
    *("logit_bias", "allowed_token_ids", "bad_words", "repetition_detection", "detokenize", "skip_special_tokens"),
    *("spaces_between_special_tokens", "include_stop_str_in_output", "skip_reading_prefix_cache"),
    "structured_outputs",
)
"""The parameters that `sampling_params` combines freely."""

PARAMETERS = frozenset({*MIXED, "max_tokens", "logprob_token_ids"})

_GENERATE_ONLY = ("detokenize", "skip_reading_prefix_cache")
# With a grammar, each of these could mask every token or run past the grammar's end.
_NOT_WITH_A_GRAMMAR = ("allowed_token_ids", "bad_words", "min_tokens", "ignore_eos", "stop_token_ids", "detokenize")

seeds = st.integers(0, 2**62)
NEARLY_ONE = 0.999
"""Raw logprobs still give the whole distribution here, while a sampler cannot skip its temperature step."""


def _between(low: float, high: float, *landmarks: float) -> st.SearchStrategy[float]:
    return st.sampled_from(landmarks) | st.integers(round(low * 100), round(high * 100)).map(lambda steps: steps / 100)


def _values(target: Target, cast: list[Word], max_tokens: int) -> dict[str, st.SearchStrategy[Any]]:
    """The first word is always allowed and is never a stop or a bad word, so some token always stays unmasked."""
    ids = [word.id for word in cast]
    counts = sorted({min(count, target.max_logprobs) for count in (5, 0, 1, 2, 20)}, key=lambda count: count != 5)
    return {
        "n": st.integers(min(2, target.max_choices), target.max_choices) | st.just(1),
        "temperature": _between(0, 2, 0.7, 0.0, 1.0, 2.0, 0.001),
        "top_p": _between(0.01, 1, 0.9, 1.0),
        "top_k": st.sampled_from([3, -1, 0, 1, 2, 50, 1000]),
        "min_p": _between(0, 1, 0.1, 0.0, 1.0),
        "seed": seeds | st.just(-1),
        "presence_penalty": _between(-2, 2, 0.5, 0.0, 2.0, -2.0),
        "frequency_penalty": _between(-2, 2, 0.5, 0.0, 2.0, -2.0),
        "repetition_penalty": _between(0.5, 2, 1.2, 1.0),
        "min_tokens": st.integers(0, max_tokens).map(lambda fewer: max_tokens - fewer),
        "stop": st.lists(st.sampled_from(["e", ".", cast[3].text, "\n\n", "é"]), min_size=1, max_size=4, unique=True)
        | st.just(cast[3].text),
        "stop_token_ids": st.lists(st.sampled_from(ids[1:6]), min_size=1, max_size=4, unique=True),
        "ignore_eos": st.sampled_from([True, False]),
        "logprobs": st.sampled_from(counts),
        "prompt_logprobs": st.sampled_from(counts),
        "logit_bias": st.dictionaries(
            st.sampled_from([str(each) for each in ids]),
            _between(-100, 100, 5.0, 100.0, -100.0),
            min_size=1,
            max_size=3,
        ),
        "allowed_token_ids": st.sampled_from([4, 1, 2, 8]).map(lambda count: ids[:count]),
        "bad_words": st.lists(st.sampled_from([word.text for word in cast[6:]]), min_size=1, unique=True),
        "repetition_detection": st.fixed_dictionaries(
            {"max_pattern_size": st.integers(1, 2), "min_count": st.integers(2, 3)}
        ),
        "detokenize": st.booleans(),
        "skip_special_tokens": st.booleans(),
        "spaces_between_special_tokens": st.booleans(),
        "include_stop_str_in_output": st.sampled_from([True, False]),
        "skip_reading_prefix_cache": st.sampled_from([True, False]),
        "structured_outputs": st.sampled_from([{"regex": "[a-z ]{2,40}"}, {"choice": ["yes", "no"]}]),
    }


def _unavailable(target: Target, route: Route) -> set[str]:
    names = set(_GENERATE_ONLY if route != "generate" else ())
    if not target.has("split_seeded_prompts"):
        names.add("seed")
    if target.leaks_masks:
        names.add("allowed_token_ids")
    if not target.has("stop_strings"):
        names |= {"stop", "bad_words", "structured_outputs"}
    return names | (set(target.absent) & {"logit_bias", "min_p"})


@st.composite
def sampling_params(
    draw: st.DrawFn, target: Target, route: Route, always: Collection[str] = (), lengths: tuple[int, int] = (5, 10)
) -> dict[str, Any]:
    """Sets the parameters in `always`, and sets or omits each of the others."""
    max_tokens = draw(st.integers(*lengths) | st.just(1))
    values = _values(target, draw(words(target, 8)), max_tokens)
    unavailable = _unavailable(target, route)
    chance = st.sampled_from([False, False, False, True])
    params = {
        name: draw(values[name]) for name in MIXED if name not in unavailable and (name in always or draw(chance))
    }
    if "structured_outputs" in params:
        clashing = _NOT_WITH_A_GRAMMAR if "structured_outputs" in always else ("structured_outputs",)
        params = {name: value for name, value in params.items() if name not in clashing}
    if params.get("n", 1) > 1 and not params.get("temperature"):
        params["temperature"] = 1.0  # Greedy allows one choice only, and the model's default may be greedy.
    if "stop" in params and "detokenize" in params:
        params["detokenize"] = True
    spelled_out = NEUTRAL if draw(st.booleans()) else {}
    return spelled_out | params | {"max_tokens": max_tokens}


def scored(target: Target, alternatives: int) -> dict[str, Any]:
    """Parameters for an output of fixed length whose every token is scored."""
    return {"logprobs": min(alternatives, target.max_logprobs), "ignore_eos": True}
