"""Tests whether sampled tokens follow the distribution that their own replies list.

The test asks how much better a fixed mixture of wrong samplers explains the draws than the right sampler does. If the
sampler is right, that likelihood ratio reaches 1/rate with a chance of at most `rate` (Ville's inequality), however
many tokens are pooled and whenever the traffic stops. An error much smaller than those of the wrong samplers, such as
a temperature off by well under a tenth, builds no evidence.

Traffic on generate goes on until a temperature wrong by a fifth would show. In the quick profile the other pools are
small, and show only gross errors. The listed logprobs are taken on trust here, since the reference checks them.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vllm_conformance.checks.filters import View, is_about_one, view, with_known_scores
from vllm_conformance.checks.survivors import Head
from vllm_conformance.contract.target import Target
from vllm_conformance.wire.completion import MASKED, Completion
from vllm_conformance.wire.request import NEUTRAL, Request

FALSE_ALARM_RATE = 2e-4
"""For a whole run, shared between the pools."""

ENOUGH_INFORMATION = 2200
"""A summed variance of scores. With the run's other samples, it shows a temperature off by a fifth 99 times in 100."""

_POOL_SHARES = {"generate at temperature 1": 0.55, "chat at temperature 1": 0.1}
_OTHER_POOL_SHARE = 0.05  # Each of three filters, each route at other temperatures, seeded requests, and `n` above 1.
_LEAST_TAIL = 0.02
_TAIL_DEPTH = 2.5  # How far below the last listed token a typical unlisted one lies. Only the power depends on it.


@dataclass(frozen=True)
class WrongSampler:
    description: str
    weight: float
    temperature: float = 1.0
    tail: float = 1.0


WRONG_SAMPLERS = (
    WrongSampler("a temperature about a fifth too high", 0.3, temperature=1.2),
    WrongSampler("a temperature about a fifth too low", 0.3, temperature=0.82),
    WrongSampler("a temperature far too high", 0.1, temperature=2.0),
    WrongSampler("a temperature far too low, or a filter too narrow", 0.1, temperature=0.5),
    WrongSampler("nearly greedy decoding", 0.1, temperature=0.1),
    WrongSampler("a filter that was not asked for", 0.1, tail=0.5),
)
_INVERSE_TEMPERATURES = np.array([[1 / each.temperature] for each in WRONG_SAMPLERS])
_LOG_TAILS = np.log([each.tail for each in WRONG_SAMPLERS])
_LOG_WEIGHTS = np.log([each.weight for each in WRONG_SAMPLERS])


@dataclass(frozen=True)
class Outcomes:
    """The listed tokens at one position and, last, the rest of the vocabulary as one outcome, if its mass is known."""

    log_chances: NDArray[np.float64]
    scores: NDArray[np.float64]
    has_tail: bool

    @classmethod
    def of(cls, head: Sequence[float], tail_mass: float, edge: float) -> "Outcomes":
        has_tail = tail_mass > 0
        log_weights = np.array([*head, math.log(tail_mass)] if has_tail else head)
        scores = np.array([*head, edge - _TAIL_DEPTH] if has_tail else head)
        return cls(log_weights - np.logaddexp.reduce(log_weights), scores, has_tail)

    def log_ratios(self) -> NDArray[np.float64]:
        """By wrong sampler and outcome: how much likelier that sampler makes it."""
        tilts = (_INVERSE_TEMPERATURES - 1) * self.scores
        if self.has_tail:
            tilts[:, -1] += _LOG_TAILS
        ratios: NDArray[np.float64] = tilts - np.logaddexp.reduce(tilts + self.log_chances, axis=1, keepdims=True)
        return ratios

    @property
    def information(self) -> float:
        chances = np.exp(self.log_chances)
        return float(chances @ (self.scores - chances @ self.scores) ** 2)


def log_evidence(log_ratios: NDArray[np.float64]) -> NDArray[np.float64]:
    """The mixture's log likelihood ratio, from each wrong sampler's along the last axis."""
    evidence: NDArray[np.float64] = np.logaddexp.reduce(log_ratios + _LOG_WEIGHTS, axis=-1)
    return evidence


def log_threshold(pool: str) -> float:
    return -math.log(FALSE_ALARM_RATE * _POOL_SHARES.get(pool, _OTHER_POOL_SHARE))


@dataclass
class Pool:
    tokens: int = 0
    information: float = 0.0
    log_ratios: NDArray[np.float64] = field(default_factory=lambda: np.zeros(len(WRONG_SAMPLERS)))
    _telling: dict[int, tuple[float, Completion]] = field(default_factory=dict)

    def add(self, completion: Completion, ratios: NDArray[np.float64]) -> None:
        self.log_ratios += ratios
        for index, ratio in enumerate(ratios.tolist()):
            if index not in self._telling or ratio > self._telling[index][0]:
                self._telling[index] = ratio, completion

    @property
    def likeliest(self) -> WrongSampler:
        return WRONG_SAMPLERS[int(self.log_ratios.argmax())]

    @property
    def most_telling(self) -> Completion:
        return self._telling[int(self.log_ratios.argmax())][1]


def lists_alternatives(request: Request) -> bool:
    """Whether its reply can show the distribution that a token was drawn from."""
    return isinstance(asked := request.params.get("logprobs"), int) and asked >= 2


def pools(completions: Iterable[Completion], target: Target) -> dict[str, Pool]:
    found: dict[str, Pool] = defaultdict(Pool)
    for completion in with_known_scores(_fresh_samples(completions), target):
        tokens, information, ratios = 0, 0.0, np.zeros(len(WRONG_SAMPLERS))
        for outcomes, drawn in _draws(completion, target):
            tokens += 1
            information += outcomes.information
            ratios += outcomes.log_ratios()[:, drawn]
        for pool in (found[name] for name in _pool_names(completion) if tokens):
            pool.tokens += tokens
            pool.information += information
            pool.add(completion, ratios)
    return found


def _fresh_samples(completions: Iterable[Completion]) -> Iterator[Completion]:
    """Independent draws whose presence does not depend on what was drawn."""
    used_seeds: set[int] = set()
    for completion in completions:
        params = completion.params
        spelled_out = {*NEUTRAL, "logprobs"} <= params.keys() and params["temperature"] >= 0.3
        # Shrinking picks failures, and releases that lose choices lose the short ones.
        fixed_length = params.get("ignore_eos") and not {"stop", "stop_token_ids", "repetition_detection"} & set(params)
        unselected = completion.exchange.purpose == "check" and (params.get("n", 1) == 1 or fixed_length)
        if not (spelled_out and unselected) or completion.request.route == "completions":
            continue
        if "seed" in params:
            if (seed := params["seed"] + completion.index) in used_seeds:
                continue
            used_seeds.add(seed)
        yield completion


def _last_filter(params: dict[str, Any]) -> str | None:
    active = {"top_p": params["top_p"] < 1, "top_k": params["top_k"] > 0, "min_p": params["min_p"] > 0}
    return next((name for name, is_on in active.items() if is_on), None)


def _pool_names(completion: Completion) -> list[str]:
    """Tokens of a right sampler would outweigh those of a wrong one, so what can break alone is also pooled alone."""
    params = completion.params
    temperature = "temperature 1" if is_about_one(params["temperature"]) else "other temperatures"
    shapes = {"seeded requests": "seed" in params, "n above 1": params.get("n", 1) > 1}
    return [_last_filter(params) or f"{completion.request.route} at {temperature}", *filter(shapes.get, shapes)]


def _draws(completion: Completion, target: Target) -> Iterator[tuple[Outcomes, int]]:
    """Without the tail's mass, a draw counts only if it fell on a listed token, and is judged among those."""
    for _, position in completion.listing(3):
        scores = view(completion, position, target)
        if outcomes := outcomes_at(scores, completion.params, target):
            head = outcomes.scores[: len(outcomes.scores) - outcomes.has_tail].tolist()
            if scores.own in head or outcomes.has_tail:
                yield outcomes, head.index(scores.own) if scores.own in head else len(head)


def outcomes_at(scores: View, params: dict[str, Any], target: Target) -> Outcomes | None:
    """The same whichever token was sampled. `None` where there are not two outcomes to tell apart."""
    # The last place of a list depends on what was sampled, and so may ties with the one before it.
    settled = scores.listed[: min(params["logprobs"], len(scores.listed)) - 1]
    edge = settled[-1]
    head = [value for value in scores.listed if value > max(edge, MASKED)]
    adds_up_to_one = not target.mode.logits
    if not target.mode.processed:
        head = head[: Head(settled, scores.slack).kept(params)[0]]
        adds_up_to_one = scores.normalised and not _last_filter(params)
    tail_mass = 1 - sum(math.exp(min(value, 0)) for value in head) if adds_up_to_one and edge > MASKED else 0.0
    if tail_mass <= _LEAST_TAIL:
        tail_mass = 0.0
    return Outcomes.of(head, tail_mass, edge) if head and len(head) + bool(tail_mass) > 1 else None
