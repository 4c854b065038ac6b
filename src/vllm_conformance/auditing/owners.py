"""Finds the rollout that some logprobs really belong to. It may be anywhere in the files."""

from array import array
from collections.abc import Iterator, Sequence

import numpy as np

from vllm_conformance.checks.rows import Rows
from vllm_conformance.reference.scored import Scored

_WIDTH = 48
_FEWEST_TOKENS = 6
_CLEARLY_NEARER = 0.3
_HOPELESS_AFTER = 200
_NEARBY, _BLOCK = 256, 8192
_MOST_FAR_COMPARISONS = 50_000_000
"""About half a minute. After that only neighbours are searched, so that the time stays linear."""


class Owners:
    """It keeps the first logprobs of every rollout, as served and as the reference has them."""

    def __init__(self) -> None:
        self._rows: dict[int, int] = {}
        self._served, self._reference = array("f"), array("f")

    def add(self, nth: int, scored: Scored) -> None:
        self._rows[nth] = len(self._rows)
        for kept, rows in ((self._served, scored.job.served), (self._reference, scored.scores.values)):
            first = Rows.of(rows).firsts[:_WIDTH]
            kept.extend(np.pad(first, (0, _WIDTH - len(first)), constant_values=np.nan).tolist())

    def find(self, suspects: Sequence[int], limit: float) -> Iterator[tuple[int, int, float]]:
        """Each suspect whose logprobs are another's to within `limit`, that other, and the gap that is left. Members
        of a group begin alike, so only the tokens on which the two rollouts differ count."""
        served, reference = (
            np.frombuffer(each, np.float32).reshape(-1, _WIDTH) for each in (self._served, self._reference)
        )
        names, far_searches = list(self._rows), _MOST_FAR_COMPARISONS // max(len(self._rows), 1)

        def owner(row: int, rows: slice) -> tuple[int, float] | None:
            distances, own = np.abs(reference[rows] - served[row]), np.abs(reference[row] - served[row])
            telling = ~np.isnan(distances) & (reference[rows] != reference[row])
            counts = telling.sum(1)
            theirs, ours = (np.where(telling, each, 0).sum(1) / counts.clip(min=1) for each in (distances, own))
            fits = (counts >= _FEWEST_TOKENS) & (theirs <= limit) & (theirs < _CLEARLY_NEARER * ours)
            best = int(np.where(fits, theirs / counts.clip(min=1), np.inf).argmin())
            return (names[rows.start + best], float(theirs[best])) if fits.any() else None

        misses = 0
        for nth in suspects:
            row = self._rows[nth]
            found = owner(row, slice(max(row - _NEARBY, 0), row + _NEARBY))
            if not found and (far_searches := far_searches - 1) >= 0:
                blocks = (slice(first, first + _BLOCK) for first in range(0, len(names), _BLOCK))
                found = next(filter(None, (owner(row, block) for block in blocks)), None)
            if found:
                yield nth, *found
            if (misses := 0 if found else misses + 1) == _HOPELESS_AFTER:
                return
