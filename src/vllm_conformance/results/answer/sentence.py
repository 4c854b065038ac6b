"""The one sentence: what to do, and the gravest reason for it."""

import re
from collections.abc import Iterator, Sequence

from vllm_conformance.results.answer.faults import Fault
from vllm_conformance.results.answer.unchecked import Unchecked
from vllm_conformance.results.audit.answer import answer as of_an_audit
from vllm_conformance.results.audit.answer import why
from vllm_conformance.results.caveats import caveats
from vllm_conformance.results.changes import Changes
from vllm_conformance.results.report import Report
from vllm_conformance.results.words import as_a_sentence, clipped, counted, first_sentence, listed

_LONGEST_PART = 220
"""A server's own words may be of any length."""
_DETAILS = r" \([^()]*\d[^()]*\)"


def sentence(report: Report, faults: Sequence[Fault], open_questions: Sequence[Unchecked]) -> str:
    if report.audit:
        return of_an_audit(report)
    real = [each for each in faults if not each.is_a_loss]
    if report.verdict == "fail":
        parts = [*_failure(report, [each for each in real if each.standing == "counts"], open_questions)]
    elif report.verdict == "incomplete":
        job = "do not upgrade yet" if report.settings.get("upgrade") else "there is no answer"
        parts = [f"{job}, because the run is incomplete: {_what_is_missing(report, open_questions)}"]
    else:
        parts = [_success(report, real)]
        parts += [f"{'however, ' * (nth == 0)}{each}" for nth, each in enumerate(_reservations(report))]
    return as_a_sentence("; ".join(parts))


def _failure(report: Report, counting: Sequence[Fault], open_questions: Sequence[Unchecked]) -> Iterator[str]:
    losses = list(_other_changes(report.changes, told=bool(counting))) if report.changes else []
    if _is_a_bad_upgrade(report):  # --strict also counts what the first server has, which is no reason to stay on it.
        counting = sorted(counting, key=lambda each: each.age is not None)
    is_mild = bool(counting) and all(each.harm == "cosmetic" for each in counting)
    # One fault often keeps other clauses from being judged, which only matters if it is no reason to stop.
    is_open = bool(report.problems) or (is_mild and any(each.needed for each in open_questions))
    if counting:
        first, *others = counting
        yield f"{_order(report, first, cosmetic=is_mild and not (losses or is_open))}: {_story(first)}"
        if others:
            kinds = " cosmetic" * all(each.harm == "cosmetic" for each in others)
            yield f"there {'is' if len(others) == 1 else 'are'} {counted(len(others), f'more{kinds} fault')}"
        yield from (f"also, {each}" for each in losses[:1])
    else:
        red = [each.id for each in report.clauses if report.is_red(each)]
        yield f"{_order(report)}: {losses[0] if losses else f'the server breaks {listed(red)}'}"
    if is_open:
        yield f"also, the run is incomplete: {_what_is_missing(report, open_questions)}"


def _is_a_bad_upgrade(report: Report) -> bool:
    """With --strict an upgrade can fail though nothing got worse."""
    return bool(report.settings.get("upgrade")) and (report.changes is None or report.changes.verdict == "fail")


def _order(report: Report, worst: Fault | None = None, cosmetic: bool = False) -> str:
    settings = report.settings
    if settings.get("replay"):  # It need not be the fault that the stored run had.
        return "the replayed requests show a fault on this server"
    if _is_a_bad_upgrade(report):
        return "the upgrade brings only cosmetic harm" if cosmetic else "do not upgrade"
    if report.strict:
        return "do not sign off yet" + ", though the harm is only cosmetic" * cosmetic
    if report.changes:
        earlier = "the first" if settings.get("diff") else "its baseline"
        return f"this run is worse than {earlier}" + ", though only cosmetically" * cosmetic
    if cosmetic:
        return "this server fails, but only cosmetically"
    return "do not train on this server" if worst and worst.harm == "silent" else "do not rely on this server"


def _story(fault: Fault, still: str = "") -> str:
    """The named clients that it breaks, and then what the server does."""
    what = clipped(fault.headline, _LONGEST_PART)
    finding = next(iter(fault.findings), None)
    if (
        finding
        and finding.likely_cause
        and not finding.known_fault
        and not finding.likely_cause.startswith("nothing fits")
    ):
        what += f" (most likely, {clipped(re.sub(_DETAILS, '', why(finding)), _LONGEST_PART)})"
    if not fault.breaches:
        return f"{what}{', as before' * bool(still)}"
    fate = fault.breaches[0][1].fate
    return f"{listed(name for name, each in fault.breaches if each.fate == fate)} would {still}{fate}, because {what}"


def _other_changes(changes: Changes, told: bool) -> Iterator[str]:
    """What fails a comparison and is no fault of the second run. Runs of 0.1.0 do not tie a change to its fault."""
    for change in (each for each in changes.regressed if not (told and (each.fault or " -> " in each.how))):
        yield clipped(f"{change.what} got worse ({change.how})", _LONGEST_PART)
    for change in () if told else changes.broken_clients:
        yield clipped(f"{change.what} breaks ({change.how})", _LONGEST_PART)
    if lost := [name for change in changes.lost for name in change.what.split(", ")]:
        reason = changes.lost[0].how.split(": ", 1)[-1]
        what = listed(lost) if len(lost) < 3 else f"{len(lost)} clauses, such as {lost[0]},"
        yield f"{what} can no longer be checked ({clipped(reason, _LONGEST_PART)})"


def _problem(report: Report) -> str:
    problems = report.problems or (report.changes.problems if report.changes else [])
    return clipped(first_sentence(problems[0]), _LONGEST_PART)


def _what_is_missing(report: Report, open_questions: Sequence[Unchecked]) -> str:
    needed = [each.topic for each in open_questions if each.needed]
    if report.problems or (not needed and report.changes and report.changes.problems):
        return _problem(report)
    if needed:
        return f"{listed(needed, 2)} could not be checked"
    return "none of the clauses that were asked for applies to this server"


def _success(report: Report, faults: Sequence[Fault]) -> str:
    lasting = [each for each in faults if each.standing == "excused" and (each.breaches or not each.is_waived)]
    if lasting:
        first, more = lasting[0], len(lasting) - 1
        start = _nothing_worse(report, report.changes) if report.changes else "every failure is waived"
        is_new = report.changes is not None and first.is_waived and not first.age
        since = "; ".join(filter(None, ["waived" * first.is_waived, first.age]))
        others = f"; {counted(more, 'other fault')} also remain{'s' * (more == 1)}" * bool(more)
        return f"{start}, but {_story(first, '' if is_new else 'still ')}{f' ({since})' * bool(since)}{others}"
    clients = [each.name for each in report.clients if each.named and each.status == "works"]
    works = f", and {listed(clients)} work{'s' * (len(clients) == 1)} with it" if clients else ""
    return f"{_all_is_well(report)}{works}{_remaining(faults)}"


def _all_is_well(report: Report) -> str:
    """Only a run that was not narrowed down clears an upgrade or a sign-off."""
    settings, changes, chooser = report.settings, report.changes, _chooser(report)
    if settings.get("replay"):
        return "the replayed requests show no fault on this server"
    if changes and settings.get("upgrade"):
        between = f" from {changes.before} to {changes.after}" * (changes.before != changes.after)
        if chooser:
            return _nothing_worse(report, changes, between)
        return f"you can upgrade{between}: {_nothing_worse(report, changes)}"
    if changes:
        return _nothing_worse(report, changes, f" since the {'first run' if settings.get('diff') else 'baseline'}")
    passes = f"this server passes {counted(report.outcomes['pass'], 'check')}"
    if chooser:
        return f"{passes} out of those that {chooser} chose"
    return f"you can sign off: {passes}" if report.strict else passes


def _chooser(report: Report) -> str | None:
    return "--only" if report.settings.get("only") else "pytest" if report.settings.get("deselected") else None


def _nothing_worse(report: Report, changes: Changes, since: str = "") -> str:
    scope = f" in what {chooser} chose" if (chooser := _chooser(report)) else ""
    return f"nothing got worse{since}{scope}" + " except what is waived" * bool(changes.waived)


def _remaining(faults: Sequence[Fault]) -> str:
    known, waived = (sum(each.standing == standing for each in faults) for standing in ("known", "excused"))
    parts = [known and f"{counted(known, 'known fault')} of vLLM", waived and counted(waived, "waived fault")]
    told = listed(each for each in parts if each)
    return f"; {told} remain{'s' * (known + waived == 1)}" if told else ""


def _reservations(report: Report) -> Iterator[str]:
    """What a pass does not cover, though it sounds as if it did."""
    if report.changes and (broken := report.changes.other_clients):
        names = listed(each.what.partition(" (")[0] for each in broken)
        yield f"{names} would now break, which counts only with --client"
    yield from (each.partition(": ")[0] for each in caveats(report))
