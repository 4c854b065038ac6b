"""Measures a penalty or a bias by which of two words the sampler picks. It works in every logprobs mode.

A large bias lifts two words above all others: the favourite, which the penalty hits, and its rival. Prompt logprobs
give the model's own gap between them, so the favourite can be given any lead. With a `presence_penalty` of 2, it must
win with a lead of 2.1 and lose with a lead of 1.9. Each of these two requests is a bout, and together they are a
contest. Noise can tip one bout, but helps the favourite as often as it harms it. So a bout that goes wrong is tried
again with other words, and only a long run of wrong picks is a finding.

That pins the difference between two biases to within 0.1, `presence_penalty` to 5%, `frequency_penalty` to 2.5% (4%
after 144 repeats) and `repetition_penalty` to 2%. On negative logits before vLLM 0.31, only the direction of the last
is checked.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from hypothesis import strategies as st

from vllm_conformance.checks.rescoring import scoring_request
from vllm_conformance.contract.expect import left_unjudged
from vllm_conformance.contract.target import OVERWHELMING_BIAS, Feature, Target
from vllm_conformance.families.sampling.doubts import Claim, Doubt, Doubts, case_threshold
from vllm_conformance.strategies.parameters import GREEDY
from vllm_conformance.strategies.tokens import words
from vllm_conformance.wire.completion import Completion, Reply
from vllm_conformance.wire.request import NO_PENALTIES, Request, Route
from vllm_conformance.wire.server import Server

NEEDS: list[Feature] = ["logit_bias", "prompt_logprobs"]

TRIALS = 3
"""A case holds so many requests for each contest. Further trials are made from the first, with other words."""
LIFT = 50.0  # It also gives the repetition penalty, which divides a logit, something to divide.

MARGIN = 1.0
"""Noise decides no more than one bout in five that is this far from a tie."""

_FINEST_MARGIN, _SHARE_OF_THE_HANDICAP, _SHARE_IF_LARGE = 0.1, 0.02, 0.04
_WIDEST_GAP = 40.0
_MORE_TRIALS = (2, 10, 20, 32, 64)
_SAMPLED = {"temperature": 1.0, "top_k": 1}
"""As sure as greedy decoding, but by the sampler for random draws."""


@st.composite
def trials(
    draw: st.DrawFn,
    target: Target,
    route: Route,
    in_prompt: Sequence[int],
    repeats: int,
    params: dict[str, Any],
    lift: float = LIFT,
) -> list[Request]:
    """`in_prompt` picks from the favourite (0) and its rival (1). `min_tokens` holds the rival back for `repeats`."""
    batch = []
    for nth in range(TRIALS):
        *pair, other = draw(words(target, 3, 3 * nth + len(in_prompt) + int(lift) + len(route) + len(params)))
        contest = {"logit_bias": {str(word.id): lift for word in pair}, "max_tokens": repeats + 1}
        if repeats:
            contest |= {"min_tokens": repeats, "stop_token_ids": [pair[1].id]}
        if lift < 0:  # Nothing else lets a negative score win.
            contest["allowed_token_ids"] = [word.id for word in pair]
        prompt = [*(pair[index] for index in in_prompt), other]
        batch.append(target.saying(route, prompt).with_params(**GREEDY | contest | params))
    return batch


def _joined(parts: list[st.SearchStrategy[list[Request]]]) -> st.SearchStrategy[list[Request]]:
    return st.tuples(*parts).map(lambda batches: [request for batch in batches for request in batch])


def bias_contests(target: Target) -> st.SearchStrategy[list[Request]]:
    greedy = [trials(target, route, (), 0, {}) for route in target.framed_routes]
    return _joined([*greedy, trials(target, "generate", (), 0, _SAMPLED)])


def output_penalty_contests(name: str) -> Callable[[Target], st.SearchStrategy[list[Request]]]:
    """The favourite is in the output twice. Its rival is in the prompt, where it must not count."""

    def contests(target: Target) -> st.SearchStrategy[list[Request]]:
        raised = [trials(target, route, (1,), 2, {name: 2.0}) for route in target.framed_routes]
        return _joined([*raised, trials(target, "generate", (1,), 2, _SAMPLED | {name: -2.0})])

    return contests


@st.composite
def repetition_contests(draw: st.DrawFn, target: Target) -> list[Request]:
    """This penalty divides a logit, which logprobs do not show. Against an unpenalised rival, only its direction shows.

    So both words are penalised, which divides the gap between them. A frequency penalty is applied afterwards, and the
    lead that just makes up for it tells by how much the gap was divided.
    """
    alone = {"repetition_penalty": draw(st.sampled_from([1.5, 1.25]))}
    measured = alone | {"frequency_penalty": 2.0}
    parts = [
        trials(target, "generate", (0,), 0, alone | _SAMPLED),
        trials(target, "generate", (0,), 0, alone, lift=-70.0),
        trials(target, "generate", (1,), 4, measured, lift=85.0),
        trials(target, target.framed_routes[-1], (0, 1), 4, measured, lift=85.0),
    ]
    if not target.leaks_masks:
        parts.append(trials(target, "generate", (1,), 4, measured, lift=-70.0))
    return draw(_joined(parts))


@dataclass(frozen=True)
class Bout:
    lead: float
    favourite_wins: bool
    penalised: bool = True
    margin: float = MARGIN


def around(handicap: float, margin: float = MARGIN) -> list[Bout]:
    return [
        Bout(handicap + margin, favourite_wins=True, margin=margin),
        Bout(handicap - margin, favourite_wins=False, margin=margin),
    ]


def due_bouts(request: Request) -> list[Bout]:
    """The bouts whose leads lie just above and just below what the request's penalties should take away."""
    params, repeats = request.params, request.params.get("min_tokens", 0)
    handicap = params["frequency_penalty"] * repeats + params["presence_penalty"] * bool(repeats)
    if (penalty := params["repetition_penalty"]) != 1:
        if not handicap:
            return [Bout(2 * MARGIN, favourite_wins=False)]
        handicap *= penalty if _lift(request) > 0 else 1 / penalty
    # A large one takes a long run of one word, on which rounding does more.
    share = _SHARE_IF_LARGE if _SHARE_IF_LARGE * abs(handicap) >= MARGIN else _SHARE_OF_THE_HANDICAP
    return around(handicap, max(_FINEST_MARGIN, share * abs(handicap)))


def expect_handicap(
    server: Server, target: Target, case: Sequence[Request], subject: str, bouts: Callable[[Request], list[Bout]]
) -> None:
    """Each contest gets one trial, and more while its picks look wrong. The first proven fault ends the case."""
    threshold = case_threshold(server)
    contests = [
        _Contest(server, target, case[start : start + TRIALS], subject, bouts(case[start]), Doubts(threshold))
        for start in range(0, len(case), TRIALS)
    ]
    _hold(server, target, [(contest, contest.next_trial()) for contest in contests])
    for contest in contests:
        contest.settle()
        lost = contest.doubts.proved
        if not (contest.means_are_sound() if lost else contest.won):
            left_unjudged(contest.given[0].route)
        else:
            contest.doubts.report()
        if lost:
            break


def _lift(request: Request) -> float:
    return float(next(iter(request.params["logit_bias"].values())))


@dataclass
class _Contest:
    server: Server
    target: Target
    given: Sequence[Request]
    subject: str
    bouts: list[Bout]
    doubts: Doubts
    _held: int = 0
    _random: random.Random = field(init=False)

    def __post_init__(self) -> None:
        self._random = random.Random(repr(self.given))

    def doubt(self, bout: Bout) -> Doubt:
        side = "win" if bout.favourite_wins else "lose"
        where = f"the bias gives one of two words a lead of {bout.lead:+g}, with which it should {side}"
        return self.doubts[Claim(self.subject, where, self._cause(bout))]

    def _cause(self, bout: Bout) -> str:
        penalised = not NO_PENALTIES.items() <= self.given[0].params.items()
        # A negative penalty helps the favourite, and so does a bias, since the favourite is then the unlikelier word.
        too_strong = bout.favourite_wins == (penalised and bout.lead > 0)
        too_strong ^= _lift(self.given[0]) < 0 < self.given[0].params["frequency_penalty"]  # It then widens the gap.
        return f"the {'penalty' if penalised else 'bias'} has too {'much' if too_strong else 'little'} effect"

    @property
    def open_bouts(self) -> list[Bout]:
        return [bout for bout in self.bouts if not self.doubt(bout).cleared]

    @property
    def won(self) -> bool:
        return not self.open_bouts

    def next_trial(self) -> Request:
        self._held += 1
        if self._held <= len(self.given):
            return self.given[self._held - 1]
        return _with_other_words(self.given[0], self.target, self._random)

    def settle(self) -> None:
        for count in _MORE_TRIALS:
            futile = self._held >= TRIALS and not any(each.trials for each in self.doubts.values())
            if self.won or self.doubts.proved or futile:
                break
            _hold(self.server, self.target, [(self, self.next_trial()) for _ in range(count)])

    def means_are_sound(self) -> bool:
        """Whether the same contest is won without the penalty. If not, another clause has the fault to report."""
        without = {"repetition_penalty": 1.0} if self.given[0].params["repetition_penalty"] != 1 else NO_PENALTIES
        given = [request.with_params(**without) for request in self.given]
        if given == list(self.given):
            return True
        control = _Contest(self.server, self.target, given, "", due_bouts(given[0]), Doubts(self.doubts.threshold))
        control.settle()
        return control.won


def _with_other_words(request: Request, target: Target, chance: random.Random) -> Request:
    frame = target.chat_frame if request.route == "chat" else None
    said = request.prompt[len(frame.ids_before) : -len(frame.ids_after) or None] if frame else request.prompt
    *pair, first, other = chance.sample(target.words, 4)
    cast = dict(zip(request.favoured_ids, pair, strict=True))
    ids = [word.id for word in pair]
    changes: dict[str, Any] = {
        "logit_bias": dict.fromkeys(map(str, ids), _lift(request)),
        "stop_token_ids": ids[1:],
        "allowed_token_ids": ids,
    }
    params = request.params | {name: value for name, value in changes.items() if name in request.params}
    return replace(target.saying(request.route, [first, *(cast.get(each, other) for each in said)]), params=params)


def _hold(server: Server, target: Target, due: list[tuple[_Contest, Request]]) -> None:
    """Holds one trial for each entry, all in a few batches."""
    scoring = [
        scoring_request([*request.prompt, *_opening(request), token_id], 0)
        for _, request in due
        for token_id in request.favoured_ids
    ]
    scores = [
        positions[-1].own.logprob if (positions := each.prompt_positions) else None for each in server.send(scoring)
    ]
    fights = []
    for (contest, request), favourite, rival in zip(due, scores[::2], scores[1::2], strict=True):
        if favourite is not None and rival is not None and abs(favourite - rival) <= _WIDEST_GAP:
            fights += [(contest, bout, _staged(request, bout, favourite - rival)) for bout in contest.open_bouts]
    fights.sort(key=lambda fight: fight[2].params["temperature"])
    for _, group in groupby(fights, lambda fight: fight[2].params["temperature"]):
        together = list(group)
        for (contest, bout, request), reply in zip(together, _send(server, target, together), strict=True):
            if completion := _as_planned(request, reply):
                won = set(completion.token_ids) == {request.favoured_ids[0]}
                is_clear = bout.margin >= MARGIN * target.tolerance.widening
                contest.doubt(bout).mostly(completion, won != bout.favourite_wins, 0.2 if is_clear else 0.5)


def _send(server: Server, target: Target, fights: list[tuple[_Contest, Bout, Request]]) -> list[Reply]:
    """A request of one token leaves its batch slot before a leaky server can move its mask."""
    requests = [request for *_, request in fights]
    leaky = [target.leaks_masks and "allowed_token_ids" in request.params for request in requests]
    batched = iter(server.send([request for request, alone in zip(requests, leaky, strict=True) if not alone]))
    return [server.send_alone(each) if alone else next(batched) for each, alone in zip(requests, leaky, strict=True)]


def _opening(request: Request) -> list[int]:
    opening: list[int] = request.favoured_ids[:1] * request.params.get("min_tokens", 0)
    return opening


def _staged(request: Request, bout: Bout, gap: float) -> Request:
    favourite, rival = request.favoured_ids
    if gap > 0 and not _opening(request) and NO_PENALTIES.items() <= request.params.items():
        favourite, rival, gap = rival, favourite, -gap
    biases = [_lift(request) + bout.lead - gap, _lift(request)]
    # As high as they may go, or a token that the model is sure of, such as a chat's `<think>`, could beat both.
    shift = max(biases) - OVERWHELMING_BIAS if _lift(request) > 0 else min(min(biases) + OVERWHELMING_BIAS, 0)
    return request.with_params(
        logit_bias={str(each): round(bias - shift, 3) for each, bias in zip((favourite, rival), biases, strict=True)},
        **({} if bout.penalised else NO_PENALTIES),
    )


def _as_planned(request: Request, reply: Reply) -> Completion | None:
    """`None` if the prompt, the length or the rival's wait went wrong: their own clauses report that."""
    tokens, rival = reply.only.token_ids if reply.only else [], request.favoured_ids[1]
    planned = len(tokens) == request.params["max_tokens"] and rival not in tokens[:-1]
    return reply.only if planned and reply.prompt_ids == request.prompt else None
