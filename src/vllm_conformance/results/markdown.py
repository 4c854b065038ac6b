"""A report or a comparison as a comment on a pull request."""

import re
from collections.abc import Sequence

from vllm_conformance.results import text
from vllm_conformance.results.audit import facts
from vllm_conformance.results.audit.answer import answer
from vllm_conformance.results.caveats import caveats
from vllm_conformance.results.changes import Changes
from vllm_conformance.results.report import ClientResult, Finding, Report

# GitHub takes 65,536 characters. A comment has at most 19 lists, which keeps it under 60,000.
_LONGEST_LIST = 2500
_LONGEST_TEXT = 400
_LONGEST_ANSWER = 1000
_MOST_AUDIT_FINDINGS = 5


def report_markdown(report: Report) -> str:
    blocks = _of_an_audit(report) if report.audit else _of_a_run(report)
    waivers = [
        f"**{waiver.status}** {_code(waiver.accepts)}, until {_code(waiver.expires)}: {_code(waiver.reason)}"
        for waiver in text.weighed_waivers(report)
    ]
    unchecked = [
        f"{'**needed**' if gap else 'not applicable'} ({len(ids)}): {_code(reason)}"
        for gap, reason, ids in text.not_checked(report)
    ]
    if only := report.settings.get("only"):
        also = " that no named client relies on" if report.clients and report.edition > 1 else ""
        unchecked.insert(0, f"every clause outside {_code(', '.join(only), 150)}{also}")
    blocks += _list("### Waivers", waivers) + _list("### Not checked", unchecked)
    names = {"suite": "suite_version", "seed": "seed", "command": "command"}
    known = [f"{name} {_code(report.settings[key])}" for name, key in names.items() if key in report.settings]
    requests = [] if report.audit else [f"{report.requests} requests"]
    return "\n\n".join([*blocks, " · ".join([*requests, *known])]) + "\n"


def _of_a_run(report: Report) -> list[str]:
    blocks = [f"## {report.verdict.upper()}: {_code(text.subject(report))}"]
    blocks[0] += "".join(f"; {_code(caveat)}" for caveat in caveats(report))
    blocks += _list("", [*text.reasons(report), *(f"Problem: {_code(problem)}" for problem in report.problems)])
    if reached := text.depth(report):
        blocks.append(f"Depth: up to {reached}.")
    blocks += _since_the_baseline(report)
    blocks += _list("### Clients", [line for client in text.weighed_clients(report) for line in _client(client)])
    return blocks + _list("### Findings", [_finding(*each) for each in text.weighed_findings(report)])


def _of_an_audit(report: Report) -> list[str]:
    def labelled(lines: Sequence[facts.Fact]) -> list[str]:
        return [f"{label}: {_code(words, 700)}" for label, words in lines]

    blocks = [f"## {report.verdict.upper()}: {_code(answer(report), _LONGEST_ANSWER)}"]
    blocks += _list("", labelled([*(("Problem", each) for each in report.problems), *facts.of_the_audit(report)]))
    for finding in (findings := facts.weighed(report))[:_MOST_AUDIT_FINDINGS]:
        heading = f"### {'Excused' if finding.excused else 'Finding'}: {_code(facts.title(finding), 150)}"
        blocks += _list(heading, labelled(facts.of_finding(finding)))
    rest = [f"{_code(facts.title(each), 150)}: {_code(each.cause)}" for each in findings[_MOST_AUDIT_FINDINGS:]]
    metrics = []
    for each in report.audit["metrics"]:
        metrics.append(f"**{_code(facts.metrics_heading(each))}**")
        metrics += [f"{_code(trainer)}: {_code(values)}" for trainer, values in facts.metrics_lines(each)]
    blocks += _list("### Other findings", rest) + _since_the_baseline(report) + _list("### Metrics", metrics)
    return blocks + _list("### Notes", list(map(_code, report.notes)))


def _since_the_baseline(report: Report) -> list[str]:
    if not (changes := report.changes):
        return []
    return [f"### Changes from {_code(changes.before)} to {_code(changes.after)}", *_changes(changes)]


def changes_markdown(changes: Changes) -> str:
    heading = f"## {changes.verdict.upper()}: from {_code(changes.before)} to {_code(changes.after)}"
    return "\n\n".join([heading, *_changes(changes)]) + "\n"


def _changes(changes: Changes) -> list[str]:
    blocks = [f"{changes.headline.capitalize()}.", *_list("#### Problems", list(map(_code, changes.problems)))]
    for section in changes.sections:
        blocks += _list(f"#### {section.title}", [f"{_code(each.what)}: {_code(each.how)}" for each in section.changes])
    if changes.drift:
        blocks.append(f"Logprob drift: {changes.drift}.")
    return blocks + _list("#### Notes", list(map(_code, changes.notes)))


def _client(client: ClientResult) -> list[str]:
    name = _code(f"{client.name} {client.version}")
    if not client.named:
        return [f"{client.status} (not named): {name}"]
    breaches = [
        f"{name} **{'raises' if each.breaks == 'raises' else 'goes on silently with wrong data'}**: "
        f"{_code(each.effect)}. It assumes {_code(each.assumption)}; observed {_code(each.observed)}"
        for each in client.breaches
    ]
    gaps = f" (assumptions not checked: {len(client.unchecked)})" if client.unchecked else ""
    return [f"**{client.status}**: {name}{gaps}", *breaches, *(f"{name}: {_code(each)}" for each in client.notes)]


def _finding(finding: Finding, excuse: str | None) -> str:
    fault = f" (fault {_code(finding.known_fault.id)})" if finding.known_fault else ""
    excused = f", excused: {_code(excuse)}" if excuse else ""
    return f"**{finding.outcome}** {_code(finding.clause)}{fault}: {_code(text.difference(finding), 200)}{excused}"


def _list(heading: str, items: Sequence[str]) -> list[str]:
    lines: list[str] = []
    for item in items:
        if sum(map(len, lines)) + len(item) > _LONGEST_LIST:
            lines.append(f"- and {len(items) - len(lines)} more in the HTML report\n")
            break
        lines.append(f"- {item}\n")
    return [block for block in (heading, "".join(lines).rstrip()) if block] if lines else []


def _code(value: object, longest: int = _LONGEST_TEXT) -> str:
    """A code span is the one place where GitHub makes no mention, link or emoji: backslashes do not stop those."""
    # Renderers limit the length of a fence, so long runs of backticks are spelled out.
    shown = re.sub("`{8,}", lambda run: r"\x60" * len(run[0]), text.printable(str(value)[: longest + 1]))
    shown = shown if len(shown) <= longest else f"{shown[: longest - 1]}…"
    if "`" not in shown:
        return f"`{shown or ' '}`"
    fence = "`" * (1 + max(map(len, re.findall("`+", shown))))
    return f"{fence} {shown} {fence}"
