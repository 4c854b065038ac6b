"""What changed between two runs on the same model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_conformance.contract.target import Target
from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging import shapes
from vllm_conformance.judging.compare_audits import compare_audits
from vllm_conformance.judging.field_changes import tie_to_clients
from vllm_conformance.judging.known_faults import affects, faults
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.judging.waivers import waiver_for
from vllm_conformance.results.caveats import caveats
from vllm_conformance.results.changes import Change, Changes
from vllm_conformance.results.report import (
    RELOAD,
    Breach,
    ClauseResult,
    ClientResult,
    Finding,
    Report,
    client_id,
    is_client,
)
from vllm_conformance.results.text import depth, difference, nothing_checked
from vllm_conformance.wire.request import ROUTES

_DECIDED_BY_OPTIONS = ("deep", "own_traffic", "checkpoints", "odd_updates", "bad_updates", "reload_proof")


@dataclass
class _Fault:
    """A known fault in all its clauses, or else one subject in one clause."""

    key: str
    clauses: list[ClauseResult]
    finding: Finding | None

    @property
    def known(self) -> bool:
        return bool(self.finding and self.finding.known_fault)

    def change(self, how: str = "") -> Change:
        said = self.key
        if self.finding and self.finding.known_fault:
            said = f"{self.key}: {self.finding.known_fault.title}"
        elif self.finding and self.finding.subject == self.key:
            said = difference(self.finding)
        return Change(", ".join(clause.id for clause in self.clauses), how + said, fault=self.key)


def require_same_model(run: StoredRun, target: Target, model: dict[str, str | None]) -> None:
    """`target` and `model` are those of the other run."""
    old, cause = run.model, None
    if run.target.is_audit != target.is_audit:
        kinds = ["a run against a server", "an audit of saved rollouts"]
        cause = f"{kinds[run.target.is_audit]}, and the other is {kinds[target.is_audit]}"
        raise ConformanceError(f"The runs cannot be compared: {run.folder.path} is {cause}. Give two of a kind.")
    if target.is_audit:  # Training changes the weights at every step, so any checkpoint of the model will do.
        if len({(each.model_type, each.vocab_size) for each in (run.target.model, target.model) if each}) > 1:
            cause = f"another model: {old['source']}, not a checkpoint of {model['source']}"
    elif old and model:
        if old["source"] != model["source"]:
            cause = f"another model: {old['source']}, not {model['source']}"
        elif old["revision"] and model["revision"] and old["revision"] != model["revision"]:
            cause = f"another revision of the model: {old['revision']}, not {model['revision']}"
    elif run.target.served_name != target.served_name:
        cause = f"another model: {run.target.served_name}, not {target.served_name} (if it is the same, give --model)"
    if cause is None and run.target.text_ids != target.text_ids:
        cause = "a model with another tokenizer"
    if cause:
        raise ConformanceError(f"The runs cannot be compared: {run.folder.path} checked {cause}.")


def compare(before: StoredRun, after: StoredRun, clients: Sequence[tuple[ClientResult, ClientResult]]) -> Changes:
    require_same_model(before, after.target, after.model)
    changes = Changes(before.label, after.label)
    for side, report in (("first", before.report), ("second", after.report)):
        gaps = [f"{clause.id} could not be checked." for clause in report.clauses if report.leaves_a_gap(clause)]
        if problems := report.problems or gaps or nothing_checked(report):
            changes.problems.append(f"The {side} run is not whole: {problems[0]}")
    if after.report.audit:
        compare_audits(before.report, after.report, changes)
        return changes
    if not after.report.interrupted:  # What an interruption kept from being checked, the server has not lost.
        _compare_coverage(before, after, changes)
    _compare_faults(before, after, changes)
    changes.fields = list(shapes.reply_changes(before.surface.replies, after.surface.replies))
    changes.fields += shapes.listed_changes(before.surface.request_fields, after.surface.request_fields)
    changes.fields.sort(key=lambda change: change.how.startswith("added"))  # What can break a caller comes first.
    changes.fields = tie_to_clients(changes.fields, [new for _, new in clients])
    for old, new in clients:
        _compare_client(old, new, before.target, after.report, changes)
    changes.flags = shapes.listed_changes(before.surface.flags, after.surface.flags)
    changes.settings, changes.drift = shapes.setting_changes(before, after), shapes.drift(before, after)
    changes.regressed += shapes.moved_logprobs(before, after)
    changes.notes += _left_out(before.report, after.report, clients)
    if not (before.surface.flags and after.surface.flags):
        changes.notes.append("Server flags were not compared: a run lists them only for a server that it starts.")
    if not (before.surface.request_fields and after.surface.request_fields):
        changes.notes.append("Request fields were not compared: a run has no list of them from /openapi.json.")
    if changes.drift is None:
        changes.notes.append("Logprobs were not compared: the runs have no scores of the same text and kind.")
    return changes


def _left_out(before: Report, after: Report, clients: Sequence[tuple[ClientResult, ClientResult]]) -> list[str]:
    """What a reader might take "nothing got worse" to cover."""
    notes = [f"In the second run, {text}." for text in caveats(after)]
    old, new = (report.settings.get("weights") for report in (before, after))
    if old and new and old != new:
        notes.append("The model's files changed between the runs, so a difference may be theirs and not the server's.")
    if before.depth and after.depth and _went_unlike_depths(before, after):
        notes.append(
            f"The first run went up to {depth(before)}, and the second up to {depth(after)}. "
            "A fault that only the deeper one found may be on both servers."
        )
    counted = {client.name for _, client in clients if client.named}
    for name in (client.name for client in before.clients if client.named and client.name not in counted):
        notes.append(f"Only the first run named the client {name}, so it does not count. Give it with --client.")
    failed = {clause.id for clause in before.clauses if clause.outcome == "fail" and not is_client(clause.id)}
    if still := [clause.id for clause in after.clauses if clause.outcome == "fail" and clause.id in failed]:
        notes.append(f"These fail in both runs: {', '.join(still)}.")
    return notes


def _went_unlike_depths(before: Report, after: Report) -> bool:
    """By their profiles, or because a slower server got shorter rollouts."""
    quick = {"deep" in report.server.get("absent_features", ()) for report in (before, after)}
    sizes = [[report.depth.get(key, 0) for report in (before, after)] for key in ("longest_output", "longest_context")]
    return False in quick and (True in quick or any(min(pair) < 0.9 * max(pair) for pair in sizes))


def _clauses(run: StoredRun) -> dict[str, ClauseResult]:
    return {name: each for name, each in run.report.with_guards(run.target.absent).items() if not is_client(name)}


def _compare_coverage(before: StoredRun, after: StoredRun, changes: Changes) -> None:
    old, new = _clauses(before), _clauses(after)
    lost, gained, withheld = defaultdict(list), defaultdict(list), defaultdict(list)
    for name in {**old, **new}:
        was, now = old.get(name), new.get(name)
        if was and was.faults and now and before.is_cleared_by(now):
            continue  # Its faults are listed as gone.
        if was and was.checked and not (now and now.checked):
            if now and now.outcome == "not-applicable" and _is_our_own_doing(now, before, after):
                withheld[now.reason].append(name)
            else:
                lost[f"{now.outcome}: {now.reason}" if now else "not in the second run"].append(name)
        elif now and now.checked and not (was and was.checked):
            gained[now.outcome].append(name)
    changes.notes += [f"Only the first run checked {', '.join(names)}: {why}." for why, names in withheld.items()]
    changes.lost += [Change(", ".join(names), how) for how, names in lost.items()]
    changes.gained += [Change(", ".join(names), how) for how, names in gained.items()]


def _is_our_own_doing(clause: ClauseResult, before: StoredRun, after: StoredRun) -> bool:
    """Whether the clause no longer applies because of the suite or its options, and not because the server changed."""
    if clause.reason and clause.reason in map(after.target.absent.get, _DECIDED_BY_OPTIONS):
        return True
    if clause.id == "lifecycle.sleep":  # The first edition let it pass on a sleep that offloaded nothing.
        return "offload" in after.target.absent and before.lacked("offload")
    return clause.id == RELOAD and "weight_reload" in after.target.absent


def _faults(run: StoredRun) -> dict[tuple[str, str], _Fault]:
    report = run.report
    known = {finding.key: finding for finding in report.findings if finding.known_fault}
    found: dict[tuple[str, str], _Fault] = {}
    for clause in _clauses(run).values():
        for key in clause.faults:
            unknown = [finding for finding in report.findings_of(clause.id) if not finding.known_fault]
            finding = known.get(key) or min(unknown, key=lambda each: each.key != key, default=None)
            found.setdefault(("" if key in known else clause.id, key), _Fault(key, [], finding)).clauses.append(clause)
    return found


def _compare_faults(before: StoredRun, after: StoredRun, changes: Changes) -> None:
    old, new = _faults(before), _faults(after)
    was, now = _clauses(before), _clauses(after)
    for fault in (each for name, each in new.items() if name not in old):
        outcomes = [_outcome(was, clause.id) for clause in fault.clauses]
        if fault.known and not {"pass", "known"} & set(outcomes):
            continue  # It is newly checked, or it failed before without being recognised.
        if _comes_and_goes(fault.key, before.target):
            changes.intermittent.append(fault.change())
        elif all(waiver_for(clause, fault.key, after.report) for clause in fault.clauses):
            changes.waived.append(fault.change())
        else:
            changes.regressed.append(fault.change(f"{outcomes[0]} -> {'known' if fault.known else 'fail'}; "))
    for name in old.keys() & new.keys():
        if routes := _spread(old[name], new[name], after.report):
            changes.regressed.append(new[name].change(f"now on {' and '.join(routes)} too; "))
    rechecked = {name for name, clause in now.items() if clause.checked or before.is_cleared_by(clause)}
    newly_failing = {clause for clause, key in new if clause and (clause, key) not in old}
    for fault in (each for name, each in old.items() if name not in new):
        checked = [clause.id in rechecked for clause in fault.clauses]
        if not any(checked) or any(clause.id in newly_failing for clause in fault.clauses):
            continue
        if _comes_and_goes(fault.key, after.target):
            changes.intermittent.append(fault.change())
        elif fault.finding and after.has_sent(fault.finding) and all(checked):
            changes.fixed.append(fault.change())
        else:
            changes.unconfirmed.append(fault.change())


def _outcome(clauses: dict[str, ClauseResult], name: str) -> str:
    return clauses[name].outcome if name in clauses else "not-run"


def _spread(old: _Fault, new: _Fault, report: Report) -> list[str]:
    """The further routes that an uncatalogued fault has reached. The catalogue bounds a known one's."""
    (was, *_), (now, *_) = old.clauses, new.clauses
    if new.known or not was.faults[old.key] or waiver_for(now, new.key, report):
        return []
    return [ROUTES[path] for path in now.faults[new.key] if path in ROUTES and path not in was.faults[old.key]]


def _comes_and_goes(key: str, other: Target) -> bool:
    """The other server has this fault too, and its run happened not to meet it."""
    listed = faults().get(key, {})
    return bool(listed.get("intermittent")) and affects(listed, other)


def new_breaches(old: ClientResult, new: ClientResult, old_target: Target, report: Report) -> list[Breach]:
    earlier = {breach.assumption for breach in old.breaches}
    by_chance = {
        clause.id for clause in report.clauses if all(_comes_and_goes(key, old_target) for key in clause.faults)
    }
    return [each for each in new.breaches if each.assumption not in earlier and each.clause not in by_chance]


def _compare_client(old: ClientResult, new: ClientResult, old_target: Target, report: Report, changes: Changes) -> None:
    what, fresh = f"{new.name} ({new.version})", new_breaches(old, new, old_target, report)
    clause = next((each for each in report.clauses if each.id == client_id(new.name)), None)
    for breach in fresh:
        waived = clause and waiver_for(clause, breach.assumption, report)
        section = changes.other_clients if not new.named else changes.waived if waived else changes.broken_clients
        section.append(Change(what, str(breach), fault=breach.assumption))
    if not new.named:
        return
    earlier = {breach.assumption for breach in old.breaches}
    changes.fixed += [Change(what, f"this holds again: {text}") for text in new.held if text in earlier]
    changes.notes += [f"{what} is broken on both: {each}" for each in new.breaches if each not in fresh]
    changes.notes += [f"{new.name}: {text}" for text in new.notes]
    if new.status == "unchecked":
        changes.problems.append(f"{what} could not be checked in full: {new.unchecked[0]}")
    elif new.unchecked:
        changes.notes.append(f"{new.name}: not checked: {'; '.join(new.unchecked)}")
