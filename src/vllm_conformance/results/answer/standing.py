"""Whether a finding or a client's breach is why the run fails, and if not, why not."""

from typing import Literal, NamedTuple

from vllm_conformance.results.report import AS_IN_THE_BASELINE, Breach, ClauseResult, Finding, Report, client_id

Standing = Literal["counts", "excused", "known"]
"""It fails the run; or the baseline or a waiver excuses it; or it is a known fault, which only --strict counts."""
STANDINGS: tuple[Standing, ...] = ("counts", "excused", "known")


class Weight(NamedTuple):
    standing: Standing
    excuse: str | None = None


def weight_of_finding(finding: Finding, report: Report) -> Weight:
    if report.audit:
        counts = report.fails(finding.outcome)
        return Weight("excused", finding.excused) if finding.excused else Weight("counts" if counts else "known")
    names = (finding.clause, *finding.also_breaks)
    if any(_got_worse(name, finding.key, report) for name in names):
        return Weight("counts")
    clauses = [each for each in report.clauses if each.id in names]
    excuses = [_excuse(clause, key, report) for clause in clauses for key in _keys(finding, clause, report)]
    if finding.known_fault and not (report.strict or any(_keeps_red(each, finding.key, report) for each in clauses)):
        waived = next((each for each in excuses if each and each != AS_IN_THE_BASELINE), None)
        return Weight("excused", waived) if waived else Weight("known")
    return Weight("excused", excuses[0]) if excuses and all(excuses) else Weight("counts")


def weight_of_breach(client: str, breach: Breach, report: Report) -> Weight:
    if report.changes and any(each.fault == breach.assumption for each in report.changes.broken_clients):
        return Weight("counts")
    clause = next((each for each in report.clauses if each.id == client_id(client)), None)
    excuse = clause and _excuse(clause, breach.assumption, report)
    return Weight("excused", excuse) if excuse else Weight("counts")


def _keys(finding: Finding, clause: ClauseResult, report: Report) -> list[str]:
    """The clause's faults that this finding stands for. One that was folded into it has no finding of its own."""
    if finding.known_fault:
        return [finding.key]
    others = [each for each in report.findings_of(clause.id) if each is not finding]
    taken = {each.key for each in others if each.known_fault or each.clause == clause.id}
    return [key for key in clause.faults if key == finding.key or key not in taken] or [finding.key]


def _keeps_red(clause: ClauseResult, known_key: str, report: Report) -> bool:
    """Waivers excuse a failed clause only if they accept its known faults too."""
    known = {each.key for each in report.findings if each.known_fault}
    unwaived = clause.faults.keys() - clause.waived.keys()
    return report.is_red(clause) and known_key in unwaived and unwaived <= known


def _got_worse(clause_id: str, key: str, report: Report) -> bool:
    regressed = report.changes.regressed if report.changes else []
    return any(each.fault == key and clause_id in each.what.split(", ") for each in regressed)


def _excuse(clause: ClauseResult, key: str, report: Report) -> str | None:
    """A clause is excused only if all its faults are, but one new fault does not make the old ones new."""
    if key in clause.waived:
        return f"waived: {clause.waived[key]}"
    if key in clause.first_seen and report.changes and not report.strict:
        return AS_IN_THE_BASELINE
    return clause.excused
