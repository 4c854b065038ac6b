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
        names, misses = list(self._rows), 0
        for nth in suspects:
            row = self._rows[nth]
            distances, own = np.abs(reference - served[row]), np.abs(reference[row] - served[row])
            telling = ~np.isnan(distances) & (reference != reference[row])
            counts = telling.sum(1)
            theirs, ours = (np.where(telling, each, 0).sum(1) / counts.clip(min=1) for each in (distances, own))
            fits = (counts >= _FEWEST_TOKENS) & (theirs <= limit) & (theirs < _CLEARLY_NEARER * ours)
            if fits.any():
                best = int(np.where(fits, theirs / counts.clip(min=1), np.inf).argmin())
                misses = 0
                yield nth, names[best], float(theirs[best])
            elif (misses := misses + 1) == _HOPELESS_AFTER:
                return
