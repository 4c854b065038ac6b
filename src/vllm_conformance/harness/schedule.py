"""Shares a time budget between the scenarios, in proportion to their tokens."""

from collections.abc import Sequence

from vllm_conformance.harness.clause import Clause, Phase

_FILLED = 0.9
"""The rest is for the phases that have only a few cases to send, and for the pooled rules."""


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
