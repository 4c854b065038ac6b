"""Where in a sequence the gap lies, when no guess says what the logprobs are instead."""

import math
from collections.abc import Iterator, Sequence
from enum import IntEnum

import numpy as np

from vllm_conformance.checks.track import Floats, Mask
from vllm_conformance.reference.explaining.gaps import Gaps, shares

_FEWEST_IN_A_PART = 4
_SCATTERED = 0.03
_CLEARLY = 3
_FEWEST_LOSERS, _FEWEST_NEW = 5, 60
_OFTEN, _FAR_OFTENER = 0.3, 20
_ALIKE = 0.75
_SURE = 0.95
_SEVERAL, _COMMON = 3, 0.05
_BESIDE_A_FEW = 6.0
"""In log likelihood. Where only a few break their limit, it takes so much more to be listed with them."""
_WHOLE_FIRST = 3.0
"""In log likelihood. A few tokens agree by chance under any weights, so it takes more to say that a part is right."""


class Shape(IntEnum):
    HEALTHY = 0
    WHOLE = 1
    LATE = 2
    EARLY = 3
    STRETCH = 4
    SCATTERED = 5


def shapes(gaps: Gaps, among: Mask) -> Iterator[tuple[int, Shape, int | None]]:
    """Each sequence at fault, with the position where its gap begins or, if `EARLY`, has ended.

    Those that break their own limit are at fault. Where some do, or a pool of the others does, so are those whose
    differences are clearly of the faulty kind."""
    failing = gaps.failing(among)
    pool = gaps.failing_pool(among & ~failing)
    if not (failing.any() or pool.any()):
        return
    indexes = np.flatnonzero(among)
    gains = gaps.gains
    if not pool.any():  # The others are then at fault only if they are about as far off as those that fail.
        usual = np.median(
            [gains[:, gaps.of(index)].clip(min=0).sum(1).argmax() for index in indexes[failing[indexes]].tolist()]
        )
        gains = gains[max(int(usual) - 1, 1) :]
    weighed = [_weigh(gains[:, gaps.of(index)]) for index in indexes.tolist()]
    evidence = np.array([each for each, _ in weighed])
    faulty = failing[indexes] | (evidence[:, : Shape.SCATTERED].max(1) > math.log(len(indexes)) + _BESIDE_A_FEW)
    if pool.any() or faulty.sum() >= max(_SEVERAL, _COMMON * len(indexes)):
        faulty = failing[indexes] | (shares(evidence)[:, Shape.HEALTHY] < 1 - _SURE)
    if not faulty.any():  # The pool is off, though no member shows it alone.
        yield from ((int(index), Shape.WHOLE, None) for index in np.flatnonzero(pool))
        return
    if 2 * faulty.sum() >= among.sum():
        # The worst were given the benefit of the reference's wobble, which must not set them apart from their like.
        sizes = (gaps.sums(np.abs(gaps.track.signed)) / gaps.lengths)[indexes]
        typical = np.median(sizes[faulty])
        faulty |= sizes > max(_ALIKE * typical, gaps.tolerance.mean)
    # A few large errors are also a healthy server's, so they count only where they break a limit.
    kinds = shares(evidence[faulty, 1:]).argmax(1) + 1
    for place, kind in zip(np.flatnonzero(faulty), map(Shape, kinds), strict=True):
        index, token = int(indexes[place]), weighed[place][1].get(kind)
        if failing[index] or kind != Shape.SCATTERED:
            yield index, kind, None if token is None else int(gaps.track.positions[gaps.of(index)][token])


def looks_penalised(gaps: Gaps, indexes: Sequence[int]) -> bool:
    """A penalty takes mass from the tokens that came before, so that a new token can only gain."""
    if not indexes or any(gaps.sequences[index].job.is_edited for index in indexes):
        return False
    new, old = np.zeros((2, len(gaps.served)), bool)
    for index in indexes:
        job = (each := gaps.sequences[index]).job
        tokens = np.append(job.tokens[: job.first_row + 1 + job.offsets[-1]], job.ids[-1][0])
        is_first = np.isin(job.first_row + 1 + job.offsets[each.rows.filled], np.unique(tokens, return_index=True)[1])
        new[gaps.of(index)], old[gaps.of(index)] = is_first, ~is_first
    loses, gains = gaps.track.signed < -_CLEARLY * gaps.spread, gaps.track.signed > _CLEARLY * gaps.spread
    if loses[old].sum() < _FEWEST_LOSERS or new.sum() < _FEWEST_NEW:
        return False
    return bool(loses[old].mean() > max(_FAR_OFTENER * loses[new].mean(), 2 * gains[old].mean(), _OFTEN))


def _weigh(gains: Floats) -> tuple[list[float], dict[Shape, int]]:
    """`gains` has a row for each of `WIDER`: how much likelier each token is if it is off by so much. This gives each
    shape's log likelihood over a healthy sequence's, and the token at which it changes."""
    count = gains.shape[1]
    before = np.concatenate([np.zeros((len(gains), 1)), gains.cumsum(1)], axis=1)
    whole, choices = before[:, -1:], math.log(len(gains))
    evidence = dict.fromkeys(Shape, -math.inf) | {Shape.HEALTHY: 0.0, Shape.WHOLE: _log_mean(whole)}
    evidence[Shape.SCATTERED] = float(np.logaddexp(math.log1p(-_SCATTERED), math.log(_SCATTERED) + gains[-1]).sum())
    changes = {}
    if count > _FEWEST_IN_A_PART:
        late, early = (whole - before)[:, _FEWEST_IN_A_PART:-1], before[:, 1 : 1 - _FEWEST_IN_A_PART or None]
        evidence[Shape.LATE], evidence[Shape.EARLY] = _log_mean(late) - _WHOLE_FIRST, _log_mean(early) - _WHOLE_FIRST
        changes = {Shape.LATE: _FEWEST_IN_A_PART + _likeliest(late), Shape.EARLY: 1 + _likeliest(early)}
    if count > 3 * _FEWEST_IN_A_PART:
        inner = before[:, _FEWEST_IN_A_PART:-_FEWEST_IN_A_PART]
        rises = inner[:, _FEWEST_IN_A_PART:] - np.minimum.accumulate(inner, 1)[:, :-_FEWEST_IN_A_PART]
        row, end = np.unravel_index(rises.argmax(), rises.shape)
        evidence[Shape.STRETCH] = float(rises.max()) - 2 * math.log(count) - choices - _WHOLE_FIRST
        changes[Shape.STRETCH] = _FEWEST_IN_A_PART + int(inner[row, : end + 1].argmin())
    return list(evidence.values()), changes


def _log_mean(values: Floats) -> float:
    return float(values.max() + np.log(np.exp(values - values.max()).mean()))


def _likeliest(values: Floats) -> int:
    return int(values.max(0).argmax())
