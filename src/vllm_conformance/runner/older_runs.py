"""Gives a run that was stored before clauses stated their harm what today's clauses and known faults say."""

from dataclasses import replace

from vllm_conformance.auditing.clauses import INSPECTORS
from vllm_conformance.contract.consequences import with_harm
from vllm_conformance.judging.known_faults import faults, known_fault
from vllm_conformance.results.report import Report
from vllm_conformance.runner.suites import all_clauses


def add_missing_harm(report: Report) -> None:
    if any(result.harm for result in report.clauses):
        return
    ours = {each.id: each for each in (*all_clauses(), *(inspector.clause() for inspector in INSPECTORS))}
    for result in (each for each in report.clauses if each.id in ours):
        result.harm, result.effect = ours[result.id].harm, ours[result.id].effect
    for nth, finding in enumerate(report.findings):
        if finding.known_fault and finding.key in faults():
            finding = replace(finding, known_fault=known_fault(finding.key))
        report.findings[nth] = with_harm(finding, ours[finding.clause]) if finding.clause in ours else finding
