"""Splits a sequence into stretches that each fit something else, as when the weights changed while it was generated."""

from collections.abc import Mapping
from itertools import groupby

import numpy as np

from vllm_conformance.checks.track import Floats, Integers
from vllm_conformance.reference.explaining.gaps import WIDER, Gaps
from vllm_conformance.reference.explaining.guesses import OTHER_CHECKPOINT, SHIFT, Explanation, Guess

_PRICE_OF_A_CHANGE = 8.0
_LEAST_EVIDENCE = 10.0
_BETTER_THAN_WHOLE = 3.0
_MOST_BLOCKS = 256
NOTHING = "nothing"


def in_parts(gaps: Gaps, index: int, left_over: Mapping[Guess, Floats], due: str, calm: float) -> Explanation | None:
    """`None` unless some stretch, but not the whole, clearly fits one of the guesses. `due` names the reference."""
    own, guesses = gaps.of(index), list(left_over)
    stated = gaps.cost(gaps.track.signed[own], calm, own)
    wide = [gaps.cost(gaps.track.signed[own], wider, own) for wider in WIDER]
    guessed = (gaps.cost(left_over[guess][own], calm, own) for guess in guesses)
    unguessed = np.min([stated, *wide], axis=0)  # Where a guess says nothing, it neither gains nor loses.
    costs = np.stack([stated, *wide, *(np.where(np.isnan(each), unguessed, each) for each in guessed)])
    names = [due, *[NOTHING] * len(wide), *(guess.name for guess in guesses)]
    # Most sequences have no stretch that any guess fits better, and that is quick to see.
    sums = np.pad((stated - costs[1 + len(wide) :]).cumsum(1), ((0, 0), (1, 0)))
    if (sums - np.minimum.accumulate(sums, 1)).max() < _PRICE_OF_A_CHANGE:
        return None
    path, total = _cheapest_path(costs)
    if _cheapest_path(costs[: 1 + len(wide)])[1] - total < _LEAST_EVIDENCE:
        return None
    if costs.sum(1).min() - total < _BETTER_THAN_WHOLE:
        return None
    positions, stretches, first = gaps.track.positions[own].tolist(), [], 0
    for name, members in groupby(names[state] for state in path):
        last = first + len(list(members)) - 1
        stretches.append((name, positions[first], positions[last]))
        first = last + 1
    if len(stretches) == 1:
        return None
    fitted, change = {name for name, *_ in stretches}, stretches[1][1]
    if any(guess.name in fitted and guess.explanation.subject == OTHER_CHECKPOINT for guess in guesses):
        order = ", then ".join("none of the checkpoints" if name == NOTHING else name for name, *_ in stretches)
        text = f"the weights changed during the rollout: its parts fit {order}"
        return Explanation("other-weights", OTHER_CHECKPOINT, text, change, tuple(stretches))
    # Under quite other weights, some shift comes nearer here and there without fitting.
    left = np.concatenate([left_over[guess][own][path == state] for state, guess in enumerate(guesses, 1 + len(wide))])
    if np.median(np.nan_to_num(np.abs(left))) > gaps.tolerance.sequence:
        return None
    shift, start, _ = next(each for each in stretches if each[0] not in (due, NOTHING))
    return Explanation("shifted", SHIFT, f"a part of the logprobs shows {shift}", start, tuple(stretches))


def _cheapest_path(costs: Floats) -> tuple[Integers, float]:
    """Viterbi's: a row of `costs` for each token, and their sum. A long sequence is taken in blocks."""
    tokens = costs.shape[1]
    starts = np.arange(0, tokens, -(-tokens // _MOST_BLOCKS))
    states, totals, came_from = np.arange(len(costs)), np.zeros(len(costs)), []
    for block in np.add.reduceat(costs, starts, axis=1).T:
        changing = totals.min() + _PRICE_OF_A_CHANGE
        came_from.append(np.where(totals <= changing, states, totals.argmin()))
        totals = np.minimum(totals, changing) + block
    path = [int(totals.argmin())]
    for earlier in reversed(came_from[1:]):
        path.append(int(earlier[path[-1]]))
    return np.repeat(path[::-1], np.diff([*starts, tokens])), float(totals.min())
