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
    known = fault.findings[0].known_fault if fault.findings else None
    # A waiver for the fault would not accept that it breaks a client.
    if known and (report.strict or not report.changes) and not (settings.get("replay") or fault.breaches):
        yield f"To accept a known fault for a time, list it in the file of --waivers, as `fault: {known.id}`."
        return
    given = [(name, settings.get(name)) for name in ("vllm", "url", "max_kl")]
    given += [("suite", path) for path in settings.get("suites", ())]
    options = [word for name, value in given if value for word in (f"--{name.replace('_', '-')}", str(value))]
    clause = next((each for each in fault.clauses if not is_client(each)), fault.clauses[0])
    command = shlex.join(["vllm-conformance", "replay", folder, clause, *options, *settings.get("replay_options", ())])
    yield f"To try the failing requests again, after a change to the server: `{command}`"


def _to_complete(report: Report, faults: Sequence[Fault], open_questions: Sequence[Unchecked]) -> Iterator[str]:
    yield from (each.advice for each in faults if each.is_a_loss)
    if not report.problems and (needed := next((each for each in open_questions if each.needed), None)):
        yield f"Run again so that this can be checked: {needed.topic}. {as_a_sentence(needed.reason)}"
    elif report.problems or (report.changes and report.changes.problems):
        yield "Fix that problem and run again. Until then, take this run neither for a pass nor for a failure."
    else:
        yield "Run again with clauses that apply to this server: `vllm-conformance clauses`"


def _after_a_pass(report: Report, faults: Sequence[Fault]) -> Iterator[str]:
    if report.audit or report.settings.get("replay") or any(each.named for each in report.clients):
        return
    if silent := [each for each in faults if each.standing == "known" and each.harm == "silent"]:
        yield (
            f"Of the known faults, {len(silent)} can silently give wrong data. See whether your requests would meet "
            f"{'it' if len(silent) == 1 else 'them'}, or name your trainer with --client to have that checked."
        )
    else:
        yield "To learn whether your trainer works with this server, name it with --client."


def _expired(report: Report) -> Iterator[str]:
    for waiver in (each for each in report.waivers if each.status == "expired"):
        yield f"Renew or remove the waiver for {waiver.accepts}, which expired after {waiver.expires}."
