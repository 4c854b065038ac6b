"""Sequential tests, which send more requests only while the server looks wrong.

A doubt is one suspicion, such as "the third token under top_k 3 is never drawn". Its evidence is a likelihood ratio:
how much better a faulty server explains the trials than a healthy one. On a healthy server that reaches 1/rate with a
chance of at most `rate`, whenever the sending stops. A healthy server clears a doubt in a few trials, and only a faulty
one gets the hundreds that a finding takes.

Where a trial compares two passes, the rate assumes that noise favours neither, and that it exceeds a clear margin in at
most a fifth of the trials.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vllm_conformance.contract.expect import LikelyCause, expect
from vllm_conformance.wire.completion import Completion
from vllm_conformance.wire.server import Server

FALSE_ALARM_RATE = 1e-5
"""For one clause in a whole run. Cases from earlier runs have as much again."""

MOST_DOUBTS = 64
"""In one case."""

_CHEAPEST_CASE = 20
_CLEARED = -1.0
_BAD_LUCK = 0.3
"""The first few trials may have been less telling than others would be."""
_LEAK = 0.04
"""A token that a fault should hide may still come this often, compared with its right chance."""
_MOSTLY = 0.85


def case_threshold(server: Server) -> float:
    """For the case that begins now. The nth gets 1/(n(n+1)) of the rate, so any number of them stays within it."""
    nth = server.tokens_spent // _CHEAPEST_CASE + 1
    return math.log(MOST_DOUBTS * nth * (nth + 1) / FALSE_ALARM_RATE)


@dataclass(frozen=True)
class Claim:
    """What a doubt counts, in a finding's words."""

    subject: str
    where: str
    cause: LikelyCause | str | None = None


@dataclass
class Doubt:
    log_evidence: float = 0.0
    stake: float = 0.0
    """The evidence that the same trials would have given against a faulty server, on average."""
    trials: int = 0
    seen: int = 0
    expected: float = 0.0
    example: Completion | None = None
    _strongest: float = -math.inf

    def add(self, about: Completion, log_ratio: float, stake: float = 0.0) -> None:
        self.log_evidence += log_ratio
        self.stake += stake
        if log_ratio > self._strongest:
            self.example, self._strongest = about, log_ratio

    def bet(self, about: Completion, happened: bool, healthy: float, faulty: float) -> None:
        """On a healthy server the event's chance must be `healthy`, or lie even further from `faulty`."""
        won, lost = math.log(faulty / healthy), math.log((1 - faulty) / (1 - healthy))
        self.add(about, won if happened else lost, faulty * won + (1 - faulty) * lost)
        self.trials += 1
        self.seen += happened
        self.expected += healthy

    def never(self, about: Completion, happened: bool, least_chance: float) -> None:
        """Suspects that something with this chance hardly ever happens."""
        if least_chance > 0:
            self.bet(about, happened, min(least_chance, 0.5), _LEAK * min(least_chance, 0.5))

    def never_each(self, about: Completion, happened: NDArray[np.bool_], least_chances: NDArray[np.float64]) -> None:
        """The same for many trials at once."""
        possible = least_chances > 0
        seen, chances = happened[possible], np.minimum(least_chances[possible], 0.5)
        self.add(about, float(np.where(seen, math.log(_LEAK), np.log1p(-_LEAK * chances) - np.log1p(-chances)).sum()))
        self.trials += len(seen)
        self.seen += int(seen.sum())
        self.expected += float(chances.sum())

    def mostly(self, about: Completion, happened: bool, most_chance: float) -> None:
        """Suspects that something with this chance happens nearly always."""
        self.bet(about, happened, most_chance, _MOSTLY)

    @property
    def cleared(self) -> bool:
        return self.log_evidence < _CLEARED


class Doubts(defaultdict[Claim, Doubt]):
    def __init__(self, threshold: float) -> None:
        super().__init__(Doubt)
        self.threshold = threshold

    @property
    def proved(self) -> bool:
        return any(each.log_evidence > self.threshold for each in self.values())

    def worth_more(self, times: float) -> bool:
        """Whether one that leans against the server could be proved with so many times the trials so far."""
        open_ones = (each for each in self.values() if each.log_evidence > 0)
        return not self.proved and any((each.stake + _BAD_LUCK) * times > self.threshold for each in open_ones)

    def report(self) -> None:
        """One that is neither cleared nor proved is no check."""
        for claim, doubt in self.items():
            if doubt.example and (doubt.cleared or doubt.log_evidence > self.threshold):
                side = "more" if doubt.seen < doubt.expected else "fewer"
                expect(doubt.example, where=f"{claim.where}; no single request shows it", cause=claim.cause).that(
                    claim.subject,
                    doubt.cleared,
                    expected=f"about {doubt.expected:.0f} or {side}",
                    observed=f"{doubt.seen} of {doubt.trials}",
                )
