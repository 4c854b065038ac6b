"""Requests in which a bias lifts two words above all others, for `rules.contest` to weigh a penalty or a bias."""

from collections.abc import Callable, Sequence
from typing import Any

from hypothesis import strategies as st

from vllm_conformance.strategies.sampling import GREEDY
from vllm_conformance.strategies.tokens import words
from vllm_conformance.target import Target
from vllm_conformance.wire.request import Request, Route

TRIALS = 3
LIFT = 50.0  # It also gives the repetition penalty, which divides a logit, something to divide.


@st.composite
def _trials(
    draw: st.DrawFn, target: Target, route: Route, in_prompt: Sequence[int], repeats: int, params: dict[str, Any]
) -> list[Request]:
    """`in_prompt` picks from the favourite (0) and its rival (1). `min_tokens` holds the rival back for `repeats`."""
    batch = []
    for nth in range(TRIALS):
        *pair, other = draw(words(target, 3, 3 * nth))
        contest = {"logit_bias": {str(word.id): LIFT for word in pair}, "max_tokens": repeats + 1}
        if repeats:
            contest |= {"min_tokens": repeats, "stop_token_ids": [pair[1].id]}
        prompt = [*(pair[index] for index in in_prompt), other]
        batch.append(target.saying(route, prompt).with_params(**GREEDY | contest | params))
    return batch


def _joined(parts: list[st.SearchStrategy[list[Request]]]) -> st.SearchStrategy[list[Request]]:
    return st.tuples(*parts).map(lambda batches: [request for batch in batches for request in batch])


def bias_contests(target: Target) -> st.SearchStrategy[list[Request]]:
    return _joined([_trials(target, route, (), 0, {}) for route in target.framed_routes])


def output_penalty_contests(name: str) -> Callable[[Target], st.SearchStrategy[list[Request]]]:
    """The favourite is in the output twice. Its rival is in the prompt, where it must not count."""

    def contests(target: Target) -> st.SearchStrategy[list[Request]]:
        raised = [_trials(target, route, (1,), 2, {name: 2.0}) for route in target.framed_routes]
        return _joined([*raised, _trials(target, "generate", (1,), 2, {name: -2.0})])

    return contests


@st.composite
def repetition_contests(draw: st.DrawFn, target: Target) -> list[Request]:
    """The favourite is in the prompt only, or in the output only."""
    params = {"repetition_penalty": draw(st.sampled_from([1.25, 1.5, 2.0]))}
    in_prompt = [_trials(target, route, (0,), 0, params) for route in target.framed_routes]
    return draw(_joined([*in_prompt, _trials(target, "generate", (), 1, params)]))
