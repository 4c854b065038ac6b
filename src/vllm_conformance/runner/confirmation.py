"""Keeps a long run's false alarms rare without widening its limits.

A night compares thousands of cases, and by chance one will be a little over its limit. So after a scenario's first
cases, such a difference is only a suspect, and the next cases decide. If two more go over a limit first, it is a
finding. If two stay within their limits first, it is cleared. It is also a finding if no case is left to clear it, or
if so many have been cleared already that chance cannot explain them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from vllm_conformance.contract.expect import Ledger, Violation

TRUSTED_CASES = 4
_VOTES = 2
_MOST_CASES_FOR_A_VOTE = 8
_MOST_CLEARED, _MOST_CLEARED_SHARE = 4, 0.05


@dataclass
class Confirmation:
    ledger: Ledger
    _cases: int = 0
    _opened_at: int = 0
    _votes: list[list[Violation]] = field(default_factory=list)
    """What each case found that compared anything, from the suspect one on."""
    _cleared: int = 0

    @property
    def pending(self) -> bool:
        return bool(self._votes)

    @contextmanager
    def case(self) -> Iterator[None]:
        self._cases += 1
        suspects: list[Violation] = []
        ledger, compared = self.ledger, self.ledger.comparisons
        ledger.suspects = suspects if self._cases > TRUSTED_CASES and not ledger.failures else None
        try:
            yield
        finally:
            ledger.suspects = None
            self._opened_at = self._opened_at if self._votes else self._cases
            if suspects or (self._votes and ledger.comparisons > compared):
                self._votes.append(suspects)
        self._count()

    def _count(self) -> None:
        clean = self._votes.count([])
        too_often = self._cleared >= max(_MOST_CLEARED, _MOST_CLEARED_SHARE * self._cases)
        if too_often or len(self._votes) - clean > _VOTES or self._cases - self._opened_at >= _MOST_CASES_FOR_A_VOTE:
            self._uphold()
        elif clean == _VOTES:
            self._votes, self._cleared = [], self._cleared + 1

    def close(self) -> None:
        """A suspect that no further case could clear stands."""
        self._uphold()
        if self._cleared and not self.ledger.failures:
            count = f"{self._cleared} of {self._cases} cases"
            self.ledger.notes.append(f"{count} went a little over a limit, and the next ones did not.")
        self._cleared = 0

    def _uphold(self) -> None:
        for violation in (each for found in self._votes for each in found):
            self.ledger.add(violation)
        self._votes = []
