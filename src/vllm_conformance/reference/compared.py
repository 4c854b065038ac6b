"""Some of the run's sequences against the reference, ruled on once for both a clause and the report's figures."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vllm_conformance.checks.closeness import Comparison, Ruled, expect_close, rule_on
from vllm_conformance.checks.rows import Rows
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.reference.causes import likely_cause
from vllm_conformance.reference.scored import Scored


@dataclass(frozen=True)
class Compared:
    sequences: Sequence[Scored]
    comparisons: Sequence[Comparison]
    tolerance: Tolerance

    @cached_property
    def ruled(self) -> Ruled:
        return rule_on(self.comparisons, self.tolerance)

    def expect(self, subject: str, diagnosed: bool = True) -> bool:
        def diagnose(failing: list[int]) -> str | None:
            return likely_cause([self.sequences[index] for index in failing], self.sequences) if diagnosed else None

        return expect_close(subject, self.comparisons, self.tolerance, diagnose, self.ruled)


def most_used(*kinds: Compared) -> dict[str, float]:
    """How near the run came to each limit, as a share of it."""
    used = dict.fromkeys(("token", "sequence", "mean", "bias"), 0.0)
    for by_sequence, pooled in (kind.ruled for kind in kinds):
        for ruling in (*by_sequence.values(), *(ruling for ruling, _ in pooled)):
            used[ruling.limit] = max(used[ruling.limit], ruling.share)
    differences = Rows.joined([Rows.of(each.rows) for kind in kinds for each in kind.comparisons]).flat
    used["largest_difference"] = float(np.abs(differences).max(initial=0))
    return {name: round(share, 3) for name, share in used.items()}
