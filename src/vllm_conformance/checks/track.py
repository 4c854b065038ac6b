"""Differences in logprob as columns, with one entry for each token that was compared."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray

from vllm_conformance.checks.rows import Rows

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


def _summed_up(rows: Sequence[Sequence[float]]) -> tuple[Integers, Floats, Floats]:
    """The index, size and mean of each row that is not empty."""
    values = Rows.of(rows)
    if len(values.flat) == len(values.filled):
        return values.filled, np.abs(values.flat), values.flat
    sizes = values.holding(np.abs(values.flat))
    # Errors of opposite sign must not cancel, nor one large error vanish among twenty alternatives.
    return values.filled, np.maximum(sizes.means, sizes.reduced(np.maximum) / 3), values.means
