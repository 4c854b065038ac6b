"""Weighs a penalty or a bias by which of two lifted words greedy decoding picks. It works in every logprobs mode.

Prompt logprobs give the model's own gap between the favourite and its rival. A bias then sets the favourite's lead
just above the handicap that the penalty should impose, where it must win, and just below, where it must lose.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vllm_conformance.harness.expect import expect, left_unjudged
from vllm_conformance.rules.rescoring import scoring_request
from vllm_conformance.strategies.contests import LIFT, TRIALS
from vllm_conformance.target import Target
from vllm_conformance.wire.completion import Completion
from vllm_conformance.wire.request import NO_PENALTIES, Request
from vllm_conformance.wire.server import Server

MARGIN = 1.0


@dataclass(frozen=True)
class Bout:
    lead: float
    favourite_wins: bool
    penalised: bool = True


@dataclass(frozen=True)
class _Result:
    bout: Bout
    completion: Completion

    @property
    def due(self) -> int:
        return self.completion.request.favoured_ids[0 if self.bout.favourite_wins else 1]

    @property
    def right(self) -> bool:
        return self.completion.token_ids[-1] == self.due


def around(handicap: float) -> list[Bout]:
    return [Bout(handicap + MARGIN, favourite_wins=True), Bout(handicap - MARGIN, favourite_wins=False)]


def expect_handicap(
    server: Server, target: Target, case: Sequence[Request], subject: str, bouts: Callable[[Request], list[Bout]]
) -> None:
    """`case` holds `TRIALS` requests for each contest. Where noise could decide one, all of them must be lost."""
    decisive = target.tolerance.single_tokens_count and 2 * target.tolerance.token <= MARGIN
    for start in range(0, len(case), TRIALS):
        results: list[_Result] = []
        for request in case[start : start + (1 if decisive else TRIALS)]:
            results = _trial(server, request, bouts(request))
            if all(result.right for result in results):
                break
        if not results:
            left_unjudged(case[start].route)
        for result in results:
            favourite = result.completion.request.favoured_ids[0]
            where = f"the bias gives token {favourite} a lead of {result.bout.lead:+g}"
            expect(result.completion, where=where).equal(
                subject, observed=result.completion.token_ids[-1], expected=result.due
            )


def _trial(server: Server, request: Request, bouts: list[Bout]) -> list[_Result]:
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


def _fight(server: Server, request: Request, gap: float, bouts: list[Bout]) -> list[_Result]:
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
        results.append(_Result(bout, reply.only))
    return results
