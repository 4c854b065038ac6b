"""A report, a comparison or a matrix as a comment on a pull request."""

from collections.abc import Sequence

from vllm_conformance.results import figures, outline, text
from vllm_conformance.results.answer import Answer, answer_of
from vllm_conformance.results.answer.faults import Fault
from vllm_conformance.results.answer.unchecked import Unchecked
from vllm_conformance.results.audit import facts
from vllm_conformance.results.cells import Cell
from vllm_conformance.results.changes import Change, Changes
from vllm_conformance.results.comment import Block, Bullets, code, comment, prose
from vllm_conformance.results.report import ClientResult, Report

_MOST_IN_FULL = 5
_LONGEST_SENTENCE = 2000


def report_markdown(report: Report) -> str:
    answer, changes = answer_of(report), report.changes
    about = prose(facts.subject(report) if report.audit else text.subject(report))
    about += f", against {prose(changes.before)}" if changes else ""
    problems = [*report.problems, *(changes.problems if changes else ())]
    blocks = _answer(answer, about, problems, "this audit" if report.audit else "this server")
    blocks += [_of_the_audit(report) if report.audit else _of_the_run(report), *_faults(answer, report)]
    if changes:
        blocks += [f"### What changed from {prose(changes.before)} to {prose(changes.after)}"]
        blocks += _changes(outline.without_client_notes(changes, report.clients), answer.faults)
    waivers = [
        f"**{waiver.status}** {code(waiver.accepts)}, until {prose(waiver.expires)}: {prose(waiver.reason)}"
        for waiver in text.weighed_waivers(report)
    ]
    blocks += [
        Bullets("### Known faults of vLLM", [_in_short(each) for each in outline.standing(answer, "known")]),
        Bullets("### Clients", [line for each in text.weighed_clients(report) for line in _client(each, answer)]),
        Bullets("### Waivers", waivers),
        _metrics(report) if report.audit else _figures(report),
        *_reasons(answer),
        Bullets("### Notes", list(map(prose, report.notes))),
    ]
    names = {"suite": "suite_version", "seed": "seed", "command": "command"}
    known = [f"{name} {code(report.settings[key])}" for name, key in names.items() if key in report.settings]
    requests = [] if report.audit else [f"{report.requests} requests"]
    return comment([*blocks, " · ".join([*requests, *known])])


def changes_markdown(changes: Changes) -> str:
    answer, changes = outline.of_a_diff(changes)
    about = f"From {prose(changes.before)} to {prose(changes.after)}"
    return comment([*_answer(answer, about, changes.problems), *_changes(changes), *_reasons(answer)])


def matrix_markdown(cells: Sequence[Cell]) -> str:
    answer, order = outline.of_a_matrix(cells), ["fail", "incomplete", "not-run", "pass"]
    lines = [
        f"**{cell.outcome.upper()}** {code(cell.label)}: {prose(cell.reason, 400)}"
        for cell in sorted(cells, key=lambda cell: order.index(cell.outcome))
    ]
    return comment([*_answer(answer, "", []), Bullets("### Cells", lines)])


def _answer(answer: Answer, about: str, problems: Sequence[str], concern: str = "this server") -> list[Block]:
    excused = [f"{prose(each.headline)} ({prose(each.excuse or '')})" for each in outline.untold_excuses(answer)]
    gaps = [*map(_gap, outline.spelled_out(answer)), *filter(None, [prose(outline.topics(outline.only_named(answer)))])]
    beside = prose(outline.topics(answer.does_not_concern))
    return [
        f"## {answer.verdict.upper()}: {prose(answer.sentence, _LONGEST_SENTENCE)}",
        about,
        Bullets("**What went wrong**", list(map(prose, outline.untold_problems(problems, answer)))),
        Bullets("**What to do next**", [prose(each, _LONGEST_SENTENCE) for each in answer.next_steps]),
        f"**Excused, but still there:** {excused[0]}" + ", and more below" * (len(excused) > 1) if excused else "",
        Bullets("**Could not be checked**", gaps),
        beside and f"**Does not concern {concern}:** {beside}",
    ]


def _gap(gap: Unchecked) -> str:
    return "**needed** " * gap.needed + prose(outline.gap_words(gap))


def _reasons(answer: Answer) -> list[Block]:
    lists = {
        "Why each could not be checked": outline.only_named(answer),
        "What does not apply": answer.does_not_concern,
    }
    return [Bullets(heading, list(map(_gap, groups)), folded=True) for heading, groups in lists.items()]


def _of_the_run(report: Report) -> Block:
    mode, reached = figures.logprobs_mode(report.server), text.depth(report)
    past = figures.past_thresholds(report.reference)
    lines = [
        text.tally(report) + (f" Depth: up to {reached}." if reached else ""),
        mode and f"The server returns {prose(mode)}.",
        prose(figures.logprob_gap(report.reference)),
        past and f"▲ {prose(past)}",
    ]
    return Bullets("**What was measured**", list(filter(None, lines)))


def _of_the_audit(report: Report) -> Block:
    past = figures.audit_past_thresholds(report.audit)
    lines = [*_labelled(facts.of_the_audit(report)), *([f"▲ {prose(past)}"] if past else [])]
    return Bullets("**What was measured**", lines)


def _labelled(lines: Sequence[facts.Fact]) -> list[str]:
    return [f"{label}: {prose(words)}" for label, words in lines]


def _faults(answer: Answer, report: Report) -> list[Block]:
    faults = [each for each in answer.faults if each.standing != "known"]
    blocks = [Bullets(f"### {_title(each)}", _in_full(each, report)) for each in faults[:_MOST_IN_FULL]]
    return [*blocks, Bullets("### Further faults", list(map(_in_short, faults[_MOST_IN_FULL:])))]


def _title(fault: Fault) -> str:
    return f"{outline.fault_label(fault)}: {prose(fault.headline, 400)}"


def _in_full(fault: Fault, report: Report) -> list[str]:
    lines = [f"**Excused:** {prose(fault.excuse)}"] if fault.excuse else []
    lines += [f"It was {prose(fault.age)}."] if fault.age and not fault.excuse else []
    lines += dict.fromkeys(
        f"{prose(name)} **would {breach.fate}**: {prose(breach.effect)}" for name, breach in fault.breaches
    )
    for finding in fault.findings[:1]:
        if report.audit:
            lines += _labelled(facts.of_finding(finding))
        else:
            seen = f"Seen in {len(finding.seen_in)} of {finding.judged} replies"
            lines.append(f"{seen if text.has_a_share(finding) else 'Evidence'}: {code(text.difference(finding))}")
            lines += [f"Likely cause: {prose(finding.likely_cause)}"] if finding.likely_cause else []
    for _, breach in [] if fault.findings else fault.breaches[:1]:
        lines += _labelled(outline.evidence(breach))
    if fault.advice and not report.audit:
        lines.append(f"**What to do:** {prose(fault.advice)}")
    return [*lines, f"Clauses: {_names(fault)}"]


def _in_short(fault: Fault) -> str:
    excuse = f" **Excused:** {prose(fault.excuse)}." if fault.excuse else ""
    broken = "".join(f" It breaks {prose(name)}." for name in dict(fault.breaches))
    return f"{_title(fault)} ({_names(fault)}).{broken}{excuse} {prose(fault.advice)}".rstrip()


def _names(fault: Fault) -> str:
    """What a waiver or `replay` would name."""
    known = dict.fromkeys(each.known_fault.id for each in fault.findings if each.known_fault)
    return "; ".join([code(", ".join(outline.clauses_of(fault))), *(f"fault {code(each)}" for each in known)])


def _changes(changes: Changes, faults: Sequence[Fault] = ()) -> list[Block]:
    def rows(listed: Sequence[Change]) -> list[str]:
        return [f"{code(each.what)}: {prose(each.how, 400)}" for each in listed]

    blocks: list[Block] = [f"{changes.headline.capitalize()}."] if not changes.sections else []
    for each in outline.change_lists(changes, faults):
        told = [f"{code(each.told_names)}: see the faults above"] if each.told else []
        blocks.append(Bullets(f"#### {each.title}", [*rows(each.shown), *told]))
        count = f"{len(each.folded)} more" if each.shown else len(each.folded)
        blocks.append(Bullets(f"{each.title}: {count}", rows(each.folded), folded=True))
    if changes.drift:
        blocks.append(f"The logprobs of the same tokens moved by {changes.drift}.")
    return [*blocks, Bullets("#### Notes", list(map(prose, changes.notes)))]


def _client(client: ClientResult, answer: Answer) -> list[str]:
    name = code(f"{client.name} {client.version}")
    if not client.named:
        return [f"{client.status} (not named, so it does not count): {name}"]
    breaches = [
        f"{name} **would {each.fate}** ({prose(each.effect)}), because {prose(each.why)}"
        for each in outline.untold_breaches(client, answer)
    ]
    told = ", see the faults above" if outline.faults_of(client, answer) else ""
    gaps = f" (assumptions not checked: {len(client.unchecked)})" if client.unchecked else ""
    notes = [f"{name}: {prose(each)}" for each in client.notes]
    return [f"**{client.status}**: {name}{told}{gaps}", *breaches, *notes]


def _figures(report: Report) -> Block:
    if not (table := figures.mismatch_table(report.reference)):
        return ""
    lines = []
    for row in table.rows:
        values = " and ".join(map(str, row.figures))
        lines.append(f"{row.label}: " + (f"**{values} ▲ {table.mark(row)}**" if row.past else values))
    columns = f", with {' and with '.join(table.columns)}" if len(table.columns) > 1 else ""
    return Bullets(f"Logprobs against transformers{columns}", lines, folded=True)


def _metrics(report: Report) -> Block:
    lines = []
    for each in report.audit["metrics"]:
        lines.append(f"They measure {prose(facts.metrics_heading(each))}.")
        lines += [f"{prose(trainer)}: {prose(values)}" for trainer, values in facts.metrics_lines(each)]
    return Bullets("### Trainers' metrics", lines)
