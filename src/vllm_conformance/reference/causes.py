"""Names the likely cause of a disagreement, where its pattern shows one."""

import math
from collections.abc import Sequence

import numpy as np

from vllm_conformance.reference.scored import Scored

_FEWEST_TOKENS = 4
_STANDARD_ERRORS = 8
_ROUNDING = 0.08
_CLEARLY_MORE = 1.2
_EXPLAINS = 0.35  # A cause must leave at most this share of the error.


def likely_cause(failing: Sequence[Scored], everything: Sequence[Scored]) -> str | None:
    """Looks at the tokens that came, in the sequences that disagree."""
    served = [np.array([position.own.logprob for position in each.positions]) for each in failing]
    reference = [np.array([row[0] for row in each.scores.values]) for each in failing]
    if sum(map(len, served)) < _FEWEST_TOKENS:
        return None
    ours, theirs = np.concatenate(served), np.concatenate(reference)
    guesses = {
        "the request's temperature is applied to the logprobs": np.concatenate(
            [each.scores.tempered for each in failing]
        ),
        "the request's temperature is not applied to the logprobs": np.concatenate(
            [each.scores.untempered for each in failing]
        ),
        "the logprobs are shifted by one position, late": np.concatenate([np.roll(each, 1) for each in reference]),
        "the logprobs are shifted by one position, early": np.concatenate([np.roll(each, -1) for each in reference]),
        f"a constant offset of {np.median(ours - theirs):+.2f}": theirs + np.median(ours - theirs),
    }
    if (slope := _slope(failing)) is not None:
        return f"a temperature or scale is applied: the gaps between logprobs are {slope:.2f} times the reference's"
    errors = {cause: float(np.median(np.abs(ours - guess))) for cause, guess in guesses.items()}
    cause = min(errors, key=errors.__getitem__)
    if errors[cause] < min(_EXPLAINS * float(np.median(np.abs(ours - theirs))), 3 * _ROUNDING):
        return cause
    return _different_model(failing, everything)


def _slope(failing: Sequence[Scored]) -> float | None:
    """The one factor that turns the reference's gaps between alternatives into the server's, if there is one."""
    gaps, errors = [], []
    for each in failing:
        for reference, differences in zip(each.scores.values, each.differences(), strict=True):
            if len(differences) > 1:
                # The server lists the tokens that its noise favoured, so only its own gaps are a fair yardstick.
                gaps += list(np.add(reference, differences) - np.mean(reference) - np.mean(differences))
                errors += list(np.array(differences) - np.mean(differences))
    x, y = np.array(gaps), np.array(errors)
    if len(x) < _FEWEST_TOKENS or not x.any():
        return None
    excess = float(x @ y / (x @ x))
    left_over = np.abs(y - excess * x).mean()
    significant = abs(excess) > max(0.01, _STANDARD_ERRORS * left_over / math.sqrt(x @ x))
    # A few large errors widen the server's gaps too, but do not follow the reference's.
    significant = significant and float((x - y) @ y / (x @ x)) / excess > 0.5
    # Other weights change the gaps too, but leave far more unexplained than rounding does.
    only_scaled = left_over < max(_ROUNDING, _EXPLAINS * np.abs(y).mean()) and 1 - excess > _EXPLAINS
    return 1 / (1 - excess) if significant and only_scaled else None


def _is_off(scored: Scored) -> bool:
    tokens = scored.of_tokens()
    return sum(tokens.sizes) > _CLEARLY_MORE * sum(tokens.explained)


def _different_model(failing: Sequence[Scored], everything: Sequence[Scored]) -> str | None:
    long_enough = [each for each in everything if len(each.positions) >= _FEWEST_TOKENS]
    if 3 * sum(map(_is_off, long_enough)) < 2 * len(long_enough):
        return None
    # After a single token, no position has yet been told from another.
    first = [
        abs(value) for each in everything if each.job.first_row == 0 for row in each.differences()[:1] for value in row
    ]
    later = [abs(value) for each in failing for row in each.differences()[1:] for value in row]
    if first and later and np.median(first) < _EXPLAINS * np.median(later):
        return "other position encoding (RoPE base or scaling) or attention, since the very first position agrees"
    return "other weights, or another revision or quantisation of them"
