"""Packs cells onto this machine's free GPUs."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from vllm_conformance.commands.child import ChildRun, log_of
from vllm_conformance.commands.matrix.plan import Job
from vllm_conformance.progress import mention, working
from vllm_conformance.servers.gpus import VISIBLE, busy_gpus, gpu_numbering
from vllm_conformance.servers.process import Say

_POLL_SECONDS = 0.2
_CPU = "cpu"


@dataclass
class Local:
    gpus: list[str]
    say: Say

    @property
    def most_gpus(self) -> int:
        return len(self.gpus)

    def run(self, jobs: Sequence[Job], workers: int, ended: Callable[[Job, str], None]) -> None:
        """The largest go first, and smaller ones fill what is left. CPU cells take all the cores, so they queue."""
        waiting = sorted(jobs, key=lambda job: -job.gpus)
        running: list[tuple[Job, ChildRun, list[str]]] = []
        with working(self.say, "Checking cells", opening="") as work, ExitStack() as children:
            try:
                while waiting or running:
                    for job in list(waiting):
                        if held := self._room_for(job, {name for _, _, names in running for name in names}):
                            waiting.remove(job)
                            running.append((job, children.enter_context(self._start(job, held, workers)), held))
                    while waiting and not running:
                        ended(waiting.pop(0), "other jobs have taken the GPUs that it needs")
                    done = len(jobs) - len(waiting) - len(running)
                    doing = [f"{job.name}: {child.status}" for job, child, _ in running if child.status]
                    work.report("; ".join([f"{done} of {len(jobs)} done", *doing]), done / len(jobs))
                    time.sleep(_POLL_SECONDS)
                    for job, child, held in list(running):
                        child.pass_on_faults(self.say, job.name)
                        if child.wait(0) is not None:
                            running.remove((job, child, held))
                            child.finish()
                            ended(job, child.error)
            finally:
                for _, child, _ in running:  # They wind up side by side, since a CI runner does not wait long.
                    child.ask_to_stop()

    def _room_for(self, job: Job, taken: set[str]) -> list[str] | None:
        free = [name for name in (self.gpus if job.gpus else [_CPU]) if name not in taken]
        if len(free) >= job.gpus > 0:  # Someone may have taken one since the matrix began.
            busy = busy_gpus(free)
            free = [name for name in free if name not in busy]
        return free[: job.gpus or 1] if len(free) >= (job.gpus or 1) else None

    def _start(self, job: Job, held: list[str], workers: int) -> ChildRun:
        assert job.options.out
        gpus = ",".join(held) if job.gpus else ""
        mention(self.say, f"Starting {job.name} on {f'GPU {gpus}' if gpus else 'the CPU'}")
        return ChildRun(job.options, workers, log_of(job.options.out), gpu_numbering() | {VISIBLE: gpus})
