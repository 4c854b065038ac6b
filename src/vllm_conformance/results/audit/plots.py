"""An audit's gap by position and by rollout."""

from vllm_conformance.results.plots import Plot, Point, from_zero
from vllm_conformance.results.report import Report

_GAP = "mean gap in nats"
_NOTHING = "No plot: no logprob was compared."


def audit_plots(report: Report) -> list[Plot]:
    return [_by_position(report), _by_rollout(report)]


def _by_position(report: Report) -> Plot:
    title, found = "Gap by position", report.audit["gap_by_position"]
    names = {"engine": "engine", "trainer": "trainer", "healthy": "rounding and noise"}
    if found["at_fault"] not in (found["engine"], found["trainer"]):
        names["at_fault"] = "rollouts at fault"
    series = {
        name: [((each["first"] + each["last"]) / 2, each["mean"]) for each in found[key]]
        for key, name in names.items()
        if found[key]
    }
    if not series:
        return Plot(title, _NOTHING)
    caption = "Positions count from the start of the prompt."
    return Plot(title, caption, from_zero("position", _GAP, series), series)


def _by_rollout(report: Report) -> Plot:
    title, found = "Gap by rollout", report.audit["gap_by_rollout"]
    series: dict[str, list[Point]] = {"engine": [], "trainer": [], "rollouts at fault": []}
    for each in found:
        gaps = {side: each[side] for side in ("engine", "trainer") if each[side] is not None}
        for side, gap in gaps.items():
            is_marked = each["at_fault"] and gap == max(gaps.values())
            series["rollouts at fault" if is_marked else side].append((each["number"], gap))
    if not (series := {name: points for name, points in series.items() if points}):
        return Plot(title, _NOTHING)
    compared = report.audit["rollouts"]["compared"]
    caption = "Each rollout that was compared."
    if len(found) < compared:
        caption = f"{len(found):,} of {compared:,} rollouts, among them those that differ most."
    return Plot(title, caption, from_zero("rollout, in the order read", _GAP, series), series, dots=True)
