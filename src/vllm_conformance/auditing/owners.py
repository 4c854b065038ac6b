"""Finds the rollout that some logprobs really belong to. It may be anywhere in the files."""

from array import array
from collections.abc import Sequence

import numpy as np

from vllm_conformance.checks.rows import Rows
from vllm_conformance.checks.track import Integers
from vllm_conformance.reference.scored import Scored

_WIDTH = 48
_FEWEST_TOKENS = 6
_CLEARLY_NEARER, _NEARER = 0.3, 0.6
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
        served, reference = (Rows.of(each).firsts[:_WIDTH] for each in (scored.job.served, scored.scores.values))
        # The logprobs of a shorter rollout are padded with zeros.
        for kept, first in ((self._served, np.trim_zeros(served, "b")), (self._reference, reference)):
            first = first * scored.scale
            kept.extend(np.pad(first, (0, _WIDTH - len(first)), constant_values=np.nan).tolist())

    def find(self, suspects: Sequence[int], limit: float) -> dict[int, tuple[int, float]]:
        """For each suspect whose logprobs are another's to within `limit`: that other, and the gap that is left.
        Members of a group begin alike, so only the tokens on which the two rollouts differ count."""
        served, reference = (
            np.frombuffer(each, np.float32).reshape(-1, _WIDTH) for each in (self._served, self._reference)
        )
        names, far_searches = list(self._rows), _MOST_FAR_COMPARISONS // max(len(self._rows), 1)

        def owner(row: int, rows: Integers, fewest: int, nearer: float) -> tuple[int, float] | None:
            others, own = reference[rows], np.abs(reference[row] - served[row])
            distances = np.abs(others - served[row])
            telling = ~np.isnan(distances) & (others != reference[row])
            counts = telling.sum(1)
            theirs, ours = (np.where(telling, each, 0).sum(1) / counts.clip(min=1) for each in (distances, own))
            if not (fits := (counts >= fewest) & (theirs <= limit) & (theirs < nearer * ours)).any():
                return None
            best = int(np.where(fits, theirs / counts.clip(min=1), np.inf).argmin())
            return names[rows[best]], float(theirs[best])

        every, misses, found = np.arange(len(names)), 0, dict[int, tuple[int, float]]()
        for nth in suspects:
            row = self._rows[nth]
            match = owner(row, every[max(row - _NEARBY, 0) : row + _NEARBY], _FEWEST_TOKENS, _CLEARLY_NEARER)
            if not match and (far_searches := far_searches - 1) >= 0:
                blocks = (every[first : first + _BLOCK] for first in range(0, len(names), _BLOCK))
                match = next(filter(None, (owner(row, each, _FEWEST_TOKENS, _CLEARLY_NEARER) for each in blocks)), None)
            found |= {nth: match} if match else {}
            if (misses := 0 if match else misses + 1) == _HOPELESS_AFTER:
                break
        # Where logprobs have changed places, the few suspects whose own have not turned up are the likely owners of
        # the rest, and a token or two can tell.
        rest, claimed = [nth for nth in suspects if nth not in found], {nth for nth, _ in found.values()}
        unclaimed = np.sort(np.array([self._rows[nth] for nth in suspects if nth not in claimed], np.int64))
        for nth in rest if len(rest) <= len(found) else ():
            at = int(unclaimed.searchsorted(row := self._rows[nth]))
            match = owner(row, unclaimed[max(at - _NEARBY, 0) : at + _NEARBY], 1, _NEARER)
            found |= {nth: match} if match else {}
        return found
