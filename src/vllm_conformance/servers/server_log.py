"""Keeps a server's output, free of secrets, and finds the cause of a failure in it."""

import contextlib
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from vllm_conformance.errors import ConformanceError
from vllm_conformance.servers.command import MASK
from vllm_conformance.servers.process import killing
from vllm_conformance.wire.address import without_passwords
from vllm_conformance.wire.losses import with_a_stop

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_PREFIX = re.compile(
    r"(?:\((?P<process>\w+) pid=\d+\) ?)*(?:(?P<level>[A-Z]+) [\d-]+ [\d:.]+ \[[^\]]+\] ?)?(?:\[rank\d+\]: ?)?"
)
_ERROR = re.compile(r"[\w.]*(Error|Exception)(:|$)|(vllm|vllm serve|main\.py): error:")
_CONSEQUENCE = re.compile(r"root cause|EngineDeadError|CancelledError|RuntimeError: cancelled")
_FATAL = re.compile(r"(EngineCore|WorkerProc) failed to start")
_ENGINE_RAISED = re.compile(rf"{_FATAL.pattern}|EngineCore encountered a fatal error")
_ENGINE_VANISHED = re.compile(r"(died|exited) unexpectedly|died with exit code|Failed core proc\(s\): .*: -\d")
_EXIT_CODE = re.compile(r"(?:exit code:?|':) (-?\d+)")
_ANSWERED = re.compile(r'"POST \S+ HTTP/[\d.]+" 200')
_RECENT_LINES = 150


class ServerLog:
    def __init__(self, path: Path, secrets: Iterable[str]) -> None:
        self.path = path
        self.latest = ""
        self.written_at = time.monotonic()
        self.doomed_at: float | None = None  # when the engine said that it cannot start
        self.engine_ended = False  # the frontend outlives it by seconds
        # vLLM prints its arguments with repr(), which escapes some characters.
        spellings = {spelling for secret in secrets for spelling in (secret, repr(secret)[1:-1])}
        self._secrets = sorted(spellings, key=len, reverse=True)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a", encoding="utf-8", buffering=1)  # a restart adds to it
            self._start = self._file.tell()
        except OSError as error:
            raise ConformanceError(f"Cannot write the server's log to {path}: {error.strerror}.") from error

    def write(self, line: str) -> None:
        line = _COLOUR.sub("", line)
        line = without_passwords(line) if "://" in line else line
        for secret in self._secrets:
            line = line.replace(secret, MASK)
        self.written_at = time.monotonic()
        self.latest = _split(line)[2].strip() or self.latest
        if self.doomed_at is None and _FATAL.search(line):
            self.doomed_at = self.written_at
        self.engine_ended = self.engine_ended or _tells_of_the_end(line)
        # On a full disk, keep draining the pipe: otherwise the server blocks on its next line.
        with contextlib.suppress(OSError, ValueError):
            self._file.write(line + "\n")

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

    def last_error(self) -> str:
        try:
            return root_error(self.path.read_bytes()[self._start :].decode(errors="replace").splitlines())
        except OSError:
            return self.latest


def root_error(lines: Sequence[str]) -> str:
    """The engine's first errors, since the frontend only reports their effect; else the last error or lines."""
    end = next((index for index, line in enumerate(lines) if _tells_of_the_end(line)), len(lines))
    if end < len(lines) and (cause := _silent_end(lines[end])):
        return cause
    # It has survived whatever came before a request that it answered.
    lines = lines[max((index + 1 for index in range(end) if _ANSWERED.search(lines[index])), default=0) :]
    errors = list(_errors(lines))
    engine = [text for _, process, text in errors if process.startswith(("Engine", "Worker"))]
    recent = [text for index, _, text in errors if index >= len(lines) - _RECENT_LINES]
    last_lines = [text for _, _, text in map(_split, lines[-_RECENT_LINES:]) if text.strip()][-5:]
    chosen = list(dict.fromkeys(engine))[:2] or recent[-1:] or last_lines
    return "\n".join(line[:500] for text in chosen for line in text.splitlines())


def with_the_error(what_happened: str, error: str) -> str:
    """One sentence on one line, so that a run's answer can quote it whole."""
    said = "; ".join(filter(None, (line.strip().rstrip(".:") for line in error.splitlines())))
    return with_a_stop(f"{what_happened}, and its log shows: {said}" if said else what_happened)


def _tells_of_the_end(line: str) -> bool:
    return bool(_ENGINE_RAISED.search(line) or _ENGINE_VANISHED.search(line))


def _silent_end(line: str) -> str | None:
    """An engine that raises says so first. Of one that a signal ends, the log only notes that it is gone."""
    if _ENGINE_RAISED.search(line):
        return None
    if code := _EXIT_CODE.search(line):
        return (how := killing(int(code[1]))) and f"An engine process {how}."
    return "An engine process ended without an error of its own: a signal killed it, perhaps for lack of memory."


def _errors(lines: Sequence[str]) -> Iterator[tuple[int, str, str]]:
    for index, line in enumerate(lines):
        process, level, text = _split(line)
        if level in ("", "ERROR", "CRITICAL") and _ERROR.match(text) and not _CONSEQUENCE.search(text):
            if "validation error" in text:  # pydantic gives the reason on the following lines
                following = (_split(later)[2] for later in lines[index + 1 : index + 3])
                details = (part.partition(" [type=")[0] for part in following if "further information" not in part)
                text = "\n".join([text, *details])
            yield index, process, text


def _split(line: str) -> tuple[str, str, str]:
    """A line's process, level and text."""
    prefix = _PREFIX.match(line)
    assert prefix is not None
    return prefix["process"] or "", prefix["level"] or "", line[prefix.end() :]
