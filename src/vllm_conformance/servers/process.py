"""A child process whose descendants all end with it, and with us."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

from vllm_conformance.errors import ConformanceError
from vllm_conformance.progress import Say as Say

PROGRESS_SECONDS = 15.0
_GRACE_SECONDS = 5.0

# Leads the process group and waits on a pipe that only we hold open. However we die, even by SIGKILL,
# the pipe closes and it kills the group. PR_SET_PDEATHSIG would miss the engine's children.
_WATCHDOG = ["/bin/sh", "-c", "trap '' HUP INT TERM; read -r _; kill -s KILL 0"]


def killing(status: int) -> str | None:
    """What to say of a process that a signal ended; else None. A shell that wraps it reports signal N as 128 + N."""
    try:
        name = signal.Signals(-status if status < 0 else status - 128).name
    except ValueError:
        return None
    return f"was killed by {name}" + ", perhaps for lack of memory" * (name == "SIGKILL")


class ProcessGroup:
    """Runs one command in a process group of its own, and reads its output line by line."""

    def __init__(
        self,
        command: Sequence[str | Path],
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        on_line: Callable[[str], None] = lambda line: None,
        grace: float = _GRACE_SECONDS,
    ) -> None:
        self._grace = grace
        self.tail: deque[str] = deque(maxlen=20)
        self._on_line = on_line
        self._stopped = False
        self._watchdog = subprocess.Popen(
            _WATCHDOG, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, process_group=0
        )
        try:
            self._process = subprocess.Popen(
                command,
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                process_group=self._watchdog.pid,
            )
            self._reader = threading.Thread(target=self._read, daemon=True)
            self._reader.start()
        except BaseException as error:
            self._kill()
            if isinstance(error, OSError):
                raise ConformanceError(f"Cannot run {command[0]}: {error.strerror}.") from error
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def exit_status(self) -> int | None:
        return self._process.poll()

    def wait(self, seconds: float) -> int | None:
        """The exit status, or None if the command still runs after that long."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self.exit_status()

    def finish(self, progress: Callable[[float], None], every: float = PROGRESS_SECONDS) -> int:
        """Wait for the command to end, and call `progress` with the seconds spent every so often."""
        started = time.monotonic()
        with self:
            while (status := self.wait(every)) is None:
                progress(time.monotonic() - started)
        return status

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def stop(self) -> None:
        """End every process of the group, and read what is left of their output."""
        if self._stopped:
            return
        try:
            self.terminate()
            self.wait(self._grace)
        finally:
            self._kill()
            self._stopped = True
            self._process.wait()
            self._reader.join(_GRACE_SECONDS)

    def _kill(self) -> None:
        self._signal(signal.SIGKILL)
        self._watchdog.communicate()

    def _signal(self, number: signal.Signals) -> None:
        # Until the watchdog is reaped, its id cannot pass to another group.
        if self._watchdog.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._watchdog.pid, number)

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for line in output:
                self.tail.append(line.rstrip())
                self._on_line(line.rstrip("\n"))
