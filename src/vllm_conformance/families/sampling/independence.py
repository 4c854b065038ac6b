"""Whether draws share their random noise.

The sampler adds noise to every score and takes the best. Two draws with the same noise take the same token about one
time in five, even after different prompts, where by chance a hot sample meets another less than one time in a hundred.
"""

import math
from collections.abc import Sequence
from functools import partial

from vllm_conformance.checks.filters import view
from vllm_conformance.contract.target import Target
from vllm_conformance.families.sampling.doubts import Claim, Doubt, Doubts
from vllm_conformance.families.sampling.paths import describe, settle
from vllm_conformance.wire.completion import Completion
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server

_COPIED = 0.15
"""The share of its tokens that a sample with shared noise is taken to copy."""
_SHIFTS = {shift: 2.0 ** -abs(shift) for shift in range(-4, 5)}
"""Requests join a batch at different steps. These weigh how likely each distance is."""
_LAGS = dict.fromkeys(range(1, 5), 1.0)
_MOST_BATCHES = 16


def expect_independent(server: Server, target: Target, batch: Sequence[Request], doubts: Doubts) -> None:
    settle(server, target, batch, doubts, partial(weigh, doubts, target, describe(batch)), _MOST_BATCHES)


def weigh(doubts: Doubts, target: Target, path: str, completions: list[Completion]) -> None:
    samples = [each for each in completions if each.positions]
    across = Claim("tokens that repeat another sample's", path, "the rows of a batch share their random noise")
    along = Claim("tokens that repeat an earlier step's", path, "the random noise is reused between steps")
    for nth, sample in enumerate(samples):
        chances = _most_chances(sample, target)
        weigh_copying(doubts[along], sample, chances, [sample.token_ids], _LAGS)
        if nth:
            weigh_copying(doubts[across], sample, chances, [each.token_ids for each in samples[:nth]], _SHIFTS)


def _most_chances(sample: Completion, target: Target) -> list[float]:
    """Of the tokens drawn, as if those listed were the only ones."""
    views = [view(sample, position, target) for position in sample.positions]
    return [1 / sum(math.exp(min(value - each.own, 50)) for value in each.listed) for each in views]


def weigh_copying(
    doubt: Doubt, sample: Completion, chances: list[float], sources: list[list[int]], shifts: dict[int, float]
) -> None:
    """Bets that the sample copies one of the sources, at one of the shifts. Its tokens must not have affected them."""
    tokens, fits = sample.token_ids, []
    for source in sources:
        for shift, weight in shifts.items():
            places = range(max(shift, 0), min(len(tokens), len(source) + shift))
            copies = [index for index in places if tokens[index] == source[index - shift]]
            gain = sum(math.log1p(_COPIED / (1 - _COPIED) / chances[index]) for index in copies)
            fits.append((gain + len(tokens) * math.log1p(-_COPIED), weight, copies))
    best, _, copies = max(fits)
    mean = sum(weight * math.exp(fit - best) for fit, weight, _ in fits) / sum(weight for _, weight, _ in fits)
    # Only half is bet on each sample, so that many sound ones do not hide a few that copy.
    log_ratio = best + math.log(mean)
    doubt.add(sample, max(log_ratio, 0) + math.log1p(math.exp(-abs(log_ratio))) - math.log(2), stake=1.0)
    doubt.trials += len(tokens)
    doubt.seen += len(copies)
    doubt.expected += sum(chances)
