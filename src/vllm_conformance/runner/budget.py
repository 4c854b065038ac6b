"""`--budget`: when drawing ends, and how a nightly run shares the time between its scenarios."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from vllm_conformance.contract.clause import Clause, Phase
from vllm_conformance.contract.target import Target
from vllm_conformance.options import RunOptions

_FILLED = 0.9
"""The rest is for the phases that have only a few cases to send, and for the pooled rules."""


@dataclass(frozen=True)
class Budget:
    """The option, once its clock runs."""

    ends: float | None = None
    shares: dict[str, tuple[float, float]] = field(default_factory=dict)
    """From `time_shares`, in a run that fills its budget."""
    share_ends: float | None = None
    """In a scenario's own copy: it draws cases until then, whatever they cost."""

    @classmethod
    def start(cls, options: RunOptions, target: Target, planned: Sequence[Clause], workers: int) -> Self:
        budget = cls(time.time() + 60 * options.budget if options.budget else None)
        return budget.shared(target, planned, workers) if options.nightly else budget

    def shared(self, target: Target, planned: Sequence[Clause], workers: int) -> Self:
        if self.ends is None:
            return self
        applicable = [clause for clause in planned if clause.applies_to(target)]
        lanes = 1 if target.masks_alone else max(workers, 1)
        before_rollouts = self.ends - target.depth.seconds
        return replace(self, shares=time_shares(applicable, time.time(), before_rollouts, lanes))

    def of(self, scenario: Clause) -> Self:
        """For one that begins now."""
        if scenario.id not in self.shares:
            return self
        (part, phase_ends), now = self.shares[scenario.id], time.time()
        return replace(self, share_ends=now + part * (phase_ends - now))

    @property
    def spent(self) -> bool:
        return self.ends is not None and time.time() > self.ends


def time_shares(planned: Sequence[Clause], start: float, end: float, workers: int) -> dict[str, tuple[float, float]]:
    """For each, its part of the time then left in its phase, and that phase's end. What one leaves, the next get."""
    phases = [
        [each for each in planned if each.phase == phase and each.tokens] for phase in (Phase.PARALLEL, Phase.QUIET)
    ]
    total = sum(each.tokens for phase in phases for each in phase)
    shares, spent = {}, 0
    for phase, lanes in zip(phases, (workers, 1), strict=True):
        left = sum(each.tokens for each in phase)
        spent += left
        for clause in phase:
            shares[clause.id] = (
                min(1.0, lanes * clause.tokens / left),
                start + _FILLED * (end - start) * spent / total,
            )
            left -= clause.tokens
    return shares
