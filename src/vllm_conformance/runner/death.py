"""When a server dies or hangs: the cause, if its log shows one, and the requests that were in flight."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from vllm_conformance.contract.consequences import with_harm
from vllm_conformance.judging.judge import evidence_of
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.report import KILLED_SERVER, LOST_SERVER, ClauseResult, Finding, Report
from vllm_conformance.results.words import counted
from vllm_conformance.runner.suites import all_clauses
from vllm_conformance.wire.connection import HUNG_UP
from vllm_conformance.wire.exchange import Exchange, read_exchanges
from vllm_conformance.wire.losses import DIED, LOSSES, signs_of, state_after
from vllm_conformance.wire.request import ROUTES

_CLAUSE = "shape.accepted"


def add_death(report: Report, folder: RunFolder, url: str, has_key: bool) -> None:
    """The run stays incomplete and does not fail, since a restart or a lack of memory looks the same from here."""
    loss = next((problem for problem in report.problems if problem.startswith(LOSSES)), None)
    if loss is None or not (suspects := in_flight(read_exchanges(folder.exchanges))):
        return
    clause = next(each for each in all_clauses() if each.id == _CLAUSE)
    senders = ", ".join(dict.fromkeys(each.sender for each in suspects))
    finding = Finding(
        _CLAUSE,
        clause.rule,
        LOST_SERVER,
        expected="alive",
        observed=state_after(loss) or loss,
        where=f"{counted(len(suspects), 'request')} of {senders} in flight, listed oldest first",
        exchanges=[evidence_of(each, url, folder, has_key) for each in suspects],
        seen_in=[each.id for each in suspects],
        judged=report.requests,
    )
    report.findings.insert(0, with_harm(finding, clause))
    result = next((each for each in report.clauses if each.id == _CLAUSE), None)
    if result is None:
        result = ClauseResult(_CLAUSE, clause.rule, "not-run", harm=clause.harm, effect=clause.effect)
        report.clauses.insert(0, result)
    if result.outcome in ("pass", "not-run"):
        result.outcome, result.reason = "not-run", "the server was lost before it had answered every request"


def explain_deaths(report: Report, end: str | None, kills: Mapping[str, str], log: Path | None) -> None:
    """Only a server of the run's own has a `log`, and tells its `end`. `kills` has that for each clause that killed
    it. The connection's account and the log's become one problem, since they tell of one death."""
    where = f"The server's full log is {log}." if log else "Look for the cause in the server's own log."
    loss = next((problem for problem in report.problems if problem.startswith(LOSSES)), None)
    if loss or end:
        opening = f"{DIED} when {end} {signs_of(loss or '')}".strip() if end else loss
        others = [problem for problem in report.problems if problem != loss]
        others.insert(report.problems.index(loss) if loss else 0, f"{opening} {where}")
        report.problems = others
    for finding in report.findings:
        if finding.subject == KILLED_SERVER and not finding.known_fault:
            report.notes.append(" ".join(filter(None, [f"{finding.clause}:", kills.get(finding.clause), where])))


def in_flight(exchanges: Iterable[Exchange]) -> list[Exchange]:
    """Those that broke off between the last sign of life and the moment that the loss was first met."""
    broken, last_alive = [], 0.0
    for exchange in exchanges:
        if _broke_off(exchange):
            broken.append(exchange)
        elif exchange.status == 200 and exchange.path in ROUTES:
            last_alive = max(last_alive, exchange.started)
    met = min((each.ended for each in broken if each.response.startswith(LOSSES)), default=float("inf"))
    suspects = (each for each in broken if each.started <= met and each.ended >= min(last_alive, met))
    return sorted(suspects, key=lambda each: each.started)


def _broke_off(exchange: Exchange) -> bool:
    if exchange.status is None:
        return exchange.response != HUNG_UP
    return exchange.status >= 500 or (bool(exchange.request.get("stream")) and 'data: {"error"' in exchange.response)
