"""Turns recorded replies into jobs, and sets the reference's scores beside the server's."""

import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vllm_conformance.checks.closeness import Comparison
from vllm_conformance.checks.filters import LOWEST_TEMPERATURE
from vllm_conformance.checks.mode import look_like_logits
from vllm_conformance.checks.routing import sound_routing
from vllm_conformance.contract.target import Target
from vllm_conformance.contract.tolerance import MOST_NOISE
from vllm_conformance.reference.jobs import Job, Scores
from vllm_conformance.wire.completion import MASKED, Completion, Position, Reply
from vllm_conformance.wire.request import NEUTRAL

LONGEST_SEQUENCE = 8500
"""Enough to cross a prefill chunk of 8,192. Much longer ones would take more than the weights plus 2 GB."""

_NOISE_WEIGHT = 0.85
"""The limits leave room for other kernels' rounding. Noise needs less, since it was measured on the server itself."""


@dataclass(frozen=True)
class Asked:
    """The server's scores along one output or one prompt, and the job that repeats them."""

    source: Completion | Reply
    positions: list[Position]
    job: Job


@dataclass(frozen=True)
class Scored:
    source: Completion | Reply
    positions: list[Position]
    job: Job
    scores: Scores
    repeats: int = 0
    noise: float = 0.0
    """The server's, between two passes."""

    def comparison(self, rows: list[list[float]], replayed: bool = False) -> Comparison:
        wobble = self.scores.replayed_wobble if replayed else self.scores.wobble
        return Comparison(self.source, None, rows, self.repeats, wobble and [each * self._scale for each in wobble])

    def of_tokens(self, replayed: bool = False) -> Comparison:
        return self._of(slice(1), replayed)

    def of_alternatives(self) -> Comparison:
        return self._of(slice(1, None), replayed=False)

    def _of(self, listed: slice, replayed: bool) -> Comparison:
        rows, healthy = ([row[listed] for row in each] for each in (self.differences(replayed), self.healthy(replayed)))
        return replace(self.comparison(rows, replayed), healthy=healthy)

    @property
    def _scale(self) -> float:
        """A low temperature magnifies rounding along with everything else."""
        return min(1.0, self.job.temperature) if self.job.sampler else 1.0

    def differences(self, replayed: bool = False) -> list[list[float]]:
        """Server minus reference, at each position: first the token that came, then its alternatives."""
        pairs = zip(self.positions, self._reference(replayed), strict=False)
        return [self._row(list(_listed(position).values()), row) for position, row in pairs]

    def healthy(self, replayed: bool = False) -> list[list[float]]:
        """The same for a server that is transformers in this one's precision, with this one's noise."""
        rounded = (self.scores.replayed_rounded if replayed else self.scores.rounded) or []
        spread = _NOISE_WEIGHT * min(self.noise, MOST_NOISE) / math.sqrt(2) / self._scale
        draws = random.Random(hash((*self.job.tokens, self.job.first_row)))

        def with_noise(value: float) -> float:
            # A token that holds nearly all the mass hardly moves.
            exposure = 1.0 if self.job.logits else min(math.sqrt(2) * -math.expm1(min(value, 0)), 1.0)
            return value + draws.gauss(0, spread * exposure)

        pairs = zip(rounded, self._reference(replayed), strict=False)
        return [self._row(list(map(with_noise, values)), row) for values, row in pairs]

    def _reference(self, replayed: bool) -> list[list[float]]:
        return (self.scores.replayed or []) if replayed else self.scores.values

    def _row(self, served: list[float], reference: list[float]) -> list[float]:
        shift = 0.0
        if self._filtered and not self.job.logits:
            # Noise decides where a filter cuts, and so how much the survivors are scaled up: compare their shares.
            if len(served) < 2:
                return []
            shift = float(np.logaddexp.reduce(served) - np.logaddexp.reduce(reference))
        return [(value - shift - again) * self._scale for value, again in zip(served, reference, strict=True)]

    @property
    def _filtered(self) -> bool:
        params = self.job.sampler
        return bool(
            params and params["temperature"] and (params["top_k"] > 0 or params["top_p"] < 1 or params["min_p"])
        )


def questions(replies: Iterable[Reply], target: Target) -> Iterator[Asked]:
    """Everything recorded that the reference can repeat, with exact repeats left out."""
    assert target.model
    seen: set[int] = set()
    for reply in replies:
        for asked in (*_of_prompt(reply, target), *(_of_output(each, target) for each in reply.completions)):
            if asked is None or not (asked.job.ids or asked.job.routing):
                continue
            highest = max(token_id for ids in (asked.job.tokens, *asked.job.ids) for token_id in ids)
            key = hash(repr((asked.job, asked.positions)))
            if highest < target.model.vocab_size and len(asked.job.tokens) <= LONGEST_SEQUENCE and key not in seen:
                seen.add(key)
                yield asked


def with_scores(asked: Iterable[Asked], scores: Iterable[Scores], noise: float = 0.0) -> Iterator[Scored]:
    seen: set[int] = set()
    for each, found in zip(asked, scores, strict=True):
        job = each.job
        context, repeats = hash((type(each.source), *job.tokens[: job.first_row + 1])), 0
        for ids in job.ids:
            context = hash((context, ids[0]))
            repeats += context in seen
            seen.add(context)
        yield Scored(each.source, each.positions, job, found, repeats, noise)


def _listed(position: Position) -> dict[int, float]:
    assert position.own.token_id is not None
    others = {token_id: value for token_id, value in (position.by_token or {}).items() if value > MASKED}
    own = {position.own.token_id: position.own.logprob}
    return {token_id: min(value, -MASKED) for token_id, value in (own | others | own).items()}


def _ids_and_scores(positions: list[Position]) -> tuple[list[list[int]], list[list[float]]]:
    listed = [_listed(position) for position in positions]
    return [list(each) for each in listed], [list(each.values()) for each in listed]


def _of_prompt(reply: Reply, target: Target) -> Iterator[Asked]:
    if positions := reply.prompt_positions:
        # Prompts follow a logits mode from 0.26 on.
        logits = target.mode.logits and look_like_logits(positions)
        yield Asked(reply, positions, Job(reply.prompt_ids[:-1], 0, *_ids_and_scores(positions), logits))


def _of_output(completion: Completion, target: Target) -> Asked | None:
    if not (completion.prompt_ids and completion.token_ids):
        return None
    params = completion.params
    repeatable = not target.mode.processed or (NEUTRAL.keys() <= params.keys() and "bad_words" not in params)
    # A grammar masks the logits before even the raw logprobs are taken.
    positions = completion.positions if repeatable and "structured_outputs" not in params else []
    replayable = target.has("routing_replay") and "routed_experts_prompt_start" not in params
    job = Job(
        completion.prompt_ids + completion.token_ids[:-1],
        len(completion.prompt_ids) - 1,
        *_ids_and_scores(positions),
        logits=target.mode.logits,
        sampler=_sampler(params, target) if target.mode.processed and positions else None,
        temperature=max(params.get("temperature") or 1.0, LOWEST_TEMPERATURE),
        routing=completion.routed_experts if replayable and sound_routing(completion, target) is not None else None,
    )
    return Asked(completion, positions, job)


def _sampler(params: dict[str, Any], target: Target) -> dict[str, Any]:
    return params | {"stop_token_ids": [*params.get("stop_token_ids", ()), *target.eos_ids]}
