"""A trend as one screen of a terminal."""

from collections import Counter
from pathlib import Path

from vllm_conformance.results.harm import HARMS
from vllm_conformance.results.terminal.layout import Room, paragraphs
from vllm_conformance.results.text import for_a_log
from vllm_conformance.results.trend import wording
from vllm_conformance.results.trend.series import Series
from vllm_conformance.results.trend.trend import Trend
from vllm_conformance.results.words import counted

_MOST_FAULTS, _MOST_SERIES, _MOST_LEFT_OUT = 5, 8, 4


def trend_screen(trend: Trend, folder: Path, room: Room) -> list[str]:
    body = _one(trend.series[0], room) if len(trend.series) == 1 else _several(trend.series, room)
    end = [*_left_out(trend, room), for_a_log(f"Results:  {folder / 'report.html'}")]
    return paragraphs(room.headed(trend.state.upper(), trend.sentence), body, end)


def _one(series: Series, room: Room) -> list[str]:
    lines = room.labelled("Runs", f"{series.name}: {wording.span(series)}", 2)
    (_, shown, _), *folded = wording.fault_lists(series)
    for each in shown[:_MOST_FAULTS]:
        tags = ", ".join([*filter(None, [each.fault.harm and HARMS[each.fault.harm]]), *wording.standing(each)])
        what = f"{each.fault.headline}{wording.breaks(each)}" + f" ({tags})" * bool(tags)
        lines += room.headed(each.status.capitalize(), f"{what}. {wording.record(each, series)}", 3)
    rest = [counted(len(shown) - _MOST_FAULTS, "more fault")] * (len(shown) > _MOST_FAULTS)
    rest += [f"{title[0].lower()}{title[1:]}: {len(found)}" for title, found, _ in folded if found]
    facts = {
        "Also": "; ".join(rest),
        "Problem" if series.latest.problem else "Note": wording.shortfall(series),
        "Gap": wording.gap(series),
        "Changed": " ".join(wording.change(each, series) for each in reversed(series.changes)),
    }
    return lines + [line for label, words in facts.items() if words for line in room.labelled(label, words, 2)]


def _several(every: list[Series], room: Room) -> list[str]:
    lines = []
    for series in every[:_MOST_SERIES]:
        told = f"{series.name}, {counted(len(series.nights), 'run')}. {wording.sentence([series])}"
        lines += room.headed(series.state.upper(), told, 1 if series.state == "pass" else 2)
    rest = Counter(each.state for each in every[_MOST_SERIES:])
    return lines + [f"More series: {', '.join(f'{count} {state}' for state, count in rest.items())}"] * bool(rest)


def _left_out(trend: Trend, room: Room) -> list[str]:
    """A damaged folder is named in full. The others are counted by their reason."""
    damaged, lines = trend.damaged, []
    for each in damaged[:_MOST_LEFT_OUT]:
        lines += room.labelled("Damaged", str(each))
    if len(damaged) > _MOST_LEFT_OUT:
        lines += room.labelled("Damaged", f"{len(damaged) - _MOST_LEFT_OUT} more, which the page names")
    alike: dict[str, list[Path]] = {}
    for each in (each for each in trend.left_out if not each.damaged):
        alike.setdefault(each.reason, []).append(each.path)
    told = [f"{paths[0]}{f' and {len(paths) - 1} more' * (len(paths) > 1)} ({why})" for why, paths in alike.items()]
    return lines + (room.labelled("Left out", "; ".join(told), _MOST_LEFT_OUT) if told else [])
