"""A report as the last screen of a run."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_conformance.results import figures
from vllm_conformance.results.audit import facts
from vllm_conformance.results.audit.answer import answer
from vllm_conformance.results.caveats import caveats
from vllm_conformance.results.cells import Cell, combined_verdict
from vllm_conformance.results.changes import Changes
from vllm_conformance.results.report import ClientResult, Report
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
    lines = [""]
    for finding in report.findings:
        lines.append(f"{finding.outcome.upper()} {finding.clause}")
        lines += [f"  {line}" for line in (*explanation(finding), *(shown.curl for shown in finding.exchanges))]
        lines.append("")
    lines += [line for client in report.clients if client.named for line in _client(client)]
    lines += _unchecked(report)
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
        lines += ["", *changes_screen(report.changes), ""]
    lines.append(f"Results:  {folder}")
    lines += [f"Problem:  {problem}" for problem in report.problems]
    counts = ", ".join(f"{count} {outcome}" for outcome, count in report.outcomes.most_common())
    note = "".join(f"; {text.lower().removesuffix('.')}" for text in nothing_checked(report))
    if report.outcomes["known"]:
        note += "; --strict counts known faults" if report.strict else "; --strict would fail on known faults"
    if excused := sum(bool(clause.excused) for clause in report.clauses):
        note += f"; {excused} waived or as in the baseline"
    verdict = f"Verdict:  {report.verdict.upper()} ({counts}{note}) in {report.seconds:.0f} s"
    lines.append("; ".join([verdict, *caveats(report)]))
    return [for_a_log(line) for line in lines]


def _audit_screen(report: Report, folder: Path) -> list[str]:
    def labelled(label: str, text: object) -> str:
        return f"{label + ':':9} {text}"

    lines = [f"{report.verdict.upper()}: {answer(report)}", ""]
    for finding in facts.weighed(report):
        lines.append(f"{'EXCUSED' if finding.excused else finding.outcome.upper()} {facts.title(finding)}")
        lines += [*(f"  {labelled(*each)}" for each in facts.of_finding(finding)), ""]
    if report.changes:
        lines += [*changes_screen(report.changes), ""]
    lines += [labelled("Problem", each) for each in report.problems]
    lines += [labelled(*each) for each in facts.of_the_audit(report)]
    for metrics in report.audit["metrics"]:
        lines.append(labelled("Metrics", facts.metrics_heading(metrics)))
        lines += [f"  {trainer + ':':12} {values}" for trainer, values in facts.metrics_lines(metrics)]
    for needed in (True, False):
        if groups := [f"{', '.join(ids)} ({reason})" for gap, reason, ids in not_checked(report) if gap == needed]:
            lines.append(labelled("Not checked, though needed" if needed else "Not checked", "; ".join(groups)))
    lines += [*_waivers(report), *(labelled("Note", each) for each in report.notes), labelled("Results", folder)]
    counts = ", ".join(f"{count} {outcome}" for outcome, count in report.outcomes.most_common())
    lines.append(labelled("Verdict", f"{report.verdict.upper()} (clauses: {counts}) in {report.seconds:.0f} s"))
    return [for_a_log(line) for line in lines]


def changes_screen(changes: Changes) -> list[str]:
    """The answer comes first, since that is what a reader of a long CI log looks for."""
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
    return [*changes_screen(report.changes), *map(for_a_log, lines)]


def matrix_screen(cells: Sequence[Cell], folder: Path) -> list[str]:
    lines = [f"{cell.outcome.upper():11}{cell.label}: {cell.reason}" for cell in cells]
    return [*map(for_a_log, ["", *lines, f"Results:  {folder}"]), f"Verdict:  {combined_verdict(cells).upper()}"]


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
    wording = {
        "applied": "holds until {}",
        "expired": "EXPIRED after {}, so its finding counts",
        "unneeded": "is no longer needed: this run did not find it",
    }
    shown = (waiver for waiver in report.waivers if waiver.status in wording)
    return [f"Waiver:   {each.accepts} {wording[each.status].format(each.expires)} ({each.reason})" for each in shown]


def _unchecked(report: Report) -> list[str]:
    groups: dict[str, list[str]] = defaultdict(list)
    for clause in report.clauses:
        if clause.outcome in ("not-applicable", "not-run"):
            required = " but required" if clause.outcome == "not-applicable" and clause.required else ""
            groups[f"{clause.outcome.upper()}{required}: {clause.reason}"].append(clause.id)
    return [line for heading, ids in groups.items() for line in (heading, f"  {', '.join(ids)}", "")]


def _server(server: dict[str, Any]) -> list[str]:
    if server.get("frontend") == "megatron":
        return [f"Server:   Megatron at {server['url']}, with replies of the shape {server['dialect']['flavour']}"]
    return [
        f"Server:   vLLM {server['version'] or '(no version)'} at {server['url']}, serving {server['served_name']}",
        f"Logprobs: {figures.logprobs_mode(server)}",
    ]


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
    return ["Mean |d| from transformers, by the checkpoint or adapter that was due:", *lines, ""]
