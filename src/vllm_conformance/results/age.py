"""Since when a fault has been seen. Each run hands that on to the next, so no older folder is needed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from vllm_conformance.results.report import Breach, Finding, Report, client_id, is_client
from vllm_conformance.results.words import counted

Dates = dict[str, dict[str, str]]
"""By clause, and then by the fault's key."""


def age(report: Report, findings: Iterable[Finding] = (), breaches: Iterable[tuple[str, Breach]] = ()) -> str | None:
    """Of one fault, as in "first seen on 2026-12-29, 2 days ago". It is None if no baseline had the fault."""
    when = first_seen(report, findings, breaches)
    return f"first seen on {day_and_distance(when, started(report))}" if when else None


def first_seen(report: Report, findings: Iterable[Finding], breaches: Iterable[tuple[str, Breach]]) -> datetime | None:
    dates = {clause.id: clause.first_seen for clause in report.clauses}
    names = [(each.clause, key_of(each, report)) for each in findings]
    # That a clause holds may have been broken by another fault before, so the finding's own date stands.
    names += [(client_id(client), each.assumption) for client, each in breaches if not (each.clause and names)]
    return min(filter(None, (moment(dates.get(clause, {}).get(key)) for clause, key in names)), default=None)


def day_and_distance(then: datetime, now: datetime | None) -> str:
    if now is None or then > now:
        return str(then.date())
    days = (now.date() - then.date()).days
    return f"{then.date()}, " + (f"{counted(days, 'day')} ago" if days else "earlier the same day")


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


@dataclass(frozen=True)
class Checked:
    """What a run looked at."""

    clauses: frozenset[str] = frozenset()
    held: frozenset[tuple[str, str]] = frozenset()
    """The assumptions that held, each after its client's clause."""
    working: frozenset[str] = frozenset()

    @classmethod
    def by(cls, report: Report) -> Self:
        clauses = report.clauses
        if report.server and not (report.interrupted or report.audit):
            clauses = list(report.with_guards(report.server.get("absent_features", {})).values())
        return cls(
            frozenset(each.id for each in clauses if each.checked),
            frozenset((client_id(each.name), held) for each in report.clients for held in each.held),
            frozenset(client_id(each.name) for each in report.clients if each.status == "works"),
        )

    def covers(self, clause_id: str, key: str) -> bool:
        """Whether the run would have shown this fault, had it been there."""
        if is_client(clause_id):  # One assumption can go unchecked while the client works, or is broken by another.
            return (clause_id, key) in self.held or (clause_id in self.working and not key.endswith(" holds"))
        return clause_id in self.clauses


def hand_on(baseline: Report, report: Report, also_had: Mapping[str, Iterable[str]] = {}) -> None:
    """`also_had` is what the baseline turns out to show, though its report does not list it."""
    earlier, now = _dates(baseline, also_had), started(report)
    known = {each.key for each in report.findings if each.known_fault}
    shown, checked = fault_keys(report), Checked.by(report)
    for clause in report.clauses:
        clause.first_seen = {}
        for key in shown[clause.id]:
            # Which clauses meet a known fault, or an audit's, is a matter of chance.
            places = earlier.values() if key in known or report.audit else [earlier.get(clause.id, {})]
            if found := [when for each in places if (when := moment(each.get(key)))]:
                clause.first_seen[key] = min([*found, *filter(None, [now])]).isoformat()
    report.not_rechecked = {}
    for name, dates in earlier.items():
        for key, date in dates.items():
            if key not in shown.get(name, ()) and not checked.covers(name, key):
                report.not_rechecked.setdefault(name, {})[key] = date


def _dates(report: Report, also_had: Mapping[str, Iterable[str]]) -> Dates:
    dates: Dates = {}
    if start := started(report):
        for name, keys in (*fault_keys(report).items(), *also_had.items()):
            dates.setdefault(name, {}).update(dict.fromkeys(keys, start.isoformat()))
    for name, older in (*report.not_rechecked.items(), *((each.id, each.first_seen) for each in report.clauses)):
        dates.setdefault(name, {}).update(older)
    return dates
