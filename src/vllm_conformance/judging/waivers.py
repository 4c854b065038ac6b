"""A team's file of accepted findings, and what it excuses in a report."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import UTC, date, datetime
from difflib import get_close_matches
from pathlib import Path

from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.known_faults import faults
from vllm_conformance.resources import SCHEMAS
from vllm_conformance.results.report import ClauseResult, Report, Waiver, is_client
from vllm_conformance.yaml_file import load_yaml


def load_waivers(path: Path, clause_ids: Collection[str]) -> list[Waiver]:
    require_waivable(path, waivers := read_waivers(path), clause_ids)
    return waivers


def read_waivers(path: Path) -> list[Waiver]:
    waivers = []
    for nth, keys in enumerate(load_yaml(path, SCHEMAS / "waivers.schema.json")["waivers"] or ()):
        names = {name: keys[name].strip().lower() for name in ("fault", "clause") if name in keys}
        try:
            waivers.append(_checked(Waiver(**keys | names)))
        except ValueError as error:
            raise ConformanceError(f"{path}: waivers[{nth}]: {error}") from error
    return waivers


def require_waivable(path: Path, waivers: Sequence[Waiver], clause_ids: Collection[str]) -> None:
    for nth, waiver in enumerate(waivers):
        for kind, name, known in [("known fault", waiver.fault, faults()), ("clause", waiver.clause, clause_ids)]:
            if name and name not in known and not is_client(name):
                hint = "".join(f" Did you mean {match}?" for match in get_close_matches(name, known, n=1))
                hint = hint or " One of your own needs its --suite." * (kind == "clause")
                raise ConformanceError(f"{path}: waivers[{nth}]: {name!r} is no {kind}.{hint}")


def _checked(waiver: Waiver) -> Waiver:
    if not (waiver.clause or waiver.fault) or (waiver.subject and not waiver.clause):
        raise ValueError("say what it accepts, with `fault` or with `clause`.")
    try:
        return replace(waiver, expires=date.fromisoformat(waiver.expires.strip()).isoformat())
    except ValueError:
        raise ValueError(f"expires: {waiver.expires!r} is no date of the form YYYY-MM-DD.") from None


def apply_waivers(report: Report) -> None:
    """Excuses each clause of which every fault is accepted, and gives each waiver its status."""
    for clause in report.clauses:
        waivers = [waiver_for(clause, key, report) for key in clause.faults]
        reasons = dict.fromkeys(waiver.reason for waiver in waivers if waiver)
        clause.excused = f"waived: {' '.join(reasons)}" if waivers and all(waivers) else None
    report.waivers = [_with_status(waiver, report) for waiver in report.waivers]


def waiver_for(clause: ClauseResult, key: str, report: Report) -> Waiver | None:
    return next((each for each in report.waivers if not _expired(each) and _accepts(each, clause, key, report)), None)


def _expired(waiver: Waiver) -> bool:
    return waiver.expires < datetime.now(UTC).date().isoformat()


def _accepts(waiver: Waiver, clause: ClauseResult, key: str, report: Report) -> bool:
    if is_client(clause.id):  # Accepting a fault is not accepting that it breaks a client.
        return waiver.clause == clause.id and waiver.subject in (None, key)
    findings = report.findings_of(clause.id)
    # A fault without a finding of its own was folded into another.
    own = [each for each in findings if each.key == key and (each.known_fault or each.clause == clause.id)]
    return any(
        waiver.fault in (None, finding.known_fault and finding.key)
        and waiver.clause in (None, finding.clause, clause.id)
        and waiver.subject in (None, finding.subject)
        for finding in own or [each for each in findings if not each.known_fault]
    )


def _with_status(waiver: Waiver, report: Report) -> Waiver:
    needed = any(_accepts(waiver, clause, key, report) for clause in report.clauses for key in clause.faults)
    checked = [clause.id for clause in report.clauses if clause.checked]
    looked = waiver.clause in checked if waiver.clause else not (report.settings.get("only") or report.problems)
    if _expired(waiver) and (needed or not looked):
        return replace(waiver, status="expired")
    return replace(waiver, status="applied" if needed else "unneeded" if looked else "unchecked")
