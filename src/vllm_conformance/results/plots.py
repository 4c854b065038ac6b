"""The reference pass's figures, laid out for `templates/plot.html`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

from vllm_conformance.results.report import Report

Point = tuple[float, float]

# The frame, inside a picture of 320 by 250.
LEFT, RIGHT, TOP, BOTTOM = 50, 306, 10, 210


@dataclass(frozen=True)
class Axis:
    label: str
    ticks: list[float]
    start: float
    end: float

    def place(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    """Without data, the reason."""
    axes: tuple[Axis, Axis] | None = None
    series: dict[str, list[Point]] = field(default_factory=dict)
    scatter: bool = False
    """Two values of each thing, which would agree on the diagonal."""
    dots: bool = False
    """No line joins the points."""


def plots(report: Report) -> list[Plot]:
    return [_logprobs(report), _positions(report), _routing(report)]


def _logprobs(report: Report) -> Plot:
    title = "Server against reference logprobs"
    points = _finite([(again, served) for served, again in report.reference.get("logprob_pairs", [])])
    if not points:
        return Plot(title, _why_none(report, "logprob_pairs", "no sampled token came with a logprob"))
    ticks = round_ticks([value for point in points for value in point])
    caption = f"{len(points)} sampled tokens, among them those that differ most. On the diagonal the two agree."
    return Plot(title, caption, _axes("reference", ticks, "server", ticks), {"token": points}, scatter=True)


def _positions(report: Report) -> Plot:
    title = "Error by position"
    bins = report.reference.get("error_by_position", [])
    series = {
        name: _finite([((each["first"] + each["last"]) / 2, each[name]) for each in bins])
        for name in ("mean", "largest")
    }
    if not any(series.values()):
        return Plot(title, _why_none(report, "error_by_position", "no token was scored"))
    caption = f"{sum(each['tokens'] for each in bins)} prompt and output tokens, in bins."
    return Plot(title, caption, from_zero("position in the sequence", "gap in nats", series), series)


def _routing(report: Report) -> Plot:
    title = "Routing agreement by layer"
    overlaps = report.reference.get("routing_overlap_by_layer", {})
    if not (points := _finite([(int(layer), 100 * share) for layer, share in overlaps.items()])):
        return Plot(title, _why_none(report, "rollouts", "no expert routing was replayed, as with a dense model"))
    across, up = round_ticks([x for x, _ in points], least_step=1), round_ticks([95, 100, *(y for _, y in points)])
    caption = "The share of the server's experts that the reference's router picks too."
    return Plot(title, caption, _axes("layer", across, "% of experts", up), {"agreement": points})


def _why_none(report: Report, key: str, otherwise: str) -> str:
    if not report.reference:
        return "No plot: the run had no reference pass."
    if key not in report.reference:
        return "No plot: this report lacks the data; vllm-conformance score RUN adds it."
    return f"No plot: {otherwise}."


def _finite(points: list[Point]) -> list[Point]:
    return [point for point in points if all(map(math.isfinite, point))]


def from_zero(x_label: str, y_label: str, series: dict[str, list[Point]]) -> tuple[Axis, Axis]:
    """For a size against a count."""
    across, up = zip((0, 0), *chain.from_iterable(series.values()), strict=True)
    return _axes(x_label, round_ticks(across, least_step=1), y_label, round_ticks(up))


def _axes(x_label: str, across: list[float], y_label: str, up: list[float]) -> tuple[Axis, Axis]:
    return Axis(x_label, across, LEFT, RIGHT), Axis(y_label, up, BOTTOM, TOP)


def round_ticks(values: Sequence[float], least_step: float = 1e-6) -> list[float]:
    """A few round numbers that span the values."""
    rough = max((max(values) - min(values)) / 6, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next((factor * power for factor in (1, 2, 5) if factor * power >= rough), 10 * power)
    first = math.floor(min(values) / step)
    return [number * step for number in range(first, max(math.ceil(max(values) / step), first + 1) + 1)]
