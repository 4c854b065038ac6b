"""A list of short lists of numbers, held in one array, since a run may compare millions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Rows(Sequence[list[Any]]):
    """It reads as a list of lists, one for each position. A row may be empty."""

    flat: NDArray[Any]
    lengths: NDArray[np.int64]

    @staticmethod
    def of(rows: Sequence[Sequence[float]], dtype: type = float) -> "Rows":
        if isinstance(rows, Rows):
            return rows
        return Rows(np.fromiter(chain.from_iterable(rows), dtype), np.fromiter(map(len, rows), np.int64))

    @staticmethod
    def joined(parts: Sequence["Rows"]) -> "Rows":
        if not parts:
            return Rows.of([])
        return Rows(np.concatenate([each.flat for each in parts]), np.concatenate([each.lengths for each in parts]))

    @cached_property
    def bounds(self) -> NDArray[np.int64]:
        """Where each row starts in `flat`, and where the last one ends."""
        bounds = np.zeros(len(self) + 1, np.int64)
        self.lengths.cumsum(out=bounds[1:])
        return bounds

    @cached_property
    def filled(self) -> NDArray[np.int64]:
        """The indexes of the rows that are not empty."""
        return self.lengths.nonzero()[0]

    @property
    def firsts(self) -> NDArray[Any]:
        """Of the filled rows."""
        return self.flat[self.bounds[self.filled]]

    @property
    def means(self) -> NDArray[np.float64]:
        """Of the filled rows."""
        return np.asarray(self.reduced(np.add) / self.lengths[self.filled])

    def reduced(self, operation: np.ufunc) -> NDArray[Any]:
        """One value for each filled row."""
        return operation.reduceat(self.flat, self.bounds[self.filled])

    def spread(self, values: NDArray[Any]) -> NDArray[Any]:
        """A value for each filled row, repeated to line up with `flat`."""
        return values.repeat(self.lengths[self.filled])

    def entries(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Where those rows lie in `flat`."""
        lengths = self.lengths[rows]
        shifts: NDArray[np.int64] = (self.bounds[rows + 1] - lengths.cumsum()).repeat(lengths)
        return shifts + np.arange(len(shifts))

    def holding(self, flat: NDArray[Any]) -> "Rows":
        """Other numbers in the same shape."""
        rows = Rows(flat, self.lengths)
        vars(rows).update(bounds=self.bounds, filled=self.filled)
        return rows

    def only(self, kept: NDArray[np.bool_]) -> "Rows":
        """The other rows are emptied."""
        return Rows(self.flat[kept.repeat(self.lengths)], self.lengths * kept)

    def heads(self) -> "Rows":
        """Each row's first number alone."""
        return Rows(self.firsts, np.minimum(self.lengths, 1))

    def tails(self) -> "Rows":
        """Each row without its first number."""
        kept = np.ones(len(self.flat), bool)
        kept[self.bounds[self.filled]] = False
        return Rows(self.flat[kept], np.maximum(self.lengths - 1, 0))

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[list[Any]]:
        flat = self.flat.tolist()
        return (flat[start:end] for start, end in pairwise(self.bounds.tolist()))

    @overload
    def __getitem__(self, index: int) -> list[Any]: ...
    @overload
    def __getitem__(self, index: slice) -> "Rows": ...
    def __getitem__(self, index: int | slice) -> "list[Any] | Rows":
        rows = range(len(self))[index]
        if isinstance(rows, int):
            return list(self.flat[self.bounds[rows] : self.bounds[rows + 1]].tolist())
        if rows.step == 1:
            return Rows(self.flat[self.bounds[rows.start] : self.bounds[rows.stop]], self.lengths[index])
        return Rows(self.flat[self.entries(np.array(rows, np.int64))], self.lengths[index])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rows | list) and list(self) == list(other)
