"""A trend, and what `trend.json` holds."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from vllm_conformance.results.report import FORMAT
from vllm_conformance.results.trend.grid import SIGNS
from vllm_conformance.results.trend.history import SETTLED, History
from vllm_conformance.results.trend.night import Night
from vllm_conformance.results.trend.series import Series, State
from vllm_conformance.results.trend.wording import sentence

KEYS = {
    "state": "`fail`, `excused` (a fault that fails no run is still there), `incomplete`, `flaky` or `pass`. "
    "It is that of the series in most trouble.",
    "answer": "The sentence that the page begins with.",
    "series": "One for each model and variant, with its own `state` and `answer`.",
    "series[].runs": "The runs in order, each with `folder`, `started`, `verdict`, `release` and `logprob_gap`.",
    "series[].clauses": f"For each clause, one of these for each run: {', '.join(f'`{each}`' for each in SIGNS)}.",
    "series[].faults": "Each fault once, with `headline`, `harm`, `first_seen`, `last_seen`, `runs_seen` and "
    "`runs_checked`.",
    "series[].faults[].status": "`new`, `lasting`, `gone`, `comes and goes`, or `seen once` where no other run tells "
    f"more. One that came and went is `lasting` or `gone` after {SETTLED} or more checks in a row that agree.",
    "series[].faults[].course": "A sign for each run: `x` showed it, `.` checked and did not, `?` could not tell.",
    "series[].changes": "Where the release, model revision, checkpoint or logprobs mode changed. `run` counts from 0.",
    "left_out": "What is not shown, each with `path`, `reason` and whether it is `damaged`.",
}
"""What the main keys of `trend.json` hold."""


@dataclass(frozen=True)
class LeftOut:
    path: Path
    reason: str
    damaged: bool = False
    """It should have been a run, so the trend may lack a night."""

    def __str__(self) -> str:
        return self.reason if self.reason.startswith(str(self.path)) else f"{self.path}: {self.reason}"


@dataclass(frozen=True)
class Trend:
    series: list[Series]
    """Those in most trouble first."""
    left_out: list[LeftOut]

    @property
    def damaged(self) -> list[LeftOut]:
        return [each for each in self.left_out if each.damaged]

    @property
    def state(self) -> State:
        worst = self.series[0].state
        return "incomplete" if self.damaged and worst in ("flaky", "pass") else worst

    @property
    def sentence(self) -> str:
        return sentence(self.series, len(self.damaged))

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "state": self.state,
            "answer": self.sentence,
            "series": list(map(_series, self.series)),
            "left_out": [asdict(each) | {"path": str(each.path)} for each in self.left_out],
        }


def _series(series: Series) -> dict[str, Any]:
    clauses = sorted({name for night in series.nights for name in night.marks})
    return {
        "name": series.name,
        "kind": "audits" if series.latest.is_audit else "runs",
        "model": series.latest.model,
        "variant": series.latest.variant,
        "order": "release" if series.by_release else "time",
        "state": series.state,
        "answer": sentence([series]),
        "runs": list(map(_run, series.nights)),
        "faults": [_fault(each, series) for each in series.faults],
        "changes": list(map(asdict, series.changes)),
        "clauses": {name: [night.marks.get(name, "absent") for night in series.nights] for name in clauses},
    }


def _run(night: Night) -> dict[str, Any]:
    return {
        "folder": str(night.folder),
        "started": night.started.isoformat(),
        "verdict": night.verdict,
        "shortfall": night.shortfall,
        "problem": night.problem,
        "release": night.release,
        "model_revision": night.setup.get("model revision"),
        "logprobs_mode": night.setup.get("logprobs mode"),
        "logprob_gap": night.gaps.get("gap"),
        "rounding": night.gaps.get("rounding"),
        "gap_with_replayed_routing": night.gaps.get("replayed"),
        "trainer_gap": night.gaps.get("trainer"),
    }


def _fault(history: History, series: Series) -> dict[str, Any]:
    fault = history.fault
    return {
        "headline": fault.headline,
        "key": fault.shown_by[1],
        "harm": fault.harm,
        "standing": fault.standing,
        "status": history.status,
        "in_latest_run": history.in_latest,
        "known_fault": fault.known_fault,
        "clauses": fault.clauses,
        "clients": fault.clients,
        "first_seen": history.first_seen.isoformat(),
        "since": history.since.isoformat(),
        "last_seen": series.nights[history.last].started.isoformat(),
        "runs_seen": history.seen,
        "runs_checked": history.checks,
        "course": history.course,
    }
