"""The last steps to a verdict: clients, then waivers, then the baseline."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace

from vllm_conformance.contract.consequences import client_effect
from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.clients.assess import assess
from vllm_conformance.judging.clients.contract import Contract
from vllm_conformance.judging.compare import compare, new_breaches, require_same_model
from vllm_conformance.judging.compare_audits import excuse_findings
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.judging.waivers import apply_waivers, waiver_for
from vllm_conformance.results.age import hand_on
from vllm_conformance.results.answer import answer_of
from vllm_conformance.results.changes import Changes
from vllm_conformance.results.harm import gravity
from vllm_conformance.results.report import (
    AS_IN_THE_BASELINE,
    EDITION,
    ClauseResult,
    ClientResult,
    Outcome,
    Report,
    client_id,
)

_OUTCOMES: dict[str, Outcome] = {"works": "pass", "broken": "fail", "unchecked": "not-run"}
_KL_NOT_MEASURED = (
    "--max-kl was given, but no rollout was compared with the reference. That takes --model, a --reference that is not "
    "off and the clause reference.sampled; `vllm-conformance score RUN` makes the comparison later."
)


def conclude(run: StoredRun, baseline: StoredRun | None) -> None:
    report, contracts = run.report, run.contracts
    _require_the_kl(report)
    kept = _judged_as_stored(run)
    report.clients = _assess(run, contracts.named, contracts.others, kept)
    for client in report.clients:
        _settle_clause(client, report)
    apply_waivers(report)
    if report.audit:
        report.changes = compare(baseline, run, []) if baseline else None
        excuse_findings(report, baseline.report if baseline else None)
        if baseline:
            hand_on(baseline.report, report)
    elif baseline:
        earlier = _assess(baseline, contracts.named, contracts.others, kept)
        report.changes = compare(baseline, run, list(zip(earlier, report.clients, strict=True)))
        hand_on(baseline.report, report, also_had=_broken(earlier))
        if not report.strict:  # Whatever is new fails the changes, and so the run.
            _excuse_what_the_baseline_had(report, baseline, earlier)
    tell_changes(report)


def diff(before: StoredRun, after: StoredRun, clients: Sequence[Contract]) -> Changes:
    """The clients that the second run named count too, and so do its waivers."""
    require_same_model(before, after.target, after.model)
    if clients and after.report.audit:
        raise ConformanceError("An audit checks no client's contract, so leave out --client.")
    stored, given = after.contracts, {contract.name for contract in clients}
    named = [*clients, *(each for each in stored.named if each.name not in given)]
    others = [each for each in stored.others if each.name not in given]
    apply_waivers(after.report)
    kept = _judged_as_stored(after)
    old, new = (_assess(run, named, others, kept) for run in (before, after))
    changes = compare(before, after, list(zip(old, new, strict=True)))
    tell_changes(_as_if_on_a_baseline(after, before, changes, old, new))
    return changes


def _as_if_on_a_baseline(
    run: StoredRun, baseline: StoredRun, changes: Changes, old: Sequence[ClientResult], new: Sequence[ClientResult]
) -> Report:
    """The report that the run would have had. Only the changes decide a diff, so it is not strict."""
    report = replace(deepcopy(run.report), strict=False, clients=list(new), changes=changes)
    earlier, later = baseline.target.release, run.target.release
    report.settings |= {
        "diff": True,
        "upgrade": bool(earlier and later and later > earlier and not report.audit),
        "only": report.settings.get("only") or baseline.report.settings.get("only"),
        "replay": None,
        "folder": str(run.folder.path),
    }
    if report.audit:
        excuse_findings(report, baseline.report)
        hand_on(baseline.report, report)
        return report
    listed = {clause.id for clause in report.clauses}
    named = [client_id(client.name) for client in new if client.named]
    report.clauses += [ClauseResult(name, "", "pass") for name in named if name not in listed]
    for client in new:
        _settle_clause(client, report)
    apply_waivers(report)
    hand_on(baseline.report, report, also_had=_broken(old))
    _excuse_what_the_baseline_had(report, baseline, old)
    return report


def _broken(clients: Sequence[ClientResult]) -> dict[str, list[str]]:
    return {client_id(client.name): [each.assumption for each in client.breaches] for client in clients}


def tell_changes(report: Report) -> None:
    """Gives its changes the answer, since they are also shown and stored without the report."""
    if report.changes:
        answer = answer_of(report)
        report.changes.answer, report.changes.next_steps = answer.sentence, answer.next_steps


def _require_the_kl(report: Report) -> None:
    report.problems = [problem for problem in report.problems if problem != _KL_NOT_MEASURED]
    judged = any(clause.id == "reference.sampled" and clause.checked for clause in report.clauses)
    if report.settings.get("max_kl") and not report.audit and not (judged and report.reference.get("rollouts")):
        report.problems.append(_KL_NOT_MEASURED)


def _judged_as_stored(run: StoredRun) -> set[str]:
    """The clients of an earlier edition. Both sides of a comparison get the second's rules, or those would differ."""
    return {client.name for client in run.report.clients} if run.report.edition < EDITION else set()


def _assess(
    run: StoredRun, named: Sequence[Contract], others: Sequence[Contract], kept: set[str]
) -> list[ClientResult]:
    return assess([*named, *others], {each.name for each in named}, run.folder, run.report, run.target, kept)


def _settle_clause(client: ClientResult, report: Report) -> None:
    """Its clause saw only its own calls, and it also breaks with the clauses that it relies on."""
    for clause in report.clauses:
        if clause.id == client_id(client.name) and clause.outcome != "not-applicable":
            clause.outcome = _OUTCOMES[client.status]
            clause.faults = {breach.assumption: [] for breach in client.breaches}
            clause.see = [breach.clause for breach in client.breaches if breach.clause]
            clause.reason = None if client.status == "works" else str([*client.breaches, *client.unchecked][0])
            if client.breaches:
                worst = min((breach.harm for breach in client.breaches), key=gravity)
                clause.harm, clause.effect = worst, client_effect(client.name, worst)


def _excuse_what_the_baseline_had(report: Report, baseline: StoredRun, clients: Sequence[ClientResult]) -> None:
    had = {clause.id: set(clause.faults) for clause in baseline.report.clauses}
    for old, new in zip(clients, report.clients, strict=True):
        fresh = new_breaches(old, new, baseline.target, report)
        had[client_id(new.name)] = {breach.assumption for breach in new.breaches if breach not in fresh}
    known = {finding.key for finding in report.findings if finding.known_fault}
    for clause in report.clauses:
        unexplained = clause.faults.keys() - had.get(clause.id, set()) - known
        if (
            clause.outcome == "fail"
            and not clause.excused
            and all(waiver_for(clause, key, report) for key in unexplained)
        ):
            clause.excused = AS_IN_THE_BASELINE
