"""A run in a process of its own, since pytest leaves its modules and signal handlers behind."""

import os
import sys
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

import msgspec

from vllm_conformance.options import RunOptions
from vllm_conformance.progress import TICK_SECONDS, Say, progress_of, working
from vllm_conformance.progress.relay import Receiver, Relay
from vllm_conformance.progress.tasks import Status
from vllm_conformance.runner.session import run_suites
from vllm_conformance.servers.process import ProcessGroup, killing
from vllm_conformance.servers.spec import Spec

_ORDERS = "VLLM_CONFORMANCE_ORDERS"  # A SPEC or a flag can hold secrets, so they go into no file or command line.
_SECONDS_TO_WIND_UP = 30.0


class ChildRun:
    """As a context, it ends the run if that is still going. The run then keeps its results and stops its server."""

    def __init__(self, options: RunOptions, workers: int, log: Path, environment: Mapping[str, str] = {}) -> None:
        self._log = log.open("w", encoding="utf-8", buffering=1)
        self._receiver = Receiver()
        self._tail: deque[str] = deque(maxlen=20)
        orders = msgspec.json.encode((replace(options, verbose=True), workers), enc_hook=_as_typed).decode()
        self._process = ProcessGroup(
            [sys.executable, "-P", "-u", "-m", __name__],
            env={**os.environ, **environment, _ORDERS: orders},
            on_line=self._keep,
            grace=_SECONDS_TO_WIND_UP,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.stop()
        with suppress(OSError):
            self._log.close()

    def _keep(self, line: str) -> None:
        if (text := self._receiver.take(line)) is not None:
            self._tail.append(text.rstrip())
            with suppress(OSError):  # The run itself reports a full disk.
                self._log.write(text + "\n")

    @property
    def status(self) -> Status | None:
        return self._receiver.status

    def pass_on_faults(self, say: Say, name: str) -> None:
        while self._receiver.faults:
            progress_of(say).announce(f"{name}: {self._receiver.faults.pop(0)}")

    def ask_to_stop(self) -> None:
        self._process.terminate()

    def wait(self, seconds: float) -> int | None:
        return self._process.wait(seconds)

    def finish(self, say: Say = lambda line: None, title: str = "", name: str | None = None) -> int:
        """Its progress shows under `title`. With a `name`, its faults are announced too."""
        with working(say, title, opening="") as work, self:
            while True:
                status = self.wait(TICK_SECONDS)
                if name:
                    self.pass_on_faults(say, name)
                if status is not None:
                    return status
                if its := self.status:
                    work.task.expect(its.share, its.left)
                work.report(": ".join(filter(None, [its.title, its.detail])) if its else "")

    @property
    def error(self) -> str:
        """Why it ended without a verdict."""
        if how := killing(self._process.exit_status() or 0):
            return f"The run {how}."
        lines = list(self._tail)
        start = next((nth for nth, line in enumerate(lines) if line.startswith("error: ")), max(len(lines) - 1, 0))
        return " ".join(" ".join(lines[start:]).removeprefix("error: ").split()) or "The run ended without a word."


def _as_typed(value: Spec | Path) -> str:
    return value.typed if isinstance(value, Spec) else str(value)


def log_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.log")


if __name__ == "__main__":
    given = msgspec.json.decode(
        os.environ.pop(_ORDERS), type=tuple[RunOptions, int], dec_hook=lambda kind, text: kind(text)
    )
    sys.exit(run_suites(*given, Relay()))
