"""The folder of a matrix: its cells' runs, and the reports over them all. An interrupted one resumes from it."""

import fcntl
import html
import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from vllm_conformance.commands.child import log_of
from vllm_conformance.commands.matrix.plan import folder_name, labelled_specs
from vllm_conformance.errors import ConformanceError
from vllm_conformance.files import read_json, replace_file
from vllm_conformance.results.cells import Cell, combined_verdict
from vllm_conformance.results.folder import REPORTS, new_folder
from vllm_conformance.results.html import matrix_html
from vllm_conformance.results.junit import matrix_junit_xml
from vllm_conformance.results.markdown import matrix_markdown
from vllm_conformance.results.report import FORMAT
from vllm_conformance.wire.address import without_passwords


@dataclass
class State:
    """`matrix.json`, which also has the verdict."""

    seed: int
    settings: dict[str, str]
    """A digest of each option that bears on a cell's verdict."""
    cells: list[Cell] = field(default_factory=list)
    format: int = FORMAT


def read_state(folder: Path) -> State:
    state = read_json(path := folder / "matrix.json", State)
    if state.format > FORMAT:
        raise ConformanceError(f"{path} has format {state.format}, which needs a newer vllm-conformance.")
    return state


@contextmanager
def opened(path: Path | None) -> Iterator[tuple[Path, State | None]]:
    """A new folder, or one that holds a matrix already, for this process alone."""
    resumes = path is not None and (path / "matrix.json").is_file()
    folder = path.resolve() if path and resumes else new_folder(path)
    with (folder / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConformanceError(f"Another matrix is running in {folder}.") from None
        yield folder, read_state(folder) if resumes else None


def mask_stored_specs(folder: Path, state: State) -> None:
    """Earlier versions kept a SPEC's token, even in a folder's name. Such a cell takes the name that it has now."""
    labels = {spec.typed: label for label, spec in labelled_specs([cell.vllm for cell in state.cells]).items()}
    cells = {}
    for cell in state.cells:
        now = cell
        if (spec := without_passwords(cell.vllm)) != cell.vllm:
            name = folder_name(labels[cell.vllm.strip()], cell.model, cell.variant)
            now = replace(
                cell, vllm=spec, folder=name, reason=without_passwords(cell.reason.replace(cell.folder, name))
            )
            _move(folder, cell, now)
        cells[now.folder] = now
    if list(cells.values()) != state.cells:
        state.cells, before = list(cells.values()), (folder / "matrix.json").stat()
        save(folder, state)
        os.utime(folder / "matrix.json", (before.st_atime, before.st_mtime))  # The verdict is no newer for this.


def _move(folder: Path, old: Cell, new: Cell) -> None:
    """With its log and its earlier attempts. Its reports quote the SPEC, and paths in its folder."""
    for path in list(folder.iterdir()):
        moved = folder / (new.folder + path.name.removeprefix(old.folder))
        if f"{path.name}.".startswith(f"{old.folder}.") and not moved.exists():
            path.rename(moved)
            for report in filter(Path.is_file, (moved / name for name in REPORTS)):
                content = report.read_bytes().replace(old.folder.encode(), new.folder.encode())
                for spelling in (old.vllm, html.escape(old.vllm)):
                    content = content.replace(spelling.encode(), new.vllm.encode())
                replace_file(report, content)


def set_aside(run: Path) -> None:
    """What an unfinished cell had recorded is kept."""
    names = (run.with_name(f"{run.name}.attempt-{nth}") for nth in itertools.count(1))
    aside = next(name for name in names if not (name.exists() or log_of(name).exists()))
    for old, new in ((run, aside), (log_of(run), log_of(aside))):
        if old.exists():
            old.rename(new)


def save(folder: Path, state: State) -> None:
    verdict = combined_verdict(state.cells)
    replace_file(folder / "matrix.json", json.dumps({"verdict": verdict} | asdict(state), indent=1).encode() + b"\n")
    replace_file(folder / "junit.xml", matrix_junit_xml(state.cells, folder))
    replace_file(folder / "report.html", matrix_html(verdict, state.cells).encode())
    replace_file(folder / "summary.md", matrix_markdown(state.cells).encode())
