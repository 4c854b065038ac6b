"""Where along the context two computations of the same logprobs stop agreeing.

The position is where the differences begin to exceed their earlier level, counted from the start of the prompt. A fault
that sets in gradually, as a wrong attention window does, is placed a little late.
"""

from dataclasses import dataclass

import numpy as np

from vllm_conformance.checks.track import Floats, Track
from vllm_conformance.contract.tolerance import Tolerance

_FEWEST_BEFORE, _FEWEST_WITHIN = 32, 8
_EARLIEST = 64
_ABOVE_HEALTHY = 1.5
_QUIET = 0.005
_NEARBY = 256
_MOST_WEIGHT = 4  # In levels: a few large errors must not outweigh the many tokens that agree.


@dataclass(frozen=True)
class Parting:
    first: int
    last: int | None
    """`None` if they do not agree again."""

    def __str__(self) -> str:
        until = f" until {self.last}" if self.last else ""
        return f"they agree at first, and part from position {self.first} of the context{until}"


def parting(track: Track, tolerance: Tolerance) -> Parting | None:
    """The stretch in which the differences most exceed a healthy level, if the tokens before it agree."""
    limit = tolerance.widening * tolerance.mean
    if not len(track) or (stretch := _worst_stretch(track, limit)) is None:
        return None
    before = track.only(track.positions < stretch[0])
    if stretch[0] < _EARLIEST or len(before) < _FEWEST_BEFORE:
        return None
    # A fault may set in gradually, and the tokens before it show how close this server really comes.
    recent = before.sizes[before.positions >= np.median(before.positions)]
    usual = float(np.minimum(recent, _MOST_WEIGHT * limit).mean())
    finer = _worst_stretch(track, min(limit, _ABOVE_HEALTHY * usual + _QUIET))
    first, last = finer if finer and _EARLIEST <= finer[0] <= stretch[1] else stretch
    if np.count_nonzero((track.positions >= first) & (track.positions <= last)) < _FEWEST_WITHIN:
        return None
    return Parting(first, last if np.count_nonzero(track.positions > last) >= _FEWEST_BEFORE else None)


def _worst_stretch(track: Track, level: float) -> tuple[int, int] | None:
    """The first and last position of the largest rise in the cumulative sum of excesses (Page's CUSUM)."""
    levels = np.maximum(level, _ABOVE_HEALTHY * _rounding_nearby(track))
    excesses = np.fmin(track.sizes, _MOST_WEIGHT * levels) - levels
    sums = np.concatenate([[0.0], np.cumsum(np.bincount(track.positions, excesses))])
    end = int(np.argmax(sums - np.minimum.accumulate(sums)))
    # Of equal sums the last, since positions where nothing was compared add nothing.
    return (end - int(np.argmin(sums[end::-1])), end - 1) if end else None


def _rounding_nearby(track: Track) -> Floats:
    """For each token, the mean that rounding explains in its part of the context; 0 where that is not known."""
    parts = track.positions // _NEARBY
    means: Floats = np.bincount(parts, np.nan_to_num(track.explained))[parts] / np.bincount(parts)[parts]
    return means
