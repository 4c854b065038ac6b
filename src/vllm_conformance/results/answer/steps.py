"""What to do next."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from vllm_conformance.results.answer.faults import Fault
from vllm_conformance.results.answer.unchecked import Unchecked
from vllm_conformance.results.report import Report, is_client
from vllm_conformance.results.words import as_a_sentence, listed

_MOST_ADVICE = 2


def next_steps(report: Report, faults: Sequence[Fault], open_questions: Sequence[Unchecked]) -> list[str]:
    counting = [each for each in faults if each.standing == "counts" and not each.is_a_loss]
    if report.verdict == "fail":
        steps = [*_stay(report), *_advice(counting), *_lost_coverage(report), *_commands(counting, report)]
    elif report.verdict == "incomplete":
        steps = list(_to_complete(report, faults, open_questions))
    else:
        steps = _advice([each for each in faults if each.standing == "excused" and not each.is_waived])
        steps += [each.caution for each in report.clients if each.named and each.caution][:1]
        steps = steps or list(_after_a_pass(report, faults))
    return list(dict.fromkeys([*steps, *_expired(report)]))


def _advice(faults: Sequence[Fault]) -> list[str]:
    """With several faults, each step names the clauses that it is about."""
    about: dict[str, list[str]] = defaultdict(list)
    for fault in faults:
        about[fault.advice].append(fault.clauses[0])
    steps = [f"For {listed(names)}: " * (len(faults) > 1) + advice for advice, names in about.items()]
    return steps[:_MOST_ADVICE]


def _stay(report: Report) -> Iterator[str]:
    changes = report.changes
    if report.settings.get("upgrade") and changes and changes.verdict == "fail" and changes.before != changes.after:
        yield f"Stay on {changes.before} for now."


def _lost_coverage(report: Report) -> Iterator[str]:
    if report.changes and report.changes.lost:
        given = "options and fields" if report.audit else "options and server flags"
        yield f"Give both runs the same {given}, so that the second can check all that the first did."


def _commands(faults: Sequence[Fault], report: Report) -> Iterator[str]:
    settings = report.settings
    if report.audit or not (faults and faults[0].clauses and (folder := settings.get("folder"))):
        return
    fault = faults[0]
    if report.strict and not settings.get("replay") and (known := fault.findings and fault.findings[0].known_fault):
        yield f"To accept a known fault for a time, list it in the file of --waivers, as `fault: {known.id}`."
        return
    server = ["--vllm", settings["vllm"]] if settings.get("vllm") else ["--url", settings.get("url") or "URL"]
    suites = [word for path in settings.get("suites", ()) for word in ("--suite", path)]
    clause = next((each for each in fault.clauses if not is_client(each)), fault.clauses[0])
    command = shlex.join(["vllm-conformance", "replay", folder, clause, *server, *suites])
    yield f"To see whether a change to the server mends it, send the failing requests again: `{command}`"


def _to_complete(report: Report, faults: Sequence[Fault], open_questions: Sequence[Unchecked]) -> Iterator[str]:
    yield from (each.advice for each in faults if each.is_a_loss)
    if report.problems or (report.changes and report.changes.problems):
        yield "Mend that problem and run again. Until then, take this run neither for a pass nor for a failure."
    elif needed := next((each for each in open_questions if each.needed), None):
        yield f"Run again so that this can be checked: {needed.topic}. {as_a_sentence(needed.reason)}"
    else:
        yield "Run again with clauses that apply to this server: `vllm-conformance clauses`"


def _after_a_pass(report: Report, faults: Sequence[Fault]) -> Iterator[str]:
    silent = [each for each in faults if each.standing == "known" and each.harm == "silent"]
    named = any(each.named for each in report.clients)
    if silent and not named:
        yield (
            f"Of the known faults, {len(silent)} can silently give wrong data. See whether your requests would meet "
            f"{'it' if len(silent) == 1 else 'them'}, or name your trainer with --client to have that checked."
        )
    elif not report.audit and not named and not report.settings.get("replay"):
        yield "To learn whether your trainer works with this server, name it with --client."


def _expired(report: Report) -> Iterator[str]:
    for waiver in (each for each in report.waivers if each.status == "expired"):
        yield f"Renew or remove the waiver for {waiver.accepts}, which expired after {waiver.expires}."
