"""`trend RUN...`: finds the runs in what was named, and writes one page about them all."""

import hashlib
import json
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from vllm_conformance.commands.matrix.folder import read_state
from vllm_conformance.errors import ConformanceError
from vllm_conformance.files import replace_file
from vllm_conformance.results.folder import RunFolder, new_folder
from vllm_conformance.results.trend.night import Night, night_of
from vllm_conformance.results.trend.page import trend_html
from vllm_conformance.results.trend.series import series_of
from vllm_conformance.results.trend.summary import trend_markdown
from vllm_conformance.results.trend.trend import LeftOut, Trend
from vllm_conformance.runner.older_runs import add_missing_harm
from vllm_conformance.wire.address import without_passwords

_LEVELS = 2
"""How far below a plain folder runs are looked for: enough for a folder of nights that each hold cells."""
_MOST_NAMED = 5


def write_trend(paths: Sequence[Path], out: Path | None) -> tuple[Trend, Path]:
    if missing := [str(each) for each in paths if not each.exists()]:
        raise ConformanceError(f"There is no such folder: {', '.join(missing)}")
    if out:
        _require_new(out)
    trend = read_trend(paths)
    files = {
        "trend.json": json.dumps(trend.to_json()) + "\n",
        "report.html": trend_html(trend),
        "summary.md": trend_markdown(trend),
    }
    folder = new_folder(out)
    for name, content in files.items():
        replace_file(folder / name, content.encode())
    return trend, folder


def _require_new(out: Path) -> None:
    """Stricter than a run, which may replace a run that reached no server: here that can be an input."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConformanceError(f"{out} already exists, and a trend never overwrites anything. Give another --out.")
    if any((out.resolve().parent / name).is_file() for name in ("report.json", "matrix.json", "changes.json")):
        raise ConformanceError(f"{out} lies in a run's folder, which a trend never changes. Give another --out.")


def read_trend(paths: Sequence[Path]) -> Trend:
    finder = _Finder()
    for path in sorted(paths):
        finder.take(path, _LEVELS)
    series = series_of(finder.nights)
    kept = {night.folder for each in series for night in each.nights}
    reason = "the first side of an upgrade, which counts only where no run is earlier"
    left_out = finder.left_out + [LeftOut(each.folder, reason) for each in finder.nights if each.folder not in kept]
    left_out.sort(key=lambda each: not each.damaged)
    if not series:
        lines = [f"  {each}" for each in left_out[:_MOST_NAMED]]
        lines += [f"  and {len(left_out) - len(lines)} more"] * (len(left_out) > len(lines))
        raise ConformanceError("\n".join(["There is no run to show. Give folders that hold a report.json.", *lines]))
    return Trend(series, left_out)


class _Finder:
    """Reads one report at a time."""

    def __init__(self) -> None:
        self.nights: list[Night] = []
        self.left_out: list[LeftOut] = []
        self._visited: set[Path] = set()
        self._contents: dict[bytes, Path] = {}

    def take(self, path: Path, levels: int) -> None:
        if path.name in ("report.json", "matrix.json") and path.is_file():
            path = path.parent
        if (real := path.resolve()) in self._visited:
            return
        self._visited.add(real)
        try:
            if reason := self._take(path, levels):
                self.left_out.append(LeftOut(path, reason))
        except (ConformanceError, OSError) as error:
            self.left_out.append(LeftOut(path, str(error).removesuffix("."), damaged=True))

    def _take(self, path: Path, levels: int) -> str | None:
        """Returns why it is left out."""
        if not path.is_dir():
            return "a file, not a run folder"
        if (path / "trend.json").is_file():
            return "an earlier trend"
        if re.search(r"\.attempt-\d+$", path.name):
            return "an attempt that its matrix made again"
        if (path / "matrix.json").is_file():
            self._take_matrix(path)
        elif (path / "report.json").exists():
            return self._take_run(path)
        elif (path / "to").is_dir():
            self._take_upgrade(path)
        elif (path / "changes.json").is_file():
            return "a comparison, which holds no run"
        elif RunFolder(path).exchanges.is_dir() or RunFolder(path).target.exists():
            raise ConformanceError("its report.json is missing")
        else:
            return self._take_what_is_inside(path, levels)
        return None

    def _take_run(self, path: Path) -> str | None:
        report = RunFolder(path).load()
        if report.settings.get("replay"):
            return "a replay, which sends only one finding's case"
        digest = hashlib.sha256((path / "report.json").read_bytes()).digest()
        if (original := self._contents.setdefault(digest, path)) != path:
            return f"a copy of {original}"
        add_missing_harm(report)
        try:
            self.nights.append(night_of(report, path))
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            raise ConformanceError(f"{path / 'report.json'} is damaged ({type(error).__name__}: {error})") from error
        return None

    def _take_upgrade(self, path: Path) -> None:
        count = len(self.nights)
        if (path / "from").is_dir():
            self.take(path / "from", 0)
        for night in self.nights[count:]:
            night.before_upgrade = True
        self.take(path / "to", 0)

    def _take_matrix(self, path: Path) -> None:
        state, unstarted = read_state(path), []
        for cell in state.cells:
            if (path / cell.folder / "report.json").exists():
                self.take(path / cell.folder, 0)
            elif cell.outcome == "not-run":
                unstarted.append(cell)
            else:
                self.left_out.append(LeftOut(path / cell.folder, "its report.json is missing", damaged=True))
        if not unstarted:
            return
        # A cell without a report has no time of its own.
        matrix = (path, str(state.seed))
        saved = datetime.fromtimestamp(int((path / "matrix.json").stat().st_mtime), UTC)
        start = min((each.started for each in self.nights if each.matrix == matrix), default=saved)
        for cell in unstarted:
            night = Night(path / cell.folder, start, cell.model, cell.variant, shortfall="never reached a server")
            night.problem, night.spec, night.matrix = cell.reason, without_passwords(cell.vllm), matrix
            self._visited.add(night.folder.resolve())
            self.nights.append(night)

    def _take_what_is_inside(self, path: Path, levels: int) -> str | None:
        inside = [each for each in sorted(path.iterdir()) if each.is_dir()] if levels else []
        count, told = len(self._contents), len(self.left_out)
        again = any(each.resolve() in self._visited for each in inside)
        for each in inside:
            self.take(each, levels - 1)
        if len(self._contents) > count or again or any(each.damaged for each in self.left_out[told:]):
            return None
        reasons = {each.reason for each in self.left_out[told:]}
        del self.left_out[told:]
        return reasons.pop() if len(reasons) == 1 else "no report.json is in it"
