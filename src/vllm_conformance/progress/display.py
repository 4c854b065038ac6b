"""Where a command's progress goes: a bar on a terminal, or a line now and then in a log."""

import os
import threading
from contextlib import suppress
from typing import Self, TextIO

from rich.console import RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from vllm_conformance.progress import TICK_SECONDS, Progress
from vllm_conformance.progress.tasks import Status
from vllm_conformance.results.terminal.output import coloured, console_on, room_on
from vllm_conformance.results.text import for_a_log, printable

_BAR_WIDTH = 16


class Log(Progress):
    """Inside `with` it ticks by itself, since one clause or one request can take many minutes."""

    def __init__(self, stream: TextIO, verbose: bool) -> None:
        super().__init__(self._say, verbose)
        self._stream = stream
        self._over = threading.Event()
        self._ticker = threading.Thread(target=self._keep_ticking, daemon=True)

    def __enter__(self) -> Self:
        self._ticker.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._over.set()
        if self._ticker.is_alive():
            self._ticker.join()

    def nudge(self) -> None:
        pass

    def _keep_ticking(self) -> None:
        while not self._over.wait(TICK_SECONDS):
            self.tick()

    def _show_life(self, status: Status) -> None:
        self(room_on(self._stream).clip(for_a_log(str(status))))

    def _say(self, line: str) -> None:
        room, line = room_on(self._stream), for_a_log(line)
        if self._verbose or line.startswith(("Results:", "error:")):  # Scripts read these as one line.
            self._print(line)
        elif line.startswith("Broken:"):
            self._print(room.clip(line))
        else:
            self._print("\n".join(room.wrap("", line, hanging=2)))

    def _print(self, text: str) -> None:
        try:
            self._stream.write(f"{text}\n")
            self._stream.flush()
        except OSError:  # Nobody reads it any more. That must not cost the run its results.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


class Bar(Log):
    """One line, which is wiped at the end. What is said stays above it."""

    def __init__(self, stream: TextIO, verbose: bool) -> None:
        super().__init__(stream, verbose)
        self._live = Live(
            console=console_on(stream), auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )

    def close(self) -> None:
        try:
            super().close()
        finally:
            with suppress(OSError):  # The terminal may have been closed.
                self._live.stop()

    def tick(self) -> None:
        if (status := self.status()) or self._live.is_started:
            with suppress(OSError):
                if not self._live.is_started:
                    self._live.start()
                    self._live.console.show_cursor()  # After SIGKILL or Ctrl-Z nobody could bring it back.
                self._live.update(_drawn(status, self._live.console.width) if status else "", refresh=True)

    def _print(self, text: str) -> None:
        with suppress(OSError):
            self._live.console.print(coloured(text))


def _drawn(status: Status, width: int) -> RenderableType:
    row = Table.grid(padding=(0, 1), expand=True)
    row.width = width - 1 - len("^C")  # An echo that wrapped would leave the bar behind.
    row.add_column(width=_BAR_WIDTH)
    row.add_column(no_wrap=True)
    row.add_column(no_wrap=True, overflow="ellipsis", ratio=1)
    words = Text.assemble((printable(status.title), "bold"), f": {printable(status.detail)}" * bool(status.detail))
    bar = ProgressBar(None if status.share is None else 1, status.share or 0, _BAR_WIDTH)
    row.add_row(bar, Text(status.times, "cyan"), words)
    return row


def display_on(stream: TextIO, verbose: bool) -> Log:
    return (Bar if console_on(stream).is_interactive else Log)(stream, verbose)
