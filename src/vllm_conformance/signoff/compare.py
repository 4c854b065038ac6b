"""What changed between two runs on the same model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_conformance.errors import ConformanceError
from vllm_conformance.fault_catalogue import affects, faults
from vllm_conformance.results.changes import Change, Changes
from vllm_conformance.results.report import GUARDS, ClauseResult, ClientResult, Finding, Report, client_id, is_client
from vllm_conformance.results.text import difference
from vllm_conformance.signoff import shapes
from vllm_conformance.signoff.stored_run import StoredRun
from vllm_conformance.target import Target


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
        return Change(", ".join(clause.id for clause in self.clauses), how + said)


def require_same_model(run: StoredRun, target: Target, model: dict[str, str | None]) -> None:
    """`target` and `model` are those of the other run."""
    old, cause = run.model, None
    if old and model:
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
        if problems := report.problems or gaps or (["No clause was checked."] if report.checked_nothing else []):
            changes.problems.append(f"The {side} run is not whole: {problems[0]}")
    _compare_coverage(before.report, after.report, changes)
    _compare_faults(before, after, changes)
    for old, new in clients:
        _compare_client(old, new, after.report, changes)
    changes.fields = list(shapes.reply_changes(before.surface.replies, after.surface.replies))
    changes.fields += shapes.listed_changes(before.surface.request_fields, after.surface.request_fields)
    changes.fields.sort(key=lambda change: change.how.startswith("added"))  # What can break a caller comes first.
    changes.flags = shapes.listed_changes(before.surface.flags, after.surface.flags)
    changes.settings, changes.drift = shapes.setting_changes(before, after), shapes.drift(before, after)
    if not (before.surface.flags and after.surface.flags):
        changes.notes.append("Server flags were not compared: a run lists them only for a server that it starts.")
    if not (before.surface.request_fields and after.surface.request_fields):
        changes.notes.append("Request fields were not compared: a run has no list of them from /openapi.json.")
    if changes.drift is None:
        changes.notes.append("Logprobs were not compared: the runs have no scores of the same text and kind.")
    return changes


def _clauses(report: Report) -> dict[str, ClauseResult]:
    return {clause.id: clause for clause in report.clauses if not is_client(clause.id)}


def _compare_coverage(before: Report, after: Report, changes: Changes) -> None:
    old, new = _clauses(before), _clauses(after)
    lost, gained = defaultdict(list), defaultdict(list)
    for name in {**old, **new}:
        was, now = old.get(name), new.get(name)
        if name in GUARDS and not (was and now):  # It ran all the same, and had nothing to report.
            continue
        if was and was.checked and not (now and now.checked):
            lost[f"{now.outcome}: {now.reason}" if now else "not in the second run"].append(name)
        elif now and now.checked and not (was and was.checked):
            gained[now.outcome].append(name)
    changes.lost += [Change(", ".join(names), how) for how, names in lost.items()]
    changes.gained += [Change(", ".join(names), how) for how, names in gained.items()]


def _faults(report: Report) -> dict[tuple[str, str], _Fault]:
    known = {finding.key: finding for finding in report.findings if finding.known_fault}
    found: dict[tuple[str, str], _Fault] = {}
    for clause in _clauses(report).values():
        for key in clause.faults:
            unknown = [finding for finding in report.findings_of(clause.id) if not finding.known_fault]
            finding = known.get(key) or min(unknown, key=lambda each: each.key != key, default=None)
            found.setdefault(("" if key in known else clause.id, key), _Fault(key, [], finding)).clauses.append(clause)
    return found


def _compare_faults(before: StoredRun, after: StoredRun, changes: Changes) -> None:
    old, new = _faults(before.report), _faults(after.report)
    was, now = _clauses(before.report), _clauses(after.report)
    for fault in (each for name, each in new.items() if name not in old):
        outcomes = [was[clause.id].outcome if clause.id in was else "not-run" for clause in fault.clauses]
        if fault.known and not {"pass", "known"} & set(outcomes):
            continue  # It is newly checked, or it failed before without being recognised.
        if _comes_and_goes(fault, before.target):
            changes.intermittent.append(fault.change())
        elif all(clause.excused for clause in fault.clauses):
            changes.waived.append(fault.change())
        else:
            changes.regressed.append(fault.change(f"{outcomes[0]} -> {'known' if fault.known else 'fail'}; "))
    newly_failing = {clause for clause, key in new if clause and (clause, key) not in old}
    for fault in (each for name, each in old.items() if name not in new):
        later = [now[clause.id] for clause in fault.clauses if clause.id in now]
        if not any(clause.checked for clause in later) or any(clause.id in newly_failing for clause in later):
            continue
        if _comes_and_goes(fault, after.target):
            changes.intermittent.append(fault.change())
        elif fault.finding and after.has_sent(fault.finding) and all(clause.checked for clause in later):
            changes.fixed.append(fault.change())
        else:
            changes.unconfirmed.append(fault.change())


def _comes_and_goes(fault: _Fault, other: Target) -> bool:
    """The other server has this fault too, and its run happened not to meet it."""
    listed = faults().get(fault.key, {}) if fault.known else {}
    return bool(listed.get("intermittent")) and affects(listed, other)


def _compare_client(old: ClientResult, new: ClientResult, report: Report, changes: Changes) -> None:
    what, earlier = f"{new.name} ({new.version})", {breach.assumption for breach in old.breaches}
    fresh = [Change(what, str(breach)) for breach in new.breaches if breach.assumption not in earlier]
    waived = any(clause.excused for clause in report.clauses if clause.id == client_id(new.name))
    (changes.other_clients if not new.named else changes.waived if waived else changes.broken_clients).extend(fresh)
    if not new.named:
        return
    changes.fixed += [Change(what, f"this holds again: {text}") for text in new.held if text in earlier]
    changes.notes += [f"{what} is broken on both: {each}" for each in new.breaches if each.assumption in earlier]
    if new.status == "unchecked":
        changes.problems.append(f"{what} could not be checked in full: {new.unchecked[0]}")
