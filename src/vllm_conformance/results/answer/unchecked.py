"""What a run leaves open, apart from what does not concern its server."""

from dataclasses import dataclass

from vllm_conformance.results.caveats import caveats
from vllm_conformance.results.report import Report
from vllm_conformance.results.text import not_checked


@dataclass(frozen=True)
class Unchecked:
    topic: str
    """A few plain words, such as `MoE routing`. A short screen lists these alone."""
    reason: str
    """Why, and what would let it be checked."""
    clauses: list[str]
    needed: bool = False
    """It leaves the run incomplete."""


def could_not_check(report: Report) -> list[Unchecked]:
    """The most important first."""
    groups = [Unchecked(ids[0], reason, ids, gap) for gap, reason, ids in not_checked(report)]
    return [*(Unchecked(each, each, []) for each in caveats(report)), *groups]


def does_not_concern(report: Report) -> list[Unchecked]:
    return []
