"""One run of a matrix."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Cell:
    vllm: str
    model: str
    variant: str | None
    folder: str
    """Relative to the matrix's page. A cell that was not run has no report there."""
    outcome: Literal["pass", "fail", "incomplete", "not-run"]
    reason: str
