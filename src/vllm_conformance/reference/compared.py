"""Some of the run's sequences against the reference, ruled on once for both a clause and the report's figures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vllm_conformance.checks.closeness import Comparison, Ruled, expect_close, rule_on, suspects_of
from vllm_conformance.checks.rows import Rows
from vllm_conformance.contract.expect import LikelyCause
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.reference.causes import diagnose
from vllm_conformance.reference.scored import Scored


@dataclass(frozen=True)
class Compared:
    sequences: Sequence[Scored]
    comparisons: Sequence[Comparison]
    tolerance: Tolerance
    explain: Callable[[Sequence[Scored], Sequence[Scored], Tolerance], LikelyCause | None] = diagnose
    """It gets the sequences that fail, and all."""

    @cached_property
    def ruled(self) -> Ruled:
        return rule_on(self.comparisons, self.tolerance)

    @cached_property
    def cause(self) -> LikelyCause | None:
        """`None` if they agree with the reference."""
        best = None
        for indexes in suspects_of(self.ruled):
            try:
                found = self.explain([self.sequences[index] for index in indexes], self.sequences, self.tolerance)
            except Exception as error:  # The finding stands without its cause.
                found = LikelyCause(None, f"unknown, since the diagnosis failed with {type(error).__name__}: {error}")
            if found and found.word:
                return found
            best = best or found or LikelyCause(None, "nothing fits: the gap is too slight to show a pattern")
        return best

    def expect(self, subject: str, diagnosed: bool = True) -> bool:
        cause = self.cause if diagnosed else None
        return expect_close(subject, self.comparisons, self.tolerance, lambda _: cause, self.ruled)


def most_used(*kinds: Compared) -> dict[str, float]:
    """How near the run came to each limit, as a share of it."""
    used = dict.fromkeys(("token", "sequence", "mean", "bias"), 0.0)
    for by_sequence, pooled in (kind.ruled for kind in kinds):
        for ruling in (*by_sequence.values(), *(ruling for ruling, _ in pooled)):
            used[ruling.limit] = max(used[ruling.limit], ruling.share)
    differences = Rows.joined([Rows.of(each.rows) for kind in kinds for each in kind.comparisons]).flat
    used["largest_difference"] = float(np.abs(differences).max(initial=0))
    return {name: round(share, 3) for name, share in used.items()}
