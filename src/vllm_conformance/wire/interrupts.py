"""Keeps Ctrl-C and SIGTERM from cutting short the call that undoes a pause or a sleep."""

from collections.abc import Iterator
from contextlib import contextmanager

_waiting: list[bool] = []
"""For each open `postponing_interrupts`, outermost first: whether an interrupt waits for its end."""


def interrupt() -> None:
    """For a signal handler that has called the run off, so that every wait for the server ends by itself."""
    if not _waiting:
        raise KeyboardInterrupt
    _waiting[0] = True


@contextmanager
def postponing_interrupts() -> Iterator[None]:
    """A `finally` is not enough: a signal can land in it, or land in the event loop and fail a later call."""
    _waiting.append(False)
    try:
        yield
    finally:
        if _waiting.pop():
            raise KeyboardInterrupt
