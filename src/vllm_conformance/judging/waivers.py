"""A team's file of accepted findings, and what it excuses in a report."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import product
from pathlib import Path

from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.clients.contract import shipped_files, unknown_fault
from vllm_conformance.resources import SCHEMAS
from vllm_conformance.results.report import ClauseResult, Report, Waiver, client_id, is_client
from vllm_conformance.yaml_file import did_you_mean, read_document

_DAYS = ("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y", "%d-%b-%Y")
_TIMES = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f")
_ZONES = ("", "%z", " %z", " UTC")


def load_waivers(path: Path, clause_ids: Collection[str]) -> list[Waiver]:
    require_waivable(path, waivers := read_waivers(path), clause_ids)
    return waivers


def read_waivers(path: Path) -> list[Waiver]:
    document = read_document(path, SCHEMAS / "waivers.schema.json")
    waivers = []
    for nth, keys in enumerate(document.content.get("waivers", ())):
        names = {name: keys[name].strip().lower() for name in ("fault", "clause") if name in keys}
        try:
            waivers.append(_checked(Waiver(**keys | names)))
        except ValueError as error:
            raise document.error(("waivers", nth), str(error)) from error
    return waivers


def require_waivable(path: Path, waivers: Sequence[Waiver], clause_ids: Collection[str]) -> None:
    """`clause_ids` includes those of the clients that the run names."""
    clients = {*filter(is_client, clause_ids), *map(client_id, shipped_files())}
    for nth, waiver in enumerate(waivers):
        if problem := _unknown_name(waiver, {*clause_ids, *clients}):
            raise ConformanceError(f"{path}: waivers[{nth}]: {problem}")


def _unknown_name(waiver: Waiver, clause_ids: Collection[str]) -> str | None:
    if waiver.fault and (problem := unknown_fault(waiver.fault)):
        return problem
    if not (clause := waiver.clause) or clause in clause_ids:
        return None
    if is_client(clause):
        # A file may serve several pipelines, so an unknown name can be another one's own contract.
        meant = next((each for each in map(client_id, shipped_files()) if _mistypes(clause, each)), None)
        return meant and f"{clause!r} is no client. Did you mean {meant}? One of your own needs its --client."
    meant = did_you_mean(clause, clause_ids)
    return f"{clause!r} is no clause. " + (f"Did you mean {meant}?" if meant else "One of your own needs its --suite.")


def _mistypes(typed_id: str, known_id: str) -> bool:
    """Only by separators, or a letter dropped, doubled or swapped. Another letter can make another name: `torl`."""
    typed, known = (re.sub(r"[\W_]", "", each.removeprefix(client_id(""))) for each in (typed_id, known_id))
    slips = {known}
    for nth, letter in enumerate(known):
        head, tail = known[:nth], known[nth + 1 :]
        slips |= {head + tail, head + letter * 2 + tail, head + tail[:1] + letter + tail[1:]}
    return len(typed) > 2 and typed in slips


def _checked(waiver: Waiver) -> Waiver:
    if not (waiver.clause or waiver.fault) or (waiver.subject and not waiver.clause):
        raise ValueError("say what it accepts, with `fault` or with `clause`.")
    if waiver.fault and is_client(waiver.clause or ""):
        raise ValueError(
            "`fault` does not narrow a waiver for a client. Remove it, or list it under `unless` in the contract."
        )
    return replace(waiver, expires=_last_day(waiver.expires))


def _last_day(typed: str) -> str:
    """In UTC."""
    text = " ".join(re.sub(r",|(?<=\d)[Tt](?=\d+:)", " ", typed).split())
    text = re.sub(r"^(\d+)[./](\d+)[./]", r"\1-\2-", text)
    with suppress(ValueError, OverflowError):
        return _day(datetime.fromisoformat(text))
    readings = set()
    for form in product(_DAYS, _TIMES, _ZONES) if ":" in text else _DAYS:
        with suppress(ValueError, OverflowError):
            readings.add(_day(datetime.strptime(text, "".join(form))))
    if len(readings) > 1:
        raise ValueError(f"expires: {typed!r} can be {' or '.join(sorted(readings))}. Write it as YYYY-MM-DD.")
    if not readings:
        raise ValueError(f"expires: {typed!r} is no date of the form YYYY-MM-DD.")
    return readings.pop()


def _day(moment: datetime) -> str:
    return (moment.astimezone(UTC) if moment.tzinfo else moment).date().isoformat()


def apply_waivers(report: Report) -> None:
    """Excuses each clause of which every fault is accepted, and gives each waiver its status."""
    for clause in report.clauses:
        waivers = [waiver_for(clause, key, report) for key in clause.faults]
        clause.waived = {key: waiver.reason for key, waiver in zip(clause.faults, waivers, strict=True) if waiver}
        reasons = dict.fromkeys(clause.waived.values())
        clause.excused = f"waived: {' '.join(reasons)}" if waivers and all(waivers) else None
    report.waivers = [_with_status(waiver, report) for waiver in report.waivers]
    report.notes = list(dict.fromkeys([*report.notes, *_notes_on_strangers(report)]))


def _notes_on_strangers(report: Report) -> list[str]:
    known = {*(clause.id for clause in report.clauses), *map(client_id, shipped_files())}
    return [
        f"The waiver for {waiver.clause} accepts nothing here: this run has no client of that name."
        for waiver in report.waivers
        if report.clauses and not report.audit and is_client(waiver.clause or "") and waiver.clause not in known
    ]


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
    is_partial = report.settings.get("only") or report.problems or report.audit
    looked = waiver.clause in checked if waiver.clause else not is_partial
    if _expired(waiver) and (needed or not looked):
        return replace(waiver, status="expired")
    return replace(waiver, status="applied" if needed else "unneeded" if looked else "unchecked")
