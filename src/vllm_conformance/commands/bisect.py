"""`bisect`: the first release on which a clause fails."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from vllm_conformance.commands.child import ChildRun, log_of
from vllm_conformance.commands.replay import replaying
from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.options import RunOptions
from vllm_conformance.results.folder import RunFolder, new_folder
from vllm_conformance.runner.inputs import Inputs
from vllm_conformance.servers.install import releases_between
from vllm_conformance.servers.process import Say


@dataclass(frozen=True)
class Trial:
    fails: bool | None
    """`None` if the release could not show it either way."""
    why: str


@dataclass
class Boundary:
    good: str
    bad: str
    symptom: str
    skipped: list[str] = field(default_factory=list)
    """Those between the two, any of which may be the first."""


def bisect(run: StoredRun, clause: str, good: str, bad: str, options: RunOptions, say: Say) -> Boundary:
    clause = clause.strip().lower()
    options = replaying(run, clause, options)
    if clause not in [each.id for each in Inputs.read(options).require_selection()]:
        raise ConformanceError(f"{clause} is a family. Name one of its clauses.")
    releases = releases_between(good, bad, say)
    folder = new_folder(options.out)
    say(f"{len(releases)} releases from {releases[0]} to {releases[-1]}; their runs go to {folder}")

    def attempt(spec: str) -> Trial:
        trial = _trial(replace(options, vllm=spec), clause, folder / re.sub(r"[^\w.]+", "-", spec), say)
        say(f"{spec}: {'skipped' if trial.fails is None else 'bad' if trial.fails else 'good'}. {trial.why}".strip())
        return trial

    return search(releases, attempt)


def search(releases: Sequence[str], attempt: Callable[[str], Trial]) -> Boundary:
    """The first is said to be good and the last bad. Both are tried, since a wrong end would blame any release."""
    last = attempt(releases[-1])
    if not last.fails:
        raise ConformanceError(f"The clause does not fail on --bad {releases[-1]}. {last.why}".strip())
    if (first := attempt(releases[0])).fails is not False:
        raise ConformanceError(f"The clause does not pass on --good {releases[0]}. {first.why}".strip())
    good, bad, skipped = 0, len(releases) - 1, set()
    while untried := [nth for nth in range(good + 1, bad) if nth not in skipped]:
        middle = untried[len(untried) // 2]
        trial = attempt(releases[middle])
        if trial.fails is None:
            skipped.add(middle)
        elif trial.fails:
            bad, last = middle, trial
        else:
            good = middle
    return Boundary(releases[good], releases[bad], last.why, list(releases[good + 1 : bad]))


def _trial(options: RunOptions, clause: str, out: Path, say: Say = lambda line: None) -> Trial:
    child = ChildRun(replace(options, out=out), 0, log_of(out))
    child.finish(say, f"Trying {options.vllm}")
    folder = RunFolder(out)
    result = next((each for each in folder.load().clauses if each.id == clause), None) if folder.finished else None
    if result is None:
        return Trial(None, child.error)
    judged = result.checked or result.lacked_evidence  # The bad release has to fail here, with no more evidence.
    return Trial(result.outcome in ("fail", "known") if judged else None, result.reason or "")
