"""What every view begins with: one sentence, what to do next, and what was not checked."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from vllm_conformance.results.answer import matrix
from vllm_conformance.results.answer.faults import Fault, faults
from vllm_conformance.results.answer.sentence import sentence
from vllm_conformance.results.answer.steps import next_steps
from vllm_conformance.results.answer.unchecked import Unchecked, could_not_check, does_not_concern
from vllm_conformance.results.cells import Cell, combined_verdict
from vllm_conformance.results.changes import Changes, Verdict
from vllm_conformance.results.report import Report


@dataclass(frozen=True)
class Answer:
    """Any of its texts may quote a server or a user. Backticks mark code."""

    verdict: Verdict
    sentence: str
    """The result in one sentence."""
    next_steps: list[str] = field(default_factory=list)
    """What to do next, in whole sentences. A command to paste stands last in its step, in backticks."""
    could_not_check: list[Unchecked] = field(default_factory=list)
    does_not_concern: list[Unchecked] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    """Those that count come first, and among them the most harmful."""


def answer_of(report: Report) -> Answer:
    found, open_questions = faults(report), could_not_check(report)
    return Answer(
        report.verdict,
        sentence(report, found, open_questions),
        next_steps(report, found, open_questions),
        open_questions,
        does_not_concern(report),
        found,
    )


def answer_of_changes(changes: Changes) -> Answer:
    return Answer(changes.verdict, changes.answer or f"{changes.headline.capitalize()}.", changes.next_steps)


def answer_of_matrix(cells: Sequence[Cell]) -> Answer:
    return Answer(combined_verdict(cells), matrix.sentence(cells), matrix.next_steps(cells))
