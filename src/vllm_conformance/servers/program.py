"""One program that serves HTTP on a loopback port, with its log."""

import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_conformance.servers import command
from vllm_conformance.servers.process import ProcessGroup, killing
from vllm_conformance.servers.server_log import ServerLog, with_the_error

_DOOMED_SECONDS = 3  # for the traceback to arrive; the frontend may take far longer to give up
_SILENT_SECONDS = 1200  # compiling kernels for a large model prints nothing for minutes


@dataclass(eq=False)
class Program:
    name: str
    url: str
    words: Sequence[str]
    environment: Mapping[str, str]
    log_path: Path
    after: "Program | None" = None
    """It starts only once that one is healthy."""
    log: ServerLog | None = None
    process: ProcessGroup | None = None

    def spawn(self, secrets: Sequence[str]) -> None:
        self.log = ServerLog(self.log_path, secrets)
        self.log.write(shlex.join(command.masked(self.words)))
        self.log.latest = "loading Python modules"
        self.process = ProcessGroup(self.words, env=self.environment, on_line=self.log.write)

    def stop(self) -> None:
        try:
            if self.process:
                self.process.stop()
        finally:
            if self.log:
                self.log.close()

    def exit_status(self) -> int | None:
        return self.process.exit_status() if self.process else None

    def last_error(self) -> str:
        """A signal leaves no line in the log, so any error there would be an old one."""
        return self.log.last_error() if self.log and not self.killing else ""

    @property
    def killing(self) -> str | None:
        return killing(self.exit_status() or 0)

    def death(self) -> str | None:
        """How it ended after it had started, if it has."""
        if self.killing:
            return f"{self.name} {self.killing}."
        if self.log and self.log.engine_ended:
            return with_the_error(f"{self.name} lost its engine", self.last_error())
        if (status := self.exit_status()) is not None:
            return with_the_error(f"{self.name} exited with status {status}", self.last_error())
        return None

    def why_hopeless(self, healthy: bool) -> str | None:
        """The reason to stop waiting for it, if there is one."""
        if (status := self.exit_status()) is not None:
            return f"it {self.killing or f'exited with status {status}'}"
        if healthy or self.log is None:
            return None
        if self.log.doomed_at is not None and time.monotonic() - self.log.doomed_at > _DOOMED_SECONDS:
            return "its engine failed"
        if time.monotonic() - self.log.written_at > _SILENT_SECONDS:
            return f"it has printed nothing for {_SILENT_SECONDS // 60} minutes"
        return None
