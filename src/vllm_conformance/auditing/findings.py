"""Turns what the clauses of an audit concluded into outcomes and findings."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from vllm_conformance.auditing.inspection import Conclusion, Inspector
from vllm_conformance.auditing.spool import Spool
from vllm_conformance.contract.clause import Clause
from vllm_conformance.contract.consequences import with_harm
from vllm_conformance.contract.irrelevant import Irrelevant
from vllm_conformance.judging.judge import Judgement
from vllm_conformance.results.merge import fold_into
from vllm_conformance.results.report import ClauseResult, Finding, Outcome

_MOST_PLACES, _MOST_PLACES_TOLD = 10_000, 5
_BROKEN_BY = {"logprobs.range": ("logprobs-mode", "offset"), "logprobs.one-per-token": ("shifted",)}
"""The causes that explain why these rules are broken."""


def judgement_of(inspector: Inspector, conclusion: Conclusion) -> Judgement:
    return judgement_on(inspector.clause(), conclusion)


def judgement_on(clause: Clause, conclusion: Conclusion) -> Judgement:
    findings = [
        Finding(
            clause.id,
            clause.rule,
            fault.subject,
            fault.expected,
            fault.observed,
            where="",
            exchanges=[],
            seen_in=list(map(str, fault.rollouts)),
            judged=conclusion.checked,
            likely_cause=fault.likely_cause,
            cause=fault.cause,
        )
        for fault in conclusion.faults
    ]
    outcome: Outcome = "fail" if findings else "pass" if conclusion.checked else "not-applicable"
    reason = findings[0].likely_cause if findings else None if conclusion.checked else conclusion.not_applicable
    result = ClauseResult(
        clause.id, clause.rule, outcome, reason, {"rollouts": conclusion.checked} if conclusion.checked else {}
    )
    result.irrelevant = isinstance(reason, Irrelevant) if outcome == "not-applicable" else None
    result.faults = {each.key: [] for each in findings}
    result.harm, result.effect = clause.harm, clause.effect
    return Judgement(result, [with_harm(each, clause) for each in findings], notes=list(conclusion.notes))


def told_once(findings: Iterable[Finding]) -> list[Finding]:
    """The one with most rollouts comes first. A finding joins an earlier one of the same subject, or one of the same
    cause that has all its rollouts."""
    kept: list[Finding] = []
    for finding in findings:
        first = next((each for each in kept if _is_the_same_fault(each, finding)), None)
        if first is None:
            kept.append(replace(finding, also_breaks=[]))
            continue
        first.seen_in = list(dict.fromkeys([*first.seen_in, *finding.seen_in]))
        fold_into(first, finding)
    return sorted(kept, key=lambda each: -len(each.seen_in))


def _is_the_same_fault(first: Finding, second: Finding) -> bool:
    if first.cause == second.cause and first.subject == second.subject:
        return True
    alike = first.cause in (second.cause, *_BROKEN_BY.get(second.clause, ()))
    return alike and first.clause != second.clause and set(second.seen_in) <= set(first.seen_in)


def with_rollouts(finding: Finding, labels: Sequence[str | int], spool: Spool) -> Finding:
    """`rollouts` is in the order of the files, and `where` names the clearest."""
    if not finding.seen_in:
        return finding
    clearest = spool[int(finding.seen_in[0])]
    named = "" if clearest.id is None else f"rollout {clearest.id} in "
    where = ", ".join(filter(None, [f"{named}{clearest.file}, line {clearest.line}", finding.where]))
    return replace(finding, where=where, rollouts=[labels[nth] for nth in sorted(map(int, finding.seen_in))])


def sharing_a_name(findings: Sequence[Finding], labels: Sequence[str | int], spool: Spool) -> list[dict[str, Any]]:
    """Where the rollouts at fault lie whose name is another's too, as when each file counts its ids from 0."""
    at_fault = sorted({int(nth) for each in findings for nth in each.seen_in})
    names = {labels[nth] for nth in at_fault}
    uses = Counter(filter(names.__contains__, labels))
    shared = [nth for nth in at_fault if uses[labels[nth]] > 1][:_MOST_PLACES]
    return [{"rollout": labels[nth], "file": (each := spool[nth]).file, "line": each.line} for nth in shared]


def note_on_names(places: Sequence[dict[str, Any]]) -> list[str]:
    told = [f"{each['rollout']} in {each['file']}, line {each['line']}" for each in places[:_MOST_PLACES_TOLD]]
    told += ["and more, in audit.ambiguous of report.json"] * (len(places) > len(told))
    return [f"Some ids belong to several rollouts. Of those, the ones at fault are {'; '.join(told)}."] * bool(told)
