"""Turns a saved rollout into jobs for the reference, and sets the scores beside it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vllm_conformance.auditing.inspection import Audited
from vllm_conformance.auditing.replies import completion_of, with_dense_layers_in_place
from vllm_conformance.checks.rows import Rows
from vllm_conformance.contract.target import LogprobsMode, Target
from vllm_conformance.reference.jobs import Job, Scores
from vllm_conformance.reference.left_out import LeftOut
from vllm_conformance.reference.questions import Asked, ask, with_known_context
from vllm_conformance.reference.scored import Scored, with_scores
from vllm_conformance.wire.completion import Completion
from vllm_conformance.wire.policy import Policy
from vllm_conformance.wire.table import Integers

MOST_SURVEYED = 256
"""Of a rollout's tokens. Each takes a sort of the vocabulary."""


@dataclass(frozen=True)
class Question:
    member: Audited
    engine: Asked | None
    trainer: Asked | None
    unpaired: Asked | None = None

    @property
    def jobs(self) -> list[Job]:
        """They have the same tokens, so they share one pass."""
        return [each.job for each in self.sides if each]

    @property
    def sides(self) -> tuple[Asked | None, ...]:
        return self.engine, self.trainer, self.unpaired


def question(member: Audited, target: Target, left_out: LeftOut) -> Question:
    rollout, places = member.rollout, member.rollout.trained
    media = set(target.model.media_ids if target.model else ())
    if media and not media.isdisjoint(rollout.prompt_ids + rollout.token_ids):
        left_out.add("images", member.completion, len(places))
        return Question(member, None, None)
    if target.model and max(_ids_to_edit(member.completion.params), default=0) >= target.model.vocab_size:
        left_out.add("unknown_ids", member.completion, len(places))
        return Question(member, None, None)
    if not (len(places) and any(with_known_context([member.completion], target, left_out))):
        return Question(member, None, None)
    engine, trainer = _asked(with_dense_layers_in_place(member.completion, target), places, target, left_out), None
    engine = engine and replace(engine, job=replace(engine.job, realigns=True))
    if rollout.trainer_logprobs is not None:
        # A trainer divides the logits by the temperature at most, and always normalises them.
        plain = replace(
            rollout, sampling_params={"temperature": member.completion.params["temperature"]}, routed_experts=None
        )
        completion = completion_of(plain, member.nth, None, rollout.trainer_logprobs)
        trainer = _asked(completion, places, replace(target, mode=LogprobsMode(target.mode.processed)), LeftOut())
    return Question(member, engine, trainer, _unpaired(member, target))


def _unpaired(member: Audited, target: Target) -> Asked | None:
    rollout, saved = member.rollout, member.rollout.logprobs
    if len(saved) == len(rollout.token_ids) or not len(places := rollout.trained[rollout.trained < len(saved)]):
        return None
    plain, logprobs = replace(rollout, routed_experts=None), np.resize(saved, len(rollout.token_ids))
    return _asked(completion_of(plain, member.nth, member.completion.params, logprobs), places, target, LeftOut())


def _ids_to_edit(params: Mapping[str, Any]) -> Iterator[int]:
    """A server refuses those outside its vocabulary, but a file can state any."""
    yield from map(int, params.get("logit_bias", ()))
    yield from params.get("allowed_token_ids", ())
    yield from params.get("stop_token_ids", ()) if params.get("min_tokens") else ()


def _asked(completion: Completion, places: Integers, target: Target, left_out: LeftOut) -> Asked | None:
    if (asked := next(ask([completion], target, left_out), None)) is None or not (job := asked.job).ids:
        return asked
    if len(places) < len(job.ids):
        if job.is_edited and places[-1] >= len(places):
            left_out.add("turns", completion, len(places))
            return None
        ones = np.ones(len(places), np.int64)
        ids, served = (Rows(Rows.of(each).flat[places], ones) for each in (job.ids, job.served))
        job = replace(job, ids=ids, served=served, places=places)
    surveyed = np.unique(np.linspace(0, len(places) - 1, MOST_SURVEYED).round().astype(int)).tolist()
    return replace(asked, job=replace(job, surveyed=surveyed, applies_filters=job.compares_shares))


def rival_jobs(questions: Sequence[Question]) -> list[Job]:
    asked = (each.engine for each in questions if each.engine)
    return [replace(each.job, is_rival=True, routing=None) for each in asked]


def answer(
    questions: Sequence[Question],
    scores: Sequence[Scores],
    rivals: Mapping[Policy, Sequence[Scores]],
    fits: int,
    noise: float,
    left_out: LeftOut,
) -> None:
    """Sets each member's `engine`, `trainer` and `unpaired`."""
    found = iter(scores)
    pairs = [[(asked, next(found)) if asked else None for asked in each.sides] for each in questions]

    def scored(side: int) -> Iterator[Scored]:
        own = [pair for both in pairs if (pair := both[side])]
        return with_scores((asked.up_to(fits) for asked, _ in own), (its for _, its in own), noise)

    engines, trainers, unpaired = map(scored, range(3))
    of_rivals = {policy: iter(its) for policy, its in rivals.items()}
    for each in questions:
        if each.engine:
            engine = next(engines)
            theirs = {policy: next(its) for policy, its in of_rivals.items()}
            comparable = {
                policy: replace(engine, scores=its)
                for policy, its in theirs.items()
                if len(its.values) == len(engine.job.ids)
            }
            each.member.engine = replace(engine, rivals=comparable)
            if cut_off := len(each.engine.job.ids) - len(engine.job.ids):
                left_out.add("memory", engine.source, cut_off)
        if each.trainer:
            each.member.trainer = next(trainers)
        if each.unpaired:
            each.member.unpaired = next(unpaired)
