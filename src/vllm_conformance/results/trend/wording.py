"""The words of a trend, which its views share. Backticks mark code."""

import re
from collections.abc import Iterator, Sequence

from vllm_conformance.results.age import day_and_distance
from vllm_conformance.results.harm import gravity
from vllm_conformance.results.trend.history import CLEAN, SETTLED, History
from vllm_conformance.results.trend.series import Series, SetupChange
from vllm_conformance.results.words import as_a_sentence, counted

_LONGEST_HEADLINE = 160


def sentence(every: Sequence[Series], damaged: int = 0) -> str:
    """`every` has the series in most trouble first. That one is told, and the others are counted."""
    told, *others = every
    if others and told.state == "pass":
        days = sorted({f"{each.latest.started:%Y-%m-%d}" for each in every})
        when = " to ".join(dict.fromkeys([days[0], days[-1]]))
        parts = [f"nothing is broken in what the latest runs of the {len(every)} series checked ({when})"]
        parts[0] += _but_known(every)
        parts += _news(every, None)
    else:
        parts = [*_now(told, named=bool(others)), *_news(every, _worst(told))]
    if troubled := sum(each.state in ("fail", "excused") for each in others):
        parts.append(f"{troubled} other series {'is' if troubled == 1 else 'are'} broken too")
    if unsure := sum(each.state == "incomplete" for each in others):
        parts.append(f"{unsure} other series {'was' if unsure == 1 else 'were'} not checked in full")
    if damaged:
        parts.append(f"{counted(damaged, 'damaged folder')} had to be left out")
    words = "; ".join(parts)
    return f"{words[0].upper()}{words[1:]}."


def _worst(series: Series) -> History | None:
    """Of the faults that are open."""
    found = [each for each in series.faults if each.is_open and not each.is_known]
    return min(found, key=lambda each: (not each.in_latest, each.fault.standing != "counts"), default=None)


def _now(series: Series, named: bool) -> Iterator[str]:
    label, shortfall, worst = series.labels[-1], series.latest.shortfall, _worst(series)
    of = f" of {series.name}" * named
    run = f"the run{of} on {label}" if series.by_release else f"the latest run{of} ({label})"
    if worst and worst.in_latest:
        yield f"in {run}, {_headline(worst)}{breaks(worst)}"
        if len(series.nights) > 1 or worst.status == "lasting":
            yield ", and is ".join(filter(None, [_age(worst, series), excuse(worst)]))
        elif excuse(worst):
            yield f"this is {excuse(worst)}"
        if more := sum(each.in_latest and not each.is_known for each in series.faults) - 1:
            yield f"the run has {counted(more, 'more fault')}"
        if shortfall:
            yield f"{'it' if more else 'the run'} {shortfall}"
    else:
        checked = f"the {counted(series.latest.clauses_checked, 'clause')} that {run} checked"
        yield f"{run} {shortfall}" if shortfall else f"nothing is broken in {checked}{_but_known([series])}"
    unsettled = [each for each in series.faults if each.is_open and not (each.in_latest or each.is_known)]
    if worst in unsettled:
        yield f"a fault that it did not check was still there on {series.labels[worst.last]}: {_headline(worst)}"
    elif unsettled:
        yield f"{counted(len(unsettled), 'earlier fault')} could not be checked again"


def _age(history: History, series: Series) -> str:
    if history.status == "comes and goes":
        return f"this has come and gone since {first_seen(history, series)}"
    if history.status == "lasting":
        return f"this has been so since {since(history, series)}"
    return "this is new" if history.status == "new" else "this was not checked in any earlier run"


def _news(every: Sequence[Series], told: History | None) -> Iterator[str]:
    if all(len(series.nights) == 1 for series in every):
        return
    for status, verbs in (("new", ("is new", "are new")), ("comes and goes", ("comes and goes", "come and go"))):
        found = [(series, each) for series in every for each in series.faults if each.status == status]
        # vLLM's own intermittent faults would fill this place every night.
        found = [pair for pair in found if pair[1] is not told and (status == "new" or not pair[1].is_known)]
        is_told = told is not None and told.status == status
        if found:
            series, first = min(found, key=lambda pair: (pair[1].is_known, gravity(pair[1].fault.harm)))
            count = len({each.fault.shown_by for _, each in found})
            kind = "other " * is_told + "known " * first.is_known + "fault"
            where = f" in {series.name}" * (len(every) > 1)
            yield f"{counted(count, kind)} {verbs[count > 1]}{', the worst' * (count > 1)}{where}: {_headline(first)}"
        elif status == "new" and not is_told and not any(series.latest.shortfall for series in every):
            yield "nothing is new"


def _but_known(every: Sequence[Series]) -> str:
    known = {each.fault.known_fault for series in every for each in series.faults if each.in_latest}
    return f", apart from {counted(len(known), 'known fault')} of vLLM" if known else ""


def _headline(history: History) -> str:
    """The list of faults has it in full."""
    words = history.fault.headline
    if len(words) > _LONGEST_HEADLINE:
        words = re.sub(r" \([^()]*\)$", "", words)
    return words if len(words) <= _LONGEST_HEADLINE else f"{words[: _LONGEST_HEADLINE - 1]}…"


def breaks(history: History) -> str:
    return f", which breaks {' and '.join(history.fault.clients)}" if history.fault.clients else ""


def excuse(history: History) -> str | None:
    if history.fault.standing != "excused":
        return None
    return "excused by a waiver" if history.fault.waived else "excused by the baseline"


def standing(history: History) -> list[str]:
    """Why it does not fail a run."""
    return ["known"] if history.is_known else [*filter(None, [excuse(history) if history.is_open else None])]


def tone(history: History) -> str:
    """A class of the style sheet. No fault is ever green."""
    if history.status == "gone":
        return "gone"
    return "fail" if history.in_latest and history.fault.standing == "counts" else "flaky"


def fault_lists(series: Series) -> list[tuple[str, list[History], bool]]:
    """Each with its title, and whether it is folded. A known fault is news only when it has just come or gone."""
    shown, known, gone = list[History](), list[History](), list[History]()
    for each in series.faults:
        if each.status == "gone" and each.course.count(CLEAN, each.last) >= (2 if each.is_known else SETTLED):
            gone.append(each)
        else:
            (known if each.is_known and each.status not in ("new", "gone") else shown).append(each)
    shown.sort(key=lambda each: (each.status == "gone", each.is_known))
    return [("", shown, False), ("Known faults of vLLM", known, True), ("Gone for some time", gone, True)]


def change(changed: SetupChange, series: Series) -> str:
    return f"On {series.labels[changed.run]} the {changed.what} changed from {changed.before} to {changed.after}."


def shortfall(series: Series) -> str:
    """Why the latest run is not whole, and what its verdict does not cover."""
    said = [*filter(None, [series.latest.problem]), *series.latest.caveats]
    return f"The latest run reports: {' '.join(map(as_a_sentence, said))}" if said else ""


def since(history: History, series: Series) -> str:
    start = series.nights[history.spell_start].started
    if series.by_release or (history.since == start and start.date() == series.latest.started.date()):
        return series.labels[history.spell_start]
    return day_and_distance(history.since, series.latest.started)


def first_seen(history: History, series: Series) -> str:
    if series.by_release or history.first_seen == series.nights[history.first].started:
        return series.labels[history.first]
    return str(history.first_seen.date())


def record(history: History, series: Series) -> str:
    """When and how often it was seen."""
    first, last = first_seen(history, series), series.labels[history.last]
    parts = [f"Seen on {last}" if first == last else f"First seen on {first}, last on {last}"]
    if history.checks > 1:
        parts[0] += f", in {history.seen} of the {history.checks} runs that could check it"
    else:
        parts[0] += ", in the one run here that could check it"
    if history.is_open and not history.in_latest:
        parts.append("No run has checked it since")
    elif history.status == "lasting" and history.since != history.first_seen:
        parts.append(f"It has been there without a break since {since(history, series)}")
    return ". ".join(parts) + "."


def span(series: Series) -> str:
    runs = counted(len(series.nights), "audit" if series.latest.is_audit else "run")
    first, last = series.labels[0], series.labels[-1]
    return f"{runs}, on {last}" if first == last else f"{runs}, from {first} to {last}"


def gap(series: Series) -> str | None:
    measured = [(series.labels[nth], each.gaps) for nth, each in enumerate(series.nights) if "gap" in each.gaps]
    if not measured:
        return None
    label, latest = measured[-1]
    words = f"The logprob gap to transformers was {latest['gap']:.2g} on {label}"
    if "rounding" in latest:
        words += f", and rounding explains {latest['rounding']:.2g}"
    when, most = max(reversed(measured), key=lambda pair: pair[1]["gap"])
    if f"{most['gap']:.2g}" != f"{latest['gap']:.2g}":
        words += f". The largest was {most['gap']:.2g}, on {when}"
    return f"{words}."
