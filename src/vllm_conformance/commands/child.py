"""A run in a process of its own, since pytest leaves its modules and signal handlers behind."""

import os
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec

from vllm_conformance.options import RunOptions
from vllm_conformance.results.text import printable
from vllm_conformance.runner.session import run_suites
from vllm_conformance.servers.process import ProcessGroup, killing
from vllm_conformance.servers.spec import Spec

_ORDERS = "VLLM_CONFORMANCE_ORDERS"  # A SPEC or a flag can hold secrets, so they go into no file or command line.
_SECONDS_TO_WIND_UP = 30.0


class ChildRun:
    """As a context, it ends the run if that is still going. The run then keeps its results and stops its server."""

    def __init__(self, options: RunOptions, workers: int, log: Path, environment: Mapping[str, str] = {}) -> None:
        self._log = log.open("w", encoding="utf-8", buffering=1)
        orders = msgspec.json.encode((options, workers), enc_hook=_as_typed).decode()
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
        with suppress(OSError):  # The run itself reports a full disk.
            self._log.write(line + "\n")

    def ask_to_stop(self) -> None:
        self._process.terminate()

    def wait(self, seconds: float) -> int | None:
        return self._process.wait(seconds)

    def finish(self) -> int:
        """On a terminal, the run's latest line shows in place until it ends."""
        with self:
            while (status := self.wait(0.5)) is None:
                _show((self._process.tail or [""])[-1])
        _show("")
        return status

    @property
    def error(self) -> str:
        """Why it ended without a verdict."""
        if how := killing(self._process.exit_status() or 0):
            return f"The run {how}."
        lines = list(self._process.tail)
        start = next((nth for nth, line in enumerate(lines) if line.startswith("error: ")), max(len(lines) - 1, 0))
        return " ".join(" ".join(lines[start:]).removeprefix("error: ").split()) or "The run ended without a word."


def _as_typed(value: Spec | Path) -> str:
    return value.typed if isinstance(value, Spec) else str(value)


def log_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.log")


def _show(line: str) -> None:
    if sys.stderr.isatty():
        print(
            f"\r\x1b[K{printable(line)[: shutil.get_terminal_size().columns - 1]}", end="", file=sys.stderr, flush=True
        )


if __name__ == "__main__":
    given = msgspec.json.decode(
        os.environ.pop(_ORDERS), type=tuple[RunOptions, int], dec_hook=lambda kind, text: kind(text)
    )
    sys.exit(run_suites(*given))
