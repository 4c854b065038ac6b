"""The screens with -v. Nothing is wrapped, so that they can be searched."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_conformance.results import figures
from vllm_conformance.results.answer import Answer, answer_of, answer_of_changes, answer_of_matrix
from vllm_conformance.results.audit import facts
from vllm_conformance.results.caveats import caveats
from vllm_conformance.results.cells import Cell, combined_verdict
from vllm_conformance.results.changes import Changes
from vllm_conformance.results.harm import HARMS
from vllm_conformance.results.report import ClientResult, Finding, Report
from vllm_conformance.results.terminal import wording
from vllm_conformance.results.text import (
    depth,
    explanation,
    for_a_log,
    limits_used,
    not_checked,
    nothing_checked,
    policy_gaps,
)

_MOST_CHANGES = 30
_MOST_FLAGS = 8


def last_screen(report: Report, folder: Path) -> list[str]:
    if report.audit:
        return _audit_screen(report, folder)
    answer = answer_of(report)
    lines = _head(answer)
    for fault in answer.faults:
        lines += [line for finding in fault.findings for line in _finding(finding)]
        told = [fault.harm and f"Harm: {HARMS[fault.harm]}.", fault.excuse and f"Excused: {fault.excuse}", fault.advice]
        lines += [*(f"  {text}" for text in told if text), ""] if fault.findings else []
    among_faults = [finding for fault in answer.faults for finding in fault.findings]
    lines += [line for each in report.findings if each not in among_faults for line in (*_finding(each), "")]
    lines += [line for client in report.clients if client.named for line in _client(client)]
    lines += _unchecked(report, answer)
    if report.reference:
        lines += _mismatch(report.reference) + _policies(report.reference)
    if report.server:
        lines += _server(report.server)
    if used := limits_used(report.clauses):
        lines.append(f"Limits:   the clauses that hold used at most {used}")
    if report.drift:
        lines.append(f"Drift:    fields that no schema lists: {', '.join(report.drift)}")
    if report.coverage:
        lines.append(f"Covered:  {report.coverage['summary']}")
    if reached := depth(report):
        lines.append(f"Depth:    up to {reached}")
    if others := [f"{client.name} {client.status}" for client in report.clients if not client.named]:
        lines.append(f"Clients:  {', '.join(others)} (only those named with --client count)")
    lines += _waivers(report)
    lines += [f"Note:     {text}" for text in report.notes]
    if report.changes:
        lines += ["", *_changes(report.changes), ""]
    lines.append(f"Results:  {folder}")
    lines += [f"Problem:  {problem}" for problem in report.problems]
    note = "".join(f"; {text.lower().removesuffix('.')}" for text in nothing_checked(report))
    if report.outcomes["known"]:
        note += "; --strict counts known faults" if report.strict else "; --strict would fail on known faults"
    if excused := sum(bool(clause.excused) for clause in report.clauses):
        note += f"; {excused} waived or as in the baseline"
    verdict = f"Verdict:  {report.verdict.upper()} ({wording.counts(report)}{note}) in {report.seconds:.0f} s"
    lines.append("; ".join([verdict, *caveats(report)]))
    return [for_a_log(line) for line in lines]


def _audit_screen(report: Report, folder: Path) -> list[str]:
    def labelled(label: str, text: object) -> str:
        return f"{label + ':':9} {text}"

    lines = [f"{report.verdict.upper()}: {answer_of(report).sentence}", ""]
    for finding in facts.weighed(report):
        lines.append(f"{'EXCUSED' if finding.excused else finding.outcome.upper()} {facts.title(finding)}")
        lines += [*(f"  {labelled(*each)}" for each in facts.of_finding(finding)), ""]
    if report.changes:
        lines += [*_changes(report.changes), ""]
    lines += [labelled("Problem", each) for each in report.problems]
    lines += [labelled(*each) for each in facts.of_the_audit(report)]
    for metrics in report.audit["metrics"]:
        lines.append(labelled("Metrics", facts.metrics_heading(metrics)))
        lines += [f"  {trainer + ':':12} {values}" for trainer, values in facts.metrics_lines(metrics)]
    for needed in (True, False):
        if groups := [f"{', '.join(ids)} ({reason})" for gap, reason, ids in not_checked(report) if gap == needed]:
            lines.append(labelled("Not checked, though needed" if needed else "Not checked", "; ".join(groups)))
    lines += [*_waivers(report), *(labelled("Note", each) for each in report.notes), labelled("Results", folder)]
    counts = f"clauses: {wording.counts(report)}"
    lines.append(labelled("Verdict", f"{report.verdict.upper()} ({counts}) in {report.seconds:.0f} s"))
    return [for_a_log(line) for line in lines]


def changes_screen(changes: Changes) -> list[str]:
    return [*map(for_a_log, _head(answer_of_changes(changes))), *_changes(changes)]


def _changes(changes: Changes) -> list[str]:
    lines = [f"{changes.before} -> {changes.after}: {changes.verdict.upper()} ({changes.headline})"]
    lines += [f"Problem:  {problem}" for problem in changes.problems]
    for section in changes.sections:
        shown = section.changes[: _MOST_FLAGS if section.changes is changes.flags else _MOST_CHANGES]
        lines += ["", section.title.upper() if section.fails else section.title]
        lines += [f"  {change.what}: {change.how}" for change in shown]
        if hidden := len(section.changes) - len(shown):
            lines.append(f"  and {hidden} more, which the HTML and JSON reports list")
    if changes.drift:
        lines += ["", f"Logprobs of the same tokens moved by {changes.drift}."]
    return [for_a_log(line) for line in (*lines, *(f"Note:     {text}" for text in changes.notes))]


def upgrade_screen(report: Report, folder: Path) -> list[str]:
    assert report.changes
    lines = [*_waivers(report), *(f"Note:     {text}" for text in report.notes), f"Results:  {folder}"]
    if report.strict and (red := [clause.id for clause in report.clauses if report.is_red(clause)]):
        lines.append(f"Strict:   not waived, new or not: {', '.join(red)}")
    lines.append("; ".join([f"Verdict:  {report.verdict.upper()}", *caveats(report)]))
    return [*map(for_a_log, _head(answer_of(report))), *_changes(report.changes), *map(for_a_log, lines)]


def matrix_screen(cells: Sequence[Cell], folder: Path) -> list[str]:
    lines = [f"{cell.outcome.upper():11}{cell.label}: {cell.reason}" for cell in cells]
    ending = [f"Results:  {folder}", f"Verdict:  {combined_verdict(cells).upper()}"]
    return [for_a_log(line) for line in (*_head(answer_of_matrix(cells)), *lines, *ending)]


def _head(answer: Answer) -> list[str]:
    return [f"{answer.verdict.upper()}: {answer.sentence}", *(f"Next:     {step}" for step in answer.next_steps), ""]


def _finding(finding: Finding) -> list[str]:
    details = (*explanation(finding), *(shown.curl for shown in finding.exchanges))
    return [f"{finding.outcome.upper()} {finding.clause}", *(f"  {line}" for line in details)]


def _client(client: ClientResult) -> list[str]:
    return [
        f"CLIENT {client.name} ({client.version}): {client.status}; {len(client.held)} assumptions hold"
        + (f", {len(client.unchecked)} not checked" if client.unchecked else ""),
        *(f"  {breach}" for breach in client.breaches),
        *(f"  Not checked: {text}" for text in client.unchecked),
        *(f"  Note: {text}" for text in client.notes),
        "",
    ]


def _waivers(report: Report) -> list[str]:
    return [f"Waiver:   {wording.waiver(each)}" for each in report.waivers if each.status in wording.WAIVERS]


def _unchecked(report: Report, answer: Answer) -> list[str]:
    recorded = {clause.id: clause.reason for clause in report.clauses}
    lines = []
    for heading, groups in (wording.OPEN, answer.could_not_check), (wording.aside(report), answer.does_not_concern):
        lines += [f"{heading}:"] * bool(groups)
        for each in groups:
            reasons = dict.fromkeys(filter(None, map(recorded.get, each.clauses)))
            lines.append(f"  {wording.unchecked(each)}")
            lines += [f"    {reason}" for reason in reasons if reason not in each.reason]
            lines += [f"    {', '.join(each.clauses)}"] * bool(each.clauses)
        lines += [""] * bool(groups)
    return lines


def _server(server: dict[str, Any]) -> list[str]:
    mode = figures.logprobs_mode(server)
    return [f"Server:   {wording.server(server)}", *([f"Logprobs: {mode}"] if mode else [])]


def _mismatch(reference: dict[str, Any]) -> list[str]:
    if not (table := figures.mismatch_table(reference)):
        return []
    lines = [f"{table.title}:", f"  {'':30}{''.join(f'{name:>18}' for name in table.columns)}   trainers' thresholds"]
    for row in table.rows:
        values = "".join(f"{each!s:>18}" for each in row.figures)
        lines.append(f"  {row.label:30}{values}   {table.mark(row) or row.thresholds}".rstrip())
    return [*lines, f"  {figures.logprob_gap(reference)}", ""]


def _policies(reference: dict[str, Any]) -> list[str]:
    if not (rows := policy_gaps(reference)):
        return []
    width = max(len(name) for name, *_ in rows)
    table = [("", "tokens", "from it", "from the nearest other"), *rows]
    lines = (f"  {name:{width}}{tokens:>9}{own:>10}{other:>25}".rstrip() for name, tokens, own, other in table)
    return ["Mean gap from transformers, by the checkpoint or adapter that was due:", *lines, ""]
