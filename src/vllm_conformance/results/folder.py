"""The folder that holds one run."""

import json
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from vllm_conformance.errors import ConformanceError
from vllm_conformance.results.junit import junit_xml
from vllm_conformance.results.report import FORMAT, Report, report_from_json

DEFAULT_PARENT = Path("runs")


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

    @staticmethod
    def check_free(path: Path) -> None:
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise ConformanceError(f"{path} already exists, and a run never overwrites anything. Give another --out.")

    @classmethod
    def create(cls, path: Path | None) -> Self:
        try:
            if path is None:
                DEFAULT_PARENT.mkdir(exist_ok=True)
                path = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=DEFAULT_PARENT))
                path.chmod(DEFAULT_PARENT.stat().st_mode & 0o777)
            cls.check_free(path)
            folder = cls(path.resolve())
            # Of two runs that found the same folder empty, only one can make this.
            folder.exchanges.mkdir(parents=True)
        except OSError as error:
            raise ConformanceError(f"Cannot make the run folder {path or DEFAULT_PARENT}: {error.strerror}.") from error
        return folder

    def save(self, report: Report) -> None:
        self.write_json(self.path / "report.json", report.to_json())
        _replace(self.path / "junit.xml", junit_xml(report))

    def load(self) -> Report:
        path = self.path / "report.json"
        try:
            data = json.loads(path.read_bytes())
            if data["format"] > FORMAT:
                raise ConformanceError(f"{path} has format {data['format']}, which needs a newer vllm-conformance.")
            return report_from_json(data)
        except OSError as error:
            raise ConformanceError(f"{self.path} is not a run folder: {path.name}: {error.strerror}.") from error
        except (ValueError, KeyError, TypeError) as error:
            raise ConformanceError(f"{path} is damaged ({type(error).__name__}: {error}).") from error

    def write_json(self, path: Path, document: dict[str, Any]) -> None:
        path.parent.mkdir(exist_ok=True)
        _replace(path, json.dumps(document, indent=1).encode() + b"\n")

    def keep_traceback(self, text: str) -> Path:
        path = self.path / "crash.log"
        with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text + "\n")
        return path

    def halt(self, reason: str) -> None:
        """Tells every process of the run to stop sending. The first reason stands."""
        if self.halted() is None:
            _replace(self.path / "halted.txt", reason.encode(errors="backslashreplace"))

    def halted(self) -> str | None:
        try:
            return (self.path / "halted.txt").read_text(encoding="utf-8")
        except FileNotFoundError:
            return None


def _replace(path: Path, content: bytes) -> None:
    """A reader, or a run that is killed, sees the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.{time.monotonic_ns()}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
