"""A child run's progress, on its way to the parent. It travels between the lines of the child's log."""

import sys
import threading
from contextlib import suppress

import msgspec

from vllm_conformance.progress.display import Log
from vllm_conformance.progress.tasks import Status

_MARK = "\x1e"
"""A control character, so no text that the run has made printable can hold it."""


class Relay(Log):
    """The child's side. Its log has all the details, since nobody has to read it."""

    def __init__(self) -> None:
        super().__init__(sys.stdout, verbose=True)
        self._printing = threading.RLock()

    def announce(self, fault: str) -> None:
        super().announce(fault)
        self._send(fault)

    def tick(self) -> None:
        super().tick()
        self._send(self.status())

    def _send(self, message: Status | str | None) -> None:
        with suppress(UnicodeEncodeError):
            self._print(_MARK + msgspec.json.encode(message).decode())

    def _print(self, text: str) -> None:
        with self._printing:
            super()._print(text)


class Receiver:
    """The parent's side."""

    def __init__(self) -> None:
        self.status: Status | None = None
        self.faults: list[str] = []

    def take(self, line: str) -> str | None:
        """Returns what belongs in the log."""
        text, mark, message = line.partition(_MARK)
        if not mark:
            return line
        try:
            sent = msgspec.json.decode(message, type=Status | str | None)
        except msgspec.DecodeError:  # A clause of the user's own may print anything.
            return line
        if isinstance(sent, str):
            self.faults.append(sent)
        else:
            self.status = sent
        return text or None
