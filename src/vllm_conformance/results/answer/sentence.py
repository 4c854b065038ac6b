"""The one sentence."""

from collections.abc import Sequence

from vllm_conformance.results.answer.faults import Fault
from vllm_conformance.results.audit.answer import answer as of_an_audit
from vllm_conformance.results.report import Report
from vllm_conformance.results.text import reasons


def sentence(report: Report, faults: Sequence[Fault]) -> str:
    return of_an_audit(report) if report.audit else reasons(report)[0]
