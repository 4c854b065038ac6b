"""What changed between two audits. Their rollouts differ, and as a rule their checkpoints do too."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from vllm_conformance.judging.waivers import waiver_for
from vllm_conformance.results.audit.answer import share, why
from vllm_conformance.results.changes import Change, Changes
from vllm_conformance.results.report import Finding, Report

_MUCH_MORE, _STANDARD_ERRORS = 1.5, 3.3
"""An old fault counts again once its share of the rollouts has grown by half, and by more than chance."""


def compare_audits(before: Report, after: Report, changes: Changes) -> None:
    _compare_findings(before, after, changes)
    _compare_coverage(before, after, changes)
    changes.notes += _differences(before, after)


def excuse_findings(report: Report, baseline: Report | None) -> None:
    """One clause may have a finding that is excused beside one that is not. It needs all of them excused."""
    for finding in report.findings:
        finding.excused = _waived(finding, report)
        if not finding.excused and baseline and (old := _same(finding, baseline)) and not _has_spread(old, finding):
            finding.excused = "as in the baseline"
    for clause in (each for each in report.clauses if each.faults):
        excuses = [each.excused or "" for each in report.findings_of(clause.id) if report.fails(each.outcome)]
        clause.excused = "; ".join(dict.fromkeys(excuses)) if excuses and all(excuses) else None


def _waived(finding: Finding, report: Report) -> str | None:
    """A waiver for its own clause covers the others that it breaks."""
    waivers = (waiver_for(each, finding.key, report) for each in report.clauses if each.id == finding.clause)
    return next((f"waived: {each.reason}" for each in waivers if each), None)


def _same(finding: Finding, other: Report) -> Finding | None:
    """Which of the clauses that a fault breaks tells it depends on the rollouts, so the clause does not name it."""
    return next((each for each in other.findings if (each.cause, each.key) == (finding.cause, finding.key)), None)


def _has_spread(old: Finding, new: Finding) -> bool:
    """To a much larger share of the rollouts, and by more than chance."""
    (were, of), (are, among) = ((len(each.rollouts), max(each.judged, len(each.rollouts), 1)) for each in (old, new))
    pooled = (were + are) / (of + among)
    error = math.sqrt(pooled * (1 - pooled) * (1 / of + 1 / among))
    return are / among > max(_MUCH_MORE * were / of, were / of + _STANDARD_ERRORS * error)


def _name(finding: Finding) -> str:
    among = f" in {share(finding)}" if finding.rollouts else ""
    return f"{finding.cause or finding.subject}{among}"


def _compare_findings(before: Report, after: Report, changes: Changes) -> None:
    gone = [each for each in before.findings if not _same(each, after)]
    replaced = []
    for new in after.findings:
        if (old := _same(new, before)) and not _has_spread(old, new):
            changes.notes.append(f"Still at fault in {new.clause}: it was {_name(old)}, and is {_name(new)}.")
            continue
        # A new fault can hide an old one in the same clause, so that one is not called fixed.
        earlier = [old] if old else [each for each in gone if each.clause == new.clause]
        replaced += earlier
        how = f"was {' and '.join(map(_name, earlier))}, is now" if earlier else "new:"
        section = changes.waived if _waived(new, after) else changes.regressed
        section.append(Change(new.clause, f"{how} {_name(new)}: {why(new)}"))
    checked = {each.id: sum(each.checks.values()) for each in after.clauses if each.checked}
    for old in (each for each in gone if each not in replaced and each.clause in checked):
        changes.fixed.append(Change(old.clause, f"was {_name(old)}, is now in none of {checked[old.clause]:,}"))


def _compare_coverage(before: Report, after: Report, changes: Changes) -> None:
    """A condition that few rollouts meet, such as reaching `max_tokens`, comes and goes by chance."""
    was, now = ({each.id: each for each in report.clauses} for report in (before, after))
    lost = defaultdict(list)
    for name, old in was.items():
        if old.checked and not (name in now and now[name].checked):
            reason = now[name].reason if name in now else "it is not in the second audit"
            if old.faults or old.required or 2 * sum(old.checks.values()) >= before.audit["rollouts"]["sampled"]:
                lost[reason].append(name)
            else:
                changes.notes.append(f"Only the first audit checked {name}: {reason}.")
    changes.lost += [Change(", ".join(names), str(reason)) for reason, names in lost.items()]
    if gained := [
        name for name, new in now.items() if new.outcome == "pass" and not (name in was and was[name].checked)
    ]:
        changes.gained.append(Change(", ".join(gained), "pass"))


def _differences(before: Report, after: Report) -> Iterator[str]:
    old, new = _stated(before), _stated(after)
    yield from (f"{name} was {old[name]}, and is {new[name]}." for name in old if old[name] != new[name])
    for side in ("engine", "trainer"):
        first, second = (report.audit.get("gap", {}).get(side) for report in (before, after))
        if first is not None and second is not None:
            yield f"The {side}'s mean gap from transformers was {first:.2g}, and is {second:.2g}."
    for which, counts in (("first", before.audit["rollouts"]), ("second", after.audit["rollouts"])):
        if counts["sampled"] < counts["read"]:
            yield f"The {which} audit scored only {counts['sampled']:,} of its {counts['read']:,} rollouts."


def _stated(report: Report) -> dict[str, Any]:
    return {
        "--model": ", ".join(report.audit["models"]),
        "The logprobs mode": report.audit["logprobs_mode"]["mode"],
        "--sampling": report.settings.get("sampling") or "not given",
        "--precision": report.audit["reference"].get("rounding", {}).get("precision"),
        "--noise": report.server["tolerance"]["noise"],
    }
