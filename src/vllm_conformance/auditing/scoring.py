"""Takes the spooled rollouts through the reference, a batch at a time and a checkpoint at a time."""

import pickle
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import IO, Any

from vllm_conformance.auditing.asking import Question, answer, question, rival_jobs
from vllm_conformance.auditing.inspection import Audited, Batch
from vllm_conformance.auditing.options import AuditOptions
from vllm_conformance.auditing.replies import completion_of
from vllm_conformance.auditing.spool import Spool
from vllm_conformance.contract.target import Target
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.reference.jobs import Job, Orders, Scores
from vllm_conformance.reference.launch import orders_for, score_batches
from vllm_conformance.reference.left_out import LeftOut
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.servers.process import PROGRESS_SECONDS, Say
from vllm_conformance.wire.policy import Policy

BATCH_TOKENS = 32_000
"""Enough for the pooled limits to bite, and little enough to hold three batches in memory."""
_SMALL_BATCH = 1_000
_BATCHES_IN_A_BUDGET = 8
_PASSES_OF_THE_FIRST = 2.5
"""The first checkpoint's work, in passes of another: it is scored again in the engine's precision."""


class Scoring:
    def __init__(
        self, spool: Spool, entries: Sequence[ModelEntry], target: Target, options: AuditOptions, say: Say
    ) -> None:
        self._spool, self._entries, self._target, self._options, self._say = spool, entries, target, options, say
        self._tokens_a_second = 0.0
        self._told = time.monotonic()
        self.left_out = LeftOut()
        self.summary: dict[str, Any] = {}
        """What the reference process says about itself."""

    def batches(self, deadline: float | None) -> Iterator[Batch]:
        """The other checkpoints come first and leave their scores on disk, since only one is in memory at a time."""
        due, *others = orders = [self._orders(entry) for entry in self._entries]
        dealt: list[list[int]] = []
        plan: Iterable[list[int]] = self._dealing(dealt, deadline, len(others) + _PASSES_OF_THE_FIRST if others else 1)
        with ExitStack() as stack:
            files: dict[Policy, IO[bytes]] = {}
            for entry, its in zip(self._entries[1:], orders[1:], strict=True):
                file = files[Policy(entry.name)] = stack.enter_context(tempfile.TemporaryFile())
                for _, scores in self._scored(entry, its, plan, rival_jobs, LeftOut()):
                    pickle.dump(scores, file)
                file.seek(0)
                plan = dealt
            entry, moe = self._entries[0], bool(self._target.model and self._target.model.moe)
            for questions, scores in self._scored(entry, due, plan, _jobs, self.left_out):
                rivals = {policy: pickle.load(file) for policy, file in files.items()}
                noise, dtype = self._options.noise, self.summary["dtype"]
                answer(questions, scores, rivals, self.summary["fits"], noise, self.left_out)
                own, replayed = (Tolerance.for_reference(noise, dtype, each, entry.tolerance) for each in (moe, False))
                yield Batch([each.member for each in questions], own, replayed)

    def _orders(self, entry: ModelEntry) -> Orders:
        assert self._target.model
        options, size, precision = self._options, self._target.model.vocab_size, str(self._target.precision)
        return orders_for(
            entry, options.reference, options.reference_dtype, size, self._say, precision, self._spool.longest
        )

    def _dealing(self, dealt: list[list[int]], deadline: float | None, work: float) -> Iterator[list[int]]:
        """Under a deadline, a random sample that this pass finishes in its share of the time. `work` is that of all
        passes, in passes like this one."""
        spool, started, batch, tokens = self._spool, time.monotonic(), list[int](), 0
        seconds = None if deadline is None else (deadline - started) / work
        left = sum(map(spool.tokens, range(len(spool))))
        for nth in range(len(spool)) if seconds is None else spool.shuffled(self._options.seed):
            batch.append(nth)
            tokens, left = tokens + spool.tokens(nth), left - spool.tokens(nth)
            size = BATCH_TOKENS
            if seconds is not None:
                size = min(size, max(int(self._tokens_a_second * seconds / _BATCHES_IN_A_BUDGET), _SMALL_BATCH))
            # A small last batch would have too few tokens for the pooled limits.
            if not left or (tokens >= size and 2 * left >= size):
                dealt.append(batch)
                yield batch
                # Two batches are under way by now.
                ahead = tokens / self._tokens_a_second if self._tokens_a_second else 0.0
                if seconds is not None and time.monotonic() - started + 2 * ahead > seconds:
                    return
                batch, tokens = [], 0

    def _scored(
        self,
        entry: ModelEntry,
        orders: Orders,
        plan: Iterable[list[int]],
        jobs_of: Callable[[Sequence[Question]], list[Job]],
        left_out: LeftOut,
    ) -> Iterator[tuple[list[Question], list[Scores]]]:
        waiting, done = deque[list[Question]](), 0

        def asked() -> Iterator[list[Job]]:
            for batch in plan:
                waiting.append([question(self._member(nth), self._target, left_out) for nth in batch])
                yield jobs_of(waiting[-1])

        def tell(_: float = 0.0) -> None:
            if time.monotonic() - self._told >= PROGRESS_SECONDS:
                self._told = time.monotonic()
                self._say(f"Scored {done:,} of {len(self._spool):,} rollouts with {entry.name}")

        self._say(f"Scoring {len(self._spool):,} rollouts with {entry.name}")
        with closing(score_batches(orders, asked(), tell)) as answers:
            for self.summary, scores in answers:
                questions = waiting.popleft()
                tokens = sum(self._spool.tokens(each.member.nth) for each in questions)
                self._tokens_a_second = tokens / max(self.summary.pop("busy_seconds"), 1e-3)
                done += len(questions)
                tell()
                yield questions, scores

    def _member(self, nth: int) -> Audited:
        rollout = self._spool[nth]
        return Audited(nth, rollout, completion_of(rollout, nth, self._options.sampling))


def _jobs(questions: Sequence[Question]) -> list[Job]:
    return [job for each in questions for job in each.jobs]
