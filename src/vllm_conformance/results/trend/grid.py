"""Clauses by run, laid out for `templates/trend.html`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from vllm_conformance.results.trend.night import Mark
from vllm_conformance.results.trend.series import Series

SIGNS: dict[Mark, tuple[str, str]] = {
    "pass": (".", "passes"),
    "fail": ("X", "fails"),
    "excused": ("E", "fails, but a baseline or a waiver excuses it"),
    "known": ("K", "meets a known fault of vLLM"),
    "not-checked": ("?", "could not be checked"),
    "not-applicable": ("-", "does not concern this server"),
    "absent": (" ", "was not in the run"),
}
"""They are ASCII so that any monospace font gives them one width."""

MOST_WIDE_COLUMNS = 24
_LONGEST_STRETCH = 50
"""The rounding of a font's widths adds up along a stretch."""
_TROUBLE: tuple[Mark, ...] = ("fail", "excused", "known")


@dataclass(frozen=True)
class Stretch:
    """Runs in a row with one mark. A cell for each run would make a year's page ten times as large."""

    mark: Mark
    length: int
    when: str


@dataclass(frozen=True)
class Row:
    clause: str
    stretches: list[Stretch]


@dataclass(frozen=True)
class Grid:
    troubled: list[Row]
    passing: list[Row]
    never_checked: list[str]


def grid_of(series: Series) -> Grid:
    nights = series.nights
    names = sorted({name for night in nights for name in night.marks})
    marks = {name: [night.marks.get(name, "absent") for night in nights] for name in names}
    missed = {name for night in nights for name in night.missed}
    troubled = [name for name in names if name in missed or not set(_TROUBLE).isdisjoint(marks[name])]
    troubled.sort(key=lambda name: _weight(marks[name]))
    quiet = [name for name in names if name not in troubled]

    def rows(chosen: Sequence[str]) -> list[Row]:
        return [Row(name, list(_stretches(marks[name], series.labels))) for name in chosen]

    passing = [name for name in quiet if "pass" in marks[name]]
    return Grid(rows(troubled), rows(passing), [name for name in quiet if name not in passing])


def _weight(marks: Sequence[Mark]) -> tuple[bool, ...]:
    """What fails now, then what ever did, then known faults."""
    return marks[-1] != "fail", marks[-1] != "excused", {"fail", "excused"}.isdisjoint(marks), "known" not in marks


def _stretches(marks: Sequence[Mark], labels: Sequence[str]) -> Iterator[Stretch]:
    longest = 1 if len(marks) <= MOST_WIDE_COLUMNS else _LONGEST_STRETCH
    for (mark, _), alike in groupby(range(len(marks)), key=lambda nth: (marks[nth], nth // longest)):
        runs = list(alike)
        yield Stretch(mark, len(runs), " to ".join(dict.fromkeys([labels[runs[0]], labels[runs[-1]]])))
