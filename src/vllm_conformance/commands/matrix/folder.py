"""The folder of a matrix: its cells' runs, and the reports over them all. An interrupted one resumes from it."""

import fcntl
import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from vllm_conformance.commands.child import log_of
from vllm_conformance.errors import ConformanceError
from vllm_conformance.files import read_json, replace_file
from vllm_conformance.results.cells import Cell, combined_verdict
from vllm_conformance.results.folder import new_folder
from vllm_conformance.results.html import matrix_html
from vllm_conformance.results.junit import matrix_junit_xml
from vllm_conformance.results.report import FORMAT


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
