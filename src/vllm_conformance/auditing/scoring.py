"""Takes the spooled rollouts through the reference, a batch at a time and a checkpoint at a time."""

import math
import pickle
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from vllm_conformance.auditing.asking import Question, answer, question, rival_jobs
from vllm_conformance.auditing.inspection import Audited, Batch
from vllm_conformance.auditing.options import AuditOptions
from vllm_conformance.auditing.replies import completion_of
from vllm_conformance.auditing.spool import Spool, size_of
from vllm_conformance.contract.target import Target
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.progress import working
from vllm_conformance.reference.jobs import Job, Orders, Scores
from vllm_conformance.reference.launch import orders_for, score_batches
from vllm_conformance.reference.left_out import LeftOut
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.servers.process import Say
from vllm_conformance.servers.weight_sizes import parameters_in
from vllm_conformance.wire.policy import Policy

_BATCH_TOKENS = 16_000
_JUDGED_TOKENS, _JUDGED_ROLLOUTS, _MOST_HELD_TOKENS = 16_000, 8, 500_000
"""So many are judged together, so that the pooled limits bite and a rollout has others to be held against."""
_SMALL_BATCH = 1_000
_BATCHES_IN_A_BUDGET = 8
_PASSES_OF_THE_FIRST = 2.5
"""The first checkpoint's work, in passes of another: it is scored again in the engine's precision."""


class Scoring:
    def __init__(
        self, spool: Spool, entries: Sequence[ModelEntry], target: Target, options: AuditOptions, say: Say
    ) -> None:
        """It fetches and checks every checkpoint, so that a bad one is named before any work. `spool` may be empty."""
        self._spool, self._entries, self._target, self._options, self._say = spool, entries, target, options, say
        self._orders = [self._checked_orders(entry) for entry in entries]
        self._tokens, self._busy_seconds = 0, 0.0
        """Of the pass that is under way."""
        self.left_out = LeftOut()
        self.summary: dict[str, Any] = {}
        """What the reference process says about itself."""

    def batches(self, seconds: float | None) -> Iterator[Batch]:
        """`seconds` is the time for all passes. A batch is held back until the next is whole, so that it can take in
        a remainder that is too small to judge."""
        whole, growing = list[Audited](), list[Audited]()
        for members in self._members(seconds):
            if _is_enough(growing := growing + members):
                yield from [self._batch(whole)] if whole else []
                whole, growing = growing, []
        yield self._batch(whole + growing)

    def _batch(self, members: list[Audited]) -> Batch:
        assert self._target.model
        noise, dtype, given = self._options.noise, self.summary["dtype"], self._entries[0].tolerance
        own, replayed = (Tolerance.for_reference(noise, dtype, moe, given) for moe in (self._target.model.moe, False))
        return Batch(members, own, replayed)

    def _members(self, seconds: float | None) -> Iterator[list[Audited]]:
        """The other checkpoints come first and leave their scores on disk, since only one is in memory at a time."""
        due, *others = [replace(each, longest=self._spool.longest) for each in self._orders]
        dealt: list[list[int]] = []
        work = len(others) + _PASSES_OF_THE_FIRST if others else 1
        one_pass = seconds and seconds / work
        plan: Iterable[list[int]] = self._dealing(dealt, one_pass)
        with ExitStack() as stack:
            files: dict[Policy, IO[bytes]] = {}
            for entry, its in zip(self._entries[1:], others, strict=True):
                file = files[Policy(entry.name)] = stack.enter_context(tempfile.TemporaryFile())
                for _, scores in self._scored(entry, its, plan, rival_jobs, LeftOut(), one_pass):
                    pickle.dump(scores, file)
                file.seek(0)
                plan = dealt
            rest = one_pass and one_pass * (work - len(others))
            for questions, scores in self._scored(self._entries[0], due, plan, _jobs, self.left_out, rest):
                rivals = {policy: pickle.load(file) for policy, file in files.items()}
                answer(questions, scores, rivals, self.summary["fits"], self._options.noise, self.left_out)
                yield [each.member for each in questions]

    def _checked_orders(self, entry: ModelEntry) -> Orders:
        assert self._target.model
        options, size, precision = self._options, self._target.model.vocab_size, str(self._target.precision)
        orders = orders_for(entry, options.reference, options.reference_dtype, size, self._say, precision, 0)
        parameters_in(Path(orders.location))
        return orders

    def _dealing(self, dealt: list[list[int]], seconds: float | None) -> Iterator[list[int]]:
        """With `seconds`, a random sample that this pass takes about so long to score."""
        spool, batch, tokens, so_far = self._spool, list[int](), 0, 0
        total = sum(map(spool.tokens, range(len(spool))))
        for nth in range(len(spool)) if seconds is None else spool.shuffled(self._options.seed):
            batch.append(nth)
            tokens, so_far = tokens + spool.tokens(nth), so_far + spool.tokens(nth)
            size, affordable = _BATCH_TOKENS, total
            if seconds is not None:
                speed = self._tokens / self._busy_seconds if self._tokens else 0.0
                size = min(size, max(int(speed * seconds / _BATCHES_IN_A_BUDGET), _SMALL_BATCH))
                affordable = min(total, int(speed * seconds)) if speed else total
            if tokens >= size or so_far >= affordable:
                dealt.append(batch)
                yield batch
                batch, tokens = [], 0
            if so_far >= affordable:
                return

    def _scored(
        self,
        entry: ModelEntry,
        orders: Orders,
        plan: Iterable[list[int]],
        jobs_of: Callable[[Sequence[Question]], list[Job]],
        left_out: LeftOut,
        seconds: float | None,
    ) -> Iterator[tuple[list[Question], list[Scores]]]:
        waiting = deque[list[Question]]()
        self._tokens, self._busy_seconds = 0, 0.0
        total = sum(map(self._spool.tokens, range(len(self._spool))))

        def asked() -> Iterator[list[Job]]:
            for batch in plan:
                waiting.append([question(self._member(nth), self._target, left_out) for nth in batch])
                yield jobs_of(waiting[-1])

        def tell(of_the_batch: float) -> None:
            if tokens := self._tokens + (of_the_batch and of_the_batch * self._tokens_in(waiting[0])):
                # A budget ends the sample long before the last token, so the pace would mislead.
                work.report(f"{math.floor(100 * tokens / total)}% of the tokens", None if budget else tokens / total)
            else:
                work.report("loading the model")

        budget = self._options.budget
        sample = f"a {budget:g}-minute sample of " if budget else ""
        title = f"Scoring {sample}{len(self._spool):,} rollouts with {entry.name}"
        with working(self._say, title) as work, closing(score_batches(orders, asked(), tell)) as answers:
            work.task.expect(None, seconds)
            for self.summary, scores in answers:
                questions = waiting.popleft()
                self._tokens += self._tokens_in(questions)
                self._busy_seconds += max(self.summary.pop("busy_seconds"), 1e-3)
                tell(0.0)
                yield questions, scores

    def _tokens_in(self, questions: Sequence[Question]) -> int:
        return sum(self._spool.tokens(each.member.nth) for each in questions)

    def _member(self, nth: int) -> Audited:
        rollout = self._spool[nth]
        return Audited(nth, rollout, completion_of(rollout, nth, self._options.sampling))


def _is_enough(members: Sequence[Audited]) -> bool:
    judged = sum(len(each.engine.job.ids) for each in members if each.engine)
    held = sum(size_of(each.rollout) for each in members)
    return (judged >= _JUDGED_TOKENS and len(members) >= _JUDGED_ROLLOUTS) or held >= _MOST_HELD_TOKENS


def _jobs(questions: Sequence[Question]) -> list[Job]:
    return [job for each in questions for job in each.jobs]
