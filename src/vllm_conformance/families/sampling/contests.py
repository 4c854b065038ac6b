"""Weighs a penalty or a bias by which of two lifted words greedy decoding picks. It works in every logprobs mode.

Prompt logprobs give the model's own gap between the favourite and its rival. A bias then sets the favourite's lead
just above the handicap that the penalty should impose, where it must win, and just below, where it must lose.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hypothesis import strategies as st

from vllm_conformance.checks.rescoring import scoring_request
from vllm_conformance.contract.expect import left_unjudged
from vllm_conformance.contract.target import Target
from vllm_conformance.strategies.parameters import GREEDY
from vllm_conformance.strategies.tokens import words
from vllm_conformance.wire.completion import Completion
from vllm_conformance.wire.request import NO_PENALTIES, Request, Route
from vllm_conformance.wire.server import Server

TRIALS = 3
LIFT = 50.0  # It also gives the repetition penalty, which divides a logit, something to divide.

MARGIN = 1.0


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


@dataclass(frozen=True)
class Bout:
    lead: float
    favourite_wins: bool
    penalised: bool = True


@dataclass(frozen=True)
class Pick:
    """Which of the two words greedy decoding took in one bout."""

    bout: Bout
    completion: Completion

    @property
    def due(self) -> int:
        return self.completion.request.favoured_ids[0 if self.bout.favourite_wins else 1]

    @property
    def token(self) -> int:
        return self.completion.token_ids[-1]

    @property
    def right(self) -> bool:
        return self.token == self.due

    @property
    def lead(self) -> str:
        return f"the bias gives token {self.completion.request.favoured_ids[0]} a lead of {self.bout.lead:+g}"


def around(handicap: float) -> list[Bout]:
    return [Bout(handicap + MARGIN, favourite_wins=True), Bout(handicap - MARGIN, favourite_wins=False)]


def picks(
    server: Server, target: Target, case: Sequence[Request], bouts: Callable[[Request], list[Bout]]
) -> Iterator[Pick]:
    """`case` holds `TRIALS` requests for each contest. Where noise could decide one, all of them must be lost."""
    decisive = target.tolerance.single_tokens_count and 2 * target.tolerance.token <= MARGIN
    for start in range(0, len(case), TRIALS):
        results: list[Pick] = []
        for request in case[start : start + (1 if decisive else TRIALS)]:
            results = _trial(server, request, bouts(request))
            if all(result.right for result in results):
                break
        if not results:
            left_unjudged(case[start].route)
        yield from results


def _trial(server: Server, request: Request, bouts: list[Bout]) -> list[Pick]:
    """No results if the means of weighing are themselves broken: their own clauses report that."""
    pair = request.favoured_ids
    prefix = request.prompt + pair[:1] * request.params.get("min_tokens", 0)
    scores = [reply.prompt_positions for reply in server.send([scoring_request([*prefix, each], 0) for each in pair])]
    if not all(scores):
        return []
    gap = scores[0][-1].own.logprob - scores[1][-1].own.logprob
    if abs(gap) > LIFT / 2:
        return []
    results = _fight(server, request, gap, bouts)
    if all(result.right for result in results) or NO_PENALTIES.items() <= request.params.items():
        return results
    controls = _fight(server, request.with_params(**NO_PENALTIES), gap, around(0))
    return results if controls and all(control.right for control in controls) else []


def _fight(server: Server, request: Request, gap: float, bouts: list[Bout]) -> list[Pick]:
    favourite, rival = request.favoured_ids
    requests = [
        request.with_params(
            logit_bias={str(favourite): round(LIFT + bout.lead - gap, 3), str(rival): LIFT},
            **({} if bout.penalised else NO_PENALTIES),
        )
        for bout in bouts
    ]
    opening = [favourite] * request.params.get("min_tokens", 0)
    results = []
    for bout, reply in zip(bouts, server.send(requests), strict=True):
        as_planned = reply.only and reply.only.token_ids in ([*opening, favourite], [*opening, rival])
        if reply.only is None or not as_planned or reply.prompt_ids != request.prompt:
            return []
        results.append(Pick(bout, reply.only))
    return results
