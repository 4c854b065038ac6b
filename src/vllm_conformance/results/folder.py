"""The folder that holds one run."""

import json
import os
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from vllm_conformance.errors import ConformanceError
from vllm_conformance.files import replace_file
from vllm_conformance.results.answer import answer_of
from vllm_conformance.results.changes import Changes
from vllm_conformance.results.html import changes_html, report_html
from vllm_conformance.results.junit import junit_xml
from vllm_conformance.results.markdown import changes_markdown, report_markdown
from vllm_conformance.results.report import FORMAT, Report, report_from_json

DEFAULT_PARENT = Path("runs")
DISK_FULL = "The run folder has no room left: the disk is full. Free some space, or give --out on another disk."

REPORTS = ("report.json", "junit.xml", "report.html", "summary.md")
CONTENTS = {
    "report.html": "The result as one self-contained page.",
    "summary.md": "The result in short, for a pull request or a CI summary.",
    "report.json": "The result for programs. Until the run ends, its verdict is never `pass`.",
    "junit.xml": "The clauses as test cases. It has a failure or an error unless the run passed.",
    "exchanges": "Each request with its reply. Status reads, such as `/metrics` and `/health`, are not saved.",
    "cases": "The cases that each clause sent, for `replay`, `upgrade` and `bisect`.",
    "recalled": "Cases that came from earlier runs.",
    "requests": "Request bodies that are too long for a finding's `curl` line.",
    "target.json": "What the run learned about the server.",
    "surface.json": "The fields, flags and scores that `diff` compares.",
    "clients.json": "The client contracts that the run was judged by.",
    "server.log": "vLLM's log, if the run started the server.",
    "halted.txt": "Why the run stopped early, if it did.",
    "crash.log": "The traceback, if this tool itself crashed.",
}
"""What each file or folder in a run folder is for."""
_RESERVE_BYTES = 4 * 2**20


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def exchanges(self) -> Path:
        return self.path / "exchanges"

    @property
    def server_log(self) -> Path:
        return self.path / "server.log"

    @property
    def target(self) -> Path:
        return self.path / "target.json"

    @property
    def cases(self) -> Path:
        return self.path / "cases"

    @property
    def recalled(self) -> Path:
        """The cases that came from other runs."""
        return self.path / "recalled"

    @property
    def surface(self) -> Path:
        return self.path / "surface.json"

    @property
    def contracts(self) -> Path:
        return self.path / "clients.json"

    @property
    def finished(self) -> bool:
        """Whether the run reached a server and then wrote its last report."""
        return self.surface.exists() and (self.path / "report.html").exists()

    @staticmethod
    def check_free(path: Path) -> None:
        if path.exists() and (not path.is_dir() or any(path.iterdir())) and not _failed_start(path):
            raise ConformanceError(f"{path} already exists, and a run never overwrites anything. Give another --out.")

    @classmethod
    def create(cls, path: Path | None) -> Self:
        folder = cls(new_folder(path))
        try:
            folder.exchanges.mkdir()  # Of two runs that found the same folder empty, only one can make this.
        except OSError as error:
            raise ConformanceError(f"Cannot make the run folder {folder.path}: {error.strerror}.") from error
        return folder

    def save(self, report: Report) -> None:
        answer = answer_of(report)
        told = {"answer": answer.sentence, "next_steps": answer.next_steps}
        self.write_json(self.path / "report.json", report.to_json() | told)
        replace_file(self.path / "junit.xml", junit_xml(report))

    def publish(self, report: Report) -> None:
        """Saves it, with the pages for people."""
        self.save(report)
        self._write_pages(report_html(report), report_markdown(report))

    def _write_pages(self, html: str, markdown: str) -> None:
        replace_file(self.path / "report.html", html.encode())
        replace_file(self.path / "summary.md", markdown.encode())

    def write_changes(self, changes: Changes) -> None:
        self.write_json(self.path / "changes.json", {"format": FORMAT, "verdict": changes.verdict} | asdict(changes))
        self._write_pages(changes_html(changes), changes_markdown(changes))

    def load(self) -> Report:
        path = self.path / "report.json"
        try:
            data = json.loads(path.read_bytes())
            if data["format"] > FORMAT:
                raise ConformanceError(f"{path} has format {data['format']}, which needs a newer vllm-conformance.")
            return report_from_json(data)
        except OSError as error:
            raise ConformanceError(f"{self.path} is not a run folder: {path}: {error.strerror}.") from error
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise ConformanceError(f"{path} is damaged ({type(error).__name__}: {error}).") from error

    def write_json(self, path: Path, document: dict[str, Any]) -> None:
        path.parent.mkdir(exist_ok=True)
        replace_file(path, json.dumps(document, indent=1).encode() + b"\n")

    def hold_reserve(self) -> None:
        """Room for the report, should the disk fill up."""
        (self.path / ".reserve").write_bytes(os.urandom(_RESERVE_BYTES))  # Zeros might be compressed away.

    def release_reserve(self) -> None:
        (self.path / ".reserve").unlink(missing_ok=True)

    def keep_traceback(self, text: str) -> Path:
        path = self.path / "crash.log"
        with suppress(OSError), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text + "\n")
        return path

    def halt(self, reason: str) -> None:
        """Tells every process of the run to stop sending. The first reason stands."""
        if self.halted() is None:
            try:
                replace_file(self.path / "halted.txt", reason.encode(errors="backslashreplace"))
            except OSError:
                with suppress(OSError):
                    (self.path / "halted.txt").touch()  # An empty file needs no room.

    def halted(self) -> str | None:
        try:
            return (self.path / "halted.txt").read_text(encoding="utf-8") or DISK_FULL
        except FileNotFoundError:
            return None


def _failed_start(path: Path) -> list[Path]:
    """All that it holds, innermost first, if that only says why no server was reached. The next try may remove it."""
    try:
        if RunFolder(path).load().server:
            return []
    except ConformanceError:
        return []
    found, expected = [], [path / name for name in REPORTS]
    for each in path.iterdir():
        if each.is_symlink():
            return []
        if each.name == "from" and (first_side := _failed_start(each)):  # of an upgrade
            found += first_side
        elif each.is_dir():
            if each != RunFolder(path).exchanges or any(each.iterdir()):
                return []
        elif each not in expected and each.name != "from.log":
            return []
        found.append(each)
    return found if set(expected) <= set(found) else []


def new_folder(path: Path | None) -> Path:
    """An empty one: `path`, or else a new one under ./runs."""
    try:
        if path is None:
            DEFAULT_PARENT.mkdir(exist_ok=True)
            path = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=DEFAULT_PARENT))
            path.chmod(DEFAULT_PARENT.stat().st_mode & 0o777)
        RunFolder.check_free(path)
        for each in _failed_start(path):
            (each.rmdir if each.is_dir() else each.unlink)()
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConformanceError(f"Cannot make the run folder {path or DEFAULT_PARENT}: {error.strerror}.") from error
    return path.resolve()
