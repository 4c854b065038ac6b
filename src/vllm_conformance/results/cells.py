"""One run of a matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from vllm_conformance.results.changes import Verdict

NO_BASELINE = "The baseline has no run to compare it with."


@dataclass(frozen=True)
class Cell:
    vllm: str
    model: str
    variant: str | None
    folder: str
    """Relative to the matrix's page. A cell that was not run has no report there."""
    outcome: Literal["pass", "fail", "incomplete", "not-run"]
    reason: str

    @property
    def label(self) -> str:
        return " ".join(filter(None, [self.vllm, self.model, self.variant]))


def combined_verdict(cells: Sequence[Cell]) -> Verdict:
    outcomes = {cell.outcome for cell in cells}
    return "fail" if "fail" in outcomes else "pass" if outcomes == {"pass"} else "incomplete"
