"""Keeps a long run's false alarms rare without widening its limits.

A night compares thousands of cases, and by chance one will be over its limit by a little. So after a scenario's first
cases such a difference is a suspect: it is a finding only if two more cases show one before two cases show none.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from vllm_conformance.contract.expect import Ledger, Violation

TRUSTED_CASES = 4
_VOTES = 2


@dataclass
class Confirmation:
    ledger: Ledger
    _cases: int = 0
    _cleared: int = 0
    _votes: list[list[Violation]] = field(default_factory=list)
    """What each case found, from the suspect one on."""

    @property
    def pending(self) -> bool:
        return bool(self._votes)

    @contextmanager
    def case(self) -> Iterator[None]:
        self._cases += 1
        suspects: list[Violation] = []
        self.ledger.suspects = suspects if self._cases > TRUSTED_CASES and not self.ledger.failures else None
        try:
            yield
        finally:
            self.ledger.suspects = None
            if suspects or self._votes:
                self._votes.append(suspects)
        if self._votes.count([]) == _VOTES:
            self._votes, self._cleared = [], self._cleared + 1
        elif len(self._votes) - self._votes.count([]) > _VOTES:
            self._uphold()

    def close(self) -> None:
        """A suspect that no further case could clear stands."""
        self._uphold()
        if self._cleared:
            self.ledger.notes.append(
                f"{self._cleared} of {self._cases} cases went a little over a limit, and the next ones did not."
            )
        self._cleared = 0

    def _uphold(self) -> None:
        for violation in (each for found in self._votes for each in found):
            self.ledger.add(violation)
        self._votes = []
