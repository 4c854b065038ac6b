"""Since when a fault has been seen. Each run hands that on to the next, so no older folder is needed."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

from vllm_conformance.results.report import Breach, Finding, Report, client_id, is_client

Dates = dict[str, dict[str, str]]
"""By clause, and then by the fault's key."""


def age(report: Report, findings: Iterable[Finding] = (), breaches: Iterable[tuple[str, Breach]] = ()) -> str | None:
    """Of one fault, as in "first seen on 2026-12-29, 2 days ago". It is None if no baseline had the fault."""
    dates = {clause.id: clause.first_seen for clause in report.clauses}
    names = [(each.clause, key_of(each, report)) for each in findings]
    names += [(client_id(client), each.assumption) for client, each in breaches]
    if not (found := [when for clause, key in names if (when := moment(dates.get(clause, {}).get(key)))]):
        return None
    return f"first seen on {day_and_distance(min(found), started(report))}"


def day_and_distance(then: datetime, now: datetime | None) -> str:
    if now is None or then > now:
        return str(then.date())
    days = (now.date() - then.date()).days
    return f"{then.date()}, " + (f"{days} day{'s' * (days > 1)} ago" if days else "earlier the same day")


def moment(text: object) -> datetime | None:
    """In UTC, or None for what is no time."""
    try:
        read = datetime.fromisoformat(str(text))
        return read.astimezone(UTC) if read.tzinfo else read.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None


def started(report: Report) -> datetime | None:
    return moment(report.settings.get("started"))


def key_of(finding: Finding, report: Report) -> str:
    """An audit can find the same thing wrong for several causes, and each is a fault of its own."""
    return f"{finding.key} ({finding.cause})" if report.audit and finding.cause else finding.key


def fault_keys(report: Report) -> dict[str, list[str]]:
    """By clause."""
    if report.audit:
        return {each.id: [key_of(found, report) for found in report.findings_of(each.id)] for each in report.clauses}
    return {each.id: list(each.faults) for each in report.clauses}


def rules_out(report: Report, clause_id: str, key: str) -> bool:
    """Whether a run that does not show this fault would have, had it been there."""
    if is_client(clause_id):  # One assumption can go unchecked while the client works, or is broken by another.
        return any(
            key in each.held or (each.status == "works" and not key.endswith(" holds"))
            for each in report.clients
            if client_id(each.name) == clause_id
        )
    clauses = {each.id: each for each in report.clauses}
    if clause_id not in clauses and report.server and not (report.interrupted or report.audit):
        clauses = report.with_guards(report.server.get("absent_features", {}))
    return clause_id in clauses and clauses[clause_id].checked


def hand_on(baseline: Report, report: Report, also_had: Mapping[str, Iterable[str]] = {}) -> None:
    """`also_had` is what the baseline turns out to show, though its report does not list it."""
    earlier, now = _dates(baseline, also_had), started(report)
    known = {each.key for each in report.findings if each.known_fault}
    shown = fault_keys(report)
    for clause in report.clauses:
        clause.first_seen = {}
        for key in shown[clause.id]:
            # Which clauses meet a known fault, or an audit's, is a matter of chance.
            places = earlier.values() if key in known or report.audit else [earlier.get(clause.id, {})]
            if found := [when for each in places if (when := moment(each.get(key)))]:
                clause.first_seen[key] = min([*found, *filter(None, [now])]).isoformat()
    report.not_rechecked = {}
    for name, dates in earlier.items():
        for key, when in dates.items():
            if key not in shown.get(name, ()) and not rules_out(report, name, key):
                report.not_rechecked.setdefault(name, {})[key] = when


def _dates(report: Report, also_had: Mapping[str, Iterable[str]]) -> Dates:
    dates: Dates = {}
    if start := started(report):
        for name, keys in (*fault_keys(report).items(), *also_had.items()):
            dates.setdefault(name, {}).update(dict.fromkeys(keys, start.isoformat()))
    for name, older in (*report.not_rechecked.items(), *((each.id, each.first_seen) for each in report.clauses)):
        dates.setdefault(name, {}).update(older)
    return dates
