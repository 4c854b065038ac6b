"""Differences in logprob as columns, with one entry for each token that was compared."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Track:
    positions: Integers
    """In the context."""
    sizes: Floats
    signed: Floats
    explained: Floats
    """The size on a server that only rounds and has noise; NaN where that is not known."""
    fresh: Mask
    """False where another sequence has the same context, and so the same rounding."""

    @classmethod
    def of(
        cls,
        rows: Sequence[Sequence[float]],
        start: int,
        repeats: int = 0,
        allowance: Sequence[float] | None = None,
        healthy: Sequence[Sequence[float]] | None = None,
    ) -> Self:
        places, sizes, signed = _summed_up(rows)
        if allowance is not None and len(allowance):
            sizes = np.maximum(sizes - np.asarray(allowance)[places], 0.0)
        explained = np.full(max(len(rows), len(healthy or ())), np.nan)
        known, healthy_sizes, _ = _summed_up(healthy or [])
        explained[known] = np.where(np.isfinite(healthy_sizes), healthy_sizes, np.nan)  # float16 can overflow
        return cls(places + start, sizes, signed, explained[places], places >= repeats)

    @classmethod
    def joined(cls, tracks: Sequence[Self]) -> Self:
        tracks = tracks or [cls.of([], 0)]
        return cls(*(np.concatenate([getattr(each, column.name) for each in tracks]) for column in fields(cls)))

    def __len__(self) -> int:
        return len(self.positions)

    def only(self, mask: Mask) -> Self:
        return type(self)(*(getattr(self, column.name)[mask] for column in fields(self)))

    @property
    def healthy_sizes(self) -> Floats:
        return self.explained[~np.isnan(self.explained)]


def _flat(rows: Sequence[Sequence[float]]) -> tuple[Floats, Integers]:
    """All the values, and each row's length."""
    return np.fromiter(chain.from_iterable(rows), float), np.fromiter(map(len, rows), np.int64, len(rows))


def _summed_up(rows: Sequence[Sequence[float]]) -> tuple[Integers, Floats, Floats]:
    """The index, size and mean of each row that is not empty."""
    values, lengths = _flat(rows)
    places = np.flatnonzero(lengths)
    if len(values) == len(places):
        return places, np.abs(values), values
    starts, counts, sizes = (np.cumsum(lengths) - lengths)[places], lengths[places], np.abs(values)
    # Errors of opposite sign must not cancel, nor one large error vanish among twenty alternatives.
    size = np.maximum(np.add.reduceat(sizes, starts) / counts, np.maximum.reduceat(sizes, starts) / 3)
    return places, size, np.add.reduceat(values, starts) / counts
