"""Logprobs as arrays with a row for each position, so that a rule judges a long output without a loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

MISSING = -(2**63)
"""In place of a rank that was not given, or of a label that is no token id."""

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Scores:
    """Three arrays of one shape."""

    token_ids: Integers
    logprobs: Floats
    ranks: Integers

    @classmethod
    def of(cls, token_ids: Sequence[int | None], logprobs: Sequence[float], ranks: Sequence[int | None] = ()) -> Self:
        given = _integers(ranks) if ranks else np.full(len(logprobs), MISSING)
        return cls(_integers(token_ids), np.array(logprobs, np.float64), given)

    def __getitem__(self, cells: Any) -> "Scores":
        return Scores(self.token_ids[cells], self.logprobs[cells], self.ranks[cells])

    @classmethod
    def joined(cls, parts: Sequence["Scores"]) -> Self:
        columns = zip(*((each.token_ids, each.logprobs, each.ranks) for each in parts), strict=True)
        return cls(*map(np.concatenate, columns))


@dataclass(frozen=True, eq=False)
class Table:
    own: Scores
    """Of the token at each position."""
    alternatives: Scores
    """In wire order, with at least one column. A short row is filled up with `MISSING`, and its logprobs with NaN."""
    counts: Integers
    """How many alternatives each position lists."""

    @classmethod
    def of(cls, own: Scores, listed: Scores, counts: Sequence[int] | Integers) -> Self:
        lengths = np.array(counts, np.int64)
        filled = np.arange(lengths.max(initial=1)) < lengths[:, None]

        def rows(values: NDArray[Any], filler: float) -> NDArray[Any]:
            array = np.full(filled.shape, filler, values.dtype)
            array[filled] = values
            return array

        columns = rows(listed.token_ids, MISSING), rows(listed.logprobs, np.nan), rows(listed.ranks, MISSING)
        return cls(own, Scores(*columns), lengths)

    @classmethod
    def joined(cls, parts: Sequence["Table"]) -> Self:
        own, listed = Scores.joined([each.own for each in parts]), Scores.joined([each.listed for each in parts])
        return cls.of(own, listed, np.concatenate([each.counts for each in parts]))

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, rows: Integers | Flags | slice) -> "Table":
        return Table(self.own[rows], self.alternatives[rows], self.counts[rows])

    @property
    def listed(self) -> Scores:
        """The alternatives of one position after those of the other."""
        return self.alternatives[np.arange(self.alternatives.logprobs.shape[1]) < self.counts[:, None]]

    @property
    def labels(self) -> list[int | None]:
        """The token that each position says it is about."""
        return or_none(self.own.token_ids)

    @cached_property
    def best(self) -> Floats:
        """The highest logprob among each position's alternatives; NaN where it has none."""
        best: Floats = np.fmax.reduce(self.alternatives.logprobs, axis=1)
        return best

    @cached_property
    def worst(self) -> Floats:
        worst: Floats = np.fmin.reduce(self.alternatives.logprobs, axis=1)
        return worst

    @property
    def mass(self) -> Floats:
        """The alternatives' probabilities, added up."""
        mass: Floats = np.nansum(np.exp(np.minimum(self.alternatives.logprobs, 100)), axis=1)
        return mass


def count_distinct(rows: Integers) -> Integers:
    """In each row, `MISSING` aside."""
    ordered = np.sort(rows)
    counts: Integers = (ordered[:, 0] != MISSING) + (ordered[:, 1:] != ordered[:, :-1]).sum(axis=1)
    return counts


def or_none(values: Integers) -> list[int | None]:
    listed: list[int | None] = np.where(values == MISSING, None, values.astype(object)).tolist()  # type: ignore[call-overload]
    return listed


def _integers(values: Sequence[int | None]) -> Integers:
    try:
        return np.array(values, np.int64)
    except TypeError:
        return _integers([MISSING if value is None else value for value in values])
    except OverflowError:  # An unsigned 64-bit number is strict JSON too.
        return np.array([MISSING if value is None else value for value in values], object)
