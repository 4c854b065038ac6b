"""How work says what it is doing. All of it goes through the `say` that it was given.

Any function that takes a line will do as `say`: it gets each step's title, and a line now and then. A `Progress` is
a `say` that also knows of tasks, so that it can draw a bar or pass them on to a parent process.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vllm_conformance.progress.tasks import Status, Task

Say = Callable[[str], None]

TICK_SECONDS = 0.2
_FIRST_SILENCE, _LONGEST_SILENCE = 30.0, 900.0
_MOST_FAULTS = 5


class Progress:
    """Calling it says a line that the user must see."""

    def __init__(self, write: Say, verbose: bool = True) -> None:
        self._write = write
        self._verbose = verbose
        self._tasks: list[Task] = []
        self._started = time.monotonic()
        self._due = _FIRST_SILENCE
        self._faults = 0

    def __call__(self, line: str) -> None:
        self._write(line)

    def mention(self, line: str) -> None:
        if self._verbose:
            self(line)

    def announce(self, fault: str) -> None:
        """One fault can break dozens of clauses, and the last screen sorts that out."""
        self._faults += 1
        if self._verbose or self._faults <= _MOST_FAULTS:
            self(f"Broken:   {fault}")
        elif self._faults == _MOST_FAULTS + 1:
            self("Broken:   more, which the end of the run will tell")

    def begin(self, title: str) -> Task:
        self._tasks.append(task := Task(title))
        return task

    def end(self, task: Task) -> None:
        self._tasks.remove(task)
        for outer in self._tasks[-1:]:
            outer.waited += task.seconds

    def status(self) -> Status | None:
        """Of the innermost task. Another thread may end that at any moment."""
        return next((task.status() for task in self._tasks[-1:]), None)

    def tick(self) -> None:
        """Each silence is as long as all the time before it, so that a log of hours shows life and stays short."""
        if (seconds := time.monotonic() - self._started) >= self._due and (status := self.status()):
            self._due = seconds + min(seconds, _LONGEST_SILENCE)
            self._show_life(status)

    def _show_life(self, status: Status) -> None:
        self(str(status))

    def nudge(self) -> None:
        """Work calls this as it goes, since a plain `say` is called from no thread of ours."""
        self.tick()


def progress_of(say: Say) -> Progress:
    return say if isinstance(say, Progress) else Progress(say)


def mention(say: Say, line: str) -> None:
    """A detail, which the commands print only with -v."""
    progress_of(say).mention(line)


class Work:
    """What `working` gives to the work, to report with."""

    def __init__(self, progress: Progress, task: Task) -> None:
        self._progress, self.task = progress, task

    def report(self, detail: str = "", share: float | None = None) -> None:
        self.task.detail = detail
        if share is not None:
            self.task.reach(share)
        self._progress.nudge()


@contextmanager
def working(say: Say, title: str, opening: str | None = None) -> Iterator[Work]:
    """`opening` is mentioned in place of the title. If it is empty, nothing is."""
    progress = progress_of(say)
    if opening != "":
        progress.mention(opening or title)
    task = progress.begin(title)
    try:
        yield Work(progress, task)
    finally:
        progress.end(task)
