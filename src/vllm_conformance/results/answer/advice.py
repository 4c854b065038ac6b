"""What to do next."""

from collections.abc import Sequence

from vllm_conformance.results.answer.faults import Fault
from vllm_conformance.results.report import Report


def next_steps(report: Report, faults: Sequence[Fault]) -> list[str]:
    return [each.advice for each in faults if each.standing == "counts" and each.advice]
