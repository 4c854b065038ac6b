"""The little that a trend keeps of one run, so that a year of them fits in memory."""

import math
import sys
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, TypeVar

from vllm_conformance.results.age import Checked, fault_keys, first_seen, key_of, started
from vllm_conformance.results.answer.faults import Fault, Standing, faults
from vllm_conformance.results.answer.unchecked import could_not_check
from vllm_conformance.results.caveats import caveats
from vllm_conformance.results.harm import Harm
from vllm_conformance.results.report import ClauseResult, Report, Verdict, client_id, is_client

Mark = Literal["pass", "fail", "excused", "known", "not-checked", "not-applicable", "absent"]
Name = tuple[str, str]
"""A clause and a key. The clause is empty for a known fault and for an audit's, which any clause may meet."""
Shared = TypeVar("Shared")


@dataclass(frozen=True)
class Sighting:
    """One fault in one run."""

    names: frozenset[Name]
    shown_by: tuple[str, str]
    """The clause and key that show it most clearly."""
    headline: str
    harm: Harm | None
    standing: Standing
    clauses: tuple[str, ...]
    clients: tuple[str, ...]
    known_fault: str | None
    waived: bool
    advice: str
    first_seen: datetime | None
    """As the baselines have handed it on."""


@dataclass
class Night:
    """One run, at whatever hour."""

    folder: Path
    started: datetime
    model: str | None
    variant: str | None = None
    verdict: Verdict = "incomplete"
    shortfall: str | None = None
    """Why it fails without a fault or is not whole, in words that follow "the run"."""
    problem: str | None = None
    caveats: tuple[str, ...] = ()
    spec: str | None = None
    url: str | None = None
    source: str | None = None
    audited_size: int | None = None
    """Of an audit's model, in parameters, or 0 if it was never loaded. It is None for a run against a server."""
    matrix: tuple[Path, object] | None = None
    """It is the same for the cells of one matrix."""
    before_upgrade: bool = False
    setup: dict[str, str] = field(default_factory=dict)
    gaps: dict[str, float] = field(default_factory=dict)
    marks: dict[str, Mark] = field(default_factory=dict)
    missed: frozenset[str] = frozenset()
    """The clauses that it should have checked, and did not, though it ran to its end."""
    checked: Checked = field(default_factory=Checked)
    keys: dict[str, list[str]] = field(default_factory=dict)
    sightings: list[Sighting] = field(default_factory=list)

    @property
    def is_audit(self) -> bool:
        return self.audited_size is not None

    @property
    def clauses_checked(self) -> int:
        return sum(mark in ("pass", "fail", "excused", "known") for mark in self.marks.values())

    @property
    def has_excused(self) -> bool:
        return "excused" in self.marks.values()

    @property
    def release(self) -> str | None:
        return self.setup.get("release") or self.spec


def night_of(report: Report, folder: Path) -> Night:
    """The report's free-form parts are not validated, so a damaged one raises whatever reading it does."""
    if not (start := started(report)):
        raise ValueError("it does not say when the run started")
    settings, server, entry = report.settings, report.server, report.settings.get("model") or {}
    is_cell = (folder.parent / "matrix.json").is_file() or str(settings.get("command")).split()[1:2] == ["matrix"]
    keys = {name: found for name, found in fault_keys(report).items() if found}
    unchecked = {name for each in could_not_check(report) for name in each.clauses}
    setup = {
        "release": server.get("version"),
        "checkpoint": entry.get("name") if report.audit else None,
        "model revision": entry.get("revision"),
        "logprobs mode": server.get("logprobs_mode") if server.get("logprobs_mode") != "unknown" else None,
    }
    is_whole = bool(server) and not report.interrupted
    return Night(
        folder,
        start,
        _text(entry.get("name") or server.get("served_name")),
        _text(settings.get("variant")),
        report.verdict,
        _shortfall(report),
        next(iter(report.problems), None),
        caveats=_shared(tuple(caveats(report))),
        spec=_text(settings.get("vllm")),
        url=_text(server.get("url") or settings.get("url")),
        source=_text(entry.get("source")),
        audited_size=_parameters(report.audit["reference"]) if report.audit else None,
        matrix=(folder.parent, _text(settings.get("seed"))) if is_cell else None,
        setup={name: str(value) for name, value in setup.items() if value},
        gaps={name: float(value) for name, value in _gaps(report).items() if _is_a_size(value)},
        marks={sys.intern(each.id): _mark(each, report, each.id in unchecked) for each in report.clauses},
        missed=frozenset(each.id for each in report.clauses if is_whole and report.leaves_a_gap(each)),
        checked=_shared(Checked.by(report)),
        keys=keys,
        sightings=[_shared(_sighting(each, report, keys)) for each in faults(report) if not each.is_a_loss],
    )


@lru_cache(maxsize=1024)
def _shared(value: Shared) -> Shared:
    """Most nights are like the one before, so equal values are kept once."""
    return value


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def _is_a_size(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value) and value >= 0


def _parameters(reference: dict[str, Any]) -> int:
    return int(reference.get("weight_bytes", 0)) // (4 if reference.get("dtype") == "float32" else 2)


def _gaps(report: Report) -> dict[str, Any]:
    if report.audit:
        gap = report.audit.get("gap", {})
        return {"gap": gap.get("engine"), "trainer": gap.get("trainer"), "rounding": gap.get("rounding")}
    keys = {"gap": "rollouts", "replayed": "rollouts_replayed", "rounding": "rounding"}
    return {name: (report.reference.get(key) or {}).get("mean_abs_diff") for name, key in keys.items()}


def _shortfall(report: Report) -> str | None:
    if not report.server:
        return "never reached a server"
    if report.interrupted:
        return "was interrupted"
    if report.checked_nothing:
        return "checked nothing"
    if missed := sum(map(report.leaves_a_gap, report.clauses)):
        return f"could not check {missed} of its clauses"
    if report.problems:
        return "is incomplete"
    if report.changes and report.changes.verdict == "fail" and not any(map(report.is_red, report.clauses)):
        return "checked less than its baseline" if report.changes.lost else "is worse than its baseline"
    return "had an incomplete baseline" if report.verdict == "incomplete" else None


def _mark(clause: ClauseResult, report: Report, could_not: bool) -> Mark:
    if report.fails(clause.outcome):
        return "excused" if clause.excused else "fail"
    if clause.checked:
        return "known" if clause.outcome == "known" else "pass"
    return "not-checked" if could_not or report.leaves_a_gap(clause) else "not-applicable"


def _sighting(fault: Fault, report: Report, keys: dict[str, list[str]]) -> Sighting:
    findings = [each for each in fault.findings if not (fault.breaches and is_client(each.clause))]
    names = {("" if each.known_fault or report.audit else each.clause, key_of(each, report)) for each in findings}
    if not report.audit:  # Which of a fault's clauses tells it can change from night to night.
        known = {each.key for each in report.findings if each.known_fault}
        told = {(each.clause, each.key) for each in report.findings}
        folded = (name for each in findings if not each.known_fault for name in each.also_breaks)
        names |= {(name, key) for name in folded for key in keys.get(name, ()) if key not in known} - told
    # That a clause holds is one assumption, whichever fault breaks it, so it does not name the fault.
    calls = [(client_id(name), each.assumption) for name, each in fault.breaches if not (each.clause and findings)]
    return Sighting(
        frozenset([*names, *calls]),
        (findings[0].clause, key_of(findings[0], report)) if findings else calls[0],
        fault.headline,
        fault.harm,
        fault.standing,
        tuple(fault.clauses),
        tuple(dict.fromkeys(name for name, _ in fault.breaches)),
        next((each.known_fault.id for each in findings if each.known_fault), None),
        fault.is_waived,
        fault.advice,
        first_seen(report, fault.findings, fault.breaches),
    )
