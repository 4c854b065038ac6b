"""One fault gives one finding: the other clauses that it breaks or blocks point to it."""

from collections.abc import Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import replace

from vllm_conformance.results.report import ClauseResult, Finding


def merge_findings(findings: Iterable[Finding]) -> list[Finding]:
    """Keeps the first finding of each symptom, with failures ahead of known faults."""
    merged: dict[tuple[str, ...], Finding] = {}
    for finding in findings:
        first = merged.setdefault(_symptom(finding), replace(finding, also_breaks=list(finding.also_breaks)))
        if finding.clause not in (first.clause, *first.also_breaks):
            first.also_breaks.append(finding.clause)
    return sorted(merged.values(), key=lambda finding: finding.outcome == "known")


def _symptom(finding: Finding) -> tuple[str, ...]:
    if finding.known_fault:
        return (finding.known_fault.id,)
    family = finding.clause.partition(".")[0]
    # Numbers differ from case to case, while words name the fault.
    worded = not any(character.isdigit() for character in finding.expected + finding.observed)
    return (family, finding.subject, finding.expected, finding.observed) if worded else (family, finding.clause)


def point_to_findings(
    clause: ClauseResult, findings: Sequence[Finding], spoiled: Mapping[str, AbstractSet[str]]
) -> ClauseResult:
    """`spoiled` maps a clause to the senders whose exchanges it found at fault."""
    if clause.outcome in ("fail", "known"):
        return replace(clause, see=[finding.clause for finding in findings if clause.id in finding.also_breaks])
    if clause.outcome != "not-run" or clause.reason is not None:
        return clause
    failed = list(dict.fromkeys(finding.clause for finding in findings if finding.outcome == "fail"))
    blockers = [other for other in failed if clause.id in spoiled.get(other, ())] or failed
    reason = f"blocked by {', '.join(blockers)}" if blockers else "no reply met the rule's condition"
    return replace(clause, reason=reason, see=blockers)
