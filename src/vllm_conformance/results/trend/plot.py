"""The logprob gap by run, and a fault's course, as shapes for `templates/trend.html`. Places are in percent."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vllm_conformance.results.plots import round_ticks
from vllm_conformance.results.trend.history import CLEAN, SEEN
from vllm_conformance.results.trend.series import Series

LINES = {
    "rounding": "what rounding explains",
    "replayed": "with the server's routing replayed",
    "trainer": "the trainer's gap",
    "gap": "the server's gap",
}
_MOST_LINEAR_RATIO = 20
"""Beyond it, one bad night would flatten all the others."""


@dataclass(frozen=True)
class Line:
    path: str
    """It breaks where a run did not measure."""
    dots: str


@dataclass(frozen=True)
class GapPlot:
    lines: dict[str, Line]
    ticks: dict[str, float]
    is_logarithmic: bool
    unmeasured: int


def across(nth: int, series: Series) -> float:
    return round(100 * (nth + 0.5) / len(series.nights), 2)


def gap_plot(series: Series) -> GapPlot | None:
    if not any("gap" in night.gaps for night in series.nights):
        return None
    values = [value for night in series.nights for value in night.gaps.values()]
    least = min(filter(None, values), default=0)
    is_logarithmic = max(values) > _MOST_LINEAR_RATIO * least > 0
    marks, height = _logarithmic(least, max(values)) if is_logarithmic else _linear(max(values))
    lines = {}
    for name in LINES:
        path = dots = ""
        for nth, night in enumerate(series.nights):
            if name in night.gaps:
                point = f"{across(nth, series):g} {height(night.gaps[name]):.1f}"
                path += ("L" if nth and name in series.nights[nth - 1].gaps else "M") + point
                dots += f"M{point}h0"
        if path:
            lines[name] = Line(path, dots)
    unmeasured = sum("gap" not in night.gaps for night in series.nights)
    return GapPlot(lines, {f"{each:g}": round(height(each), 1) for each in marks}, is_logarithmic, unmeasured)


def _linear(most: float) -> tuple[Sequence[float], Callable[[float], float]]:
    marks = round_ticks([0, most])
    return marks, lambda value: 100 - 100 * value / marks[-1]


def _logarithmic(least: float, most: float) -> tuple[Sequence[float], Callable[[float], float]]:
    low, high = math.floor(math.log10(least)), math.ceil(math.log10(most))
    marks = [float(f"1e{power}") for power in range(low, high + 1, 1 + (high - low) // 7)]
    return marks, lambda value: 100 * (high - (math.log10(value) if value else low)) / (high - low)


def strip(course: str) -> dict[str, str]:
    """In a picture 10 high and 1 wide for each run: a bar where the fault was seen, and a low line where it was not."""
    shapes = {"seen": (SEEN, 0, 10), "clean": (CLEAN, 8, 2)}
    repeat = "+" * (len(course) > 60)  # Few runs get a bar each, so that they can be counted.
    return {
        name: "".join(
            f"M{found.start() + 0.05} {top}h{len(found[0]) - 0.1}v{height}h-{len(found[0]) - 0.1}z"
            for found in re.finditer(re.escape(sign) + repeat, course)
        )
        for name, (sign, top, height) in shapes.items()
    }
