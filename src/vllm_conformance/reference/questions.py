"""Turns recorded outputs and prompts into jobs, or says why the reference cannot repeat them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from vllm_conformance.checks.filters import LOWEST_TEMPERATURE
from vllm_conformance.checks.mode import look_like_logits
from vllm_conformance.checks.routing import sound_routing
from vllm_conformance.checks.rows import Rows
from vllm_conformance.contract.target import Target
from vllm_conformance.reference.jobs import Job
from vllm_conformance.reference.left_out import LeftOut, Source
from vllm_conformance.reference.sample import asks_for_logprobs, sources_of
from vllm_conformance.wire.completion import MASKED, Completion, Position, Reply
from vllm_conformance.wire.request import NEUTRAL, Request
from vllm_conformance.wire.table import MISSING, Table, count_distinct


@dataclass(frozen=True)
class Asked:
    """The server's scores along one output or one prompt, and the job that repeats them."""

    source: Completion | Reply
    positions: Sequence[Position]
    job: Job

    def up_to(self, length: int) -> "Asked":
        job = self.job.up_to(length)
        return self if job is self.job else Asked(self.source, _Positions(self.source, len(job.ids)), job)


class _Positions(Sequence[Position]):
    """A source's first positions, which serve as a list. They are made when read, since they take much memory."""

    def __init__(self, source: Source, count: int) -> None:
        self._source, self._count = source, count

    @cached_property
    def _listed(self) -> list[Position]:
        source = self._source
        return (source.positions if isinstance(source, Completion) else source.prompt_positions)[: self._count]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._listed[index]

    def __eq__(self, other: object) -> bool:
        return self._listed == other

    def __add__(self, other: Iterable[Position]) -> list[Position]:
        return [*self._listed, *other]

    def __radd__(self, other: Iterable[Position]) -> list[Position]:
        return [*other, *self._listed]

    def __repr__(self) -> str:
        return repr(self._listed)


def questions(replies: Iterable[Reply], target: Target) -> Iterator[Asked]:
    """Everything recorded that the reference can repeat, with exact repeats left out."""
    sources, left_out = (source for reply in replies for source in sources_of(reply)), LeftOut()
    return ask(with_known_context(sources, target, left_out), target, left_out)


def with_known_context(sources: Iterable[Source], target: Target, left_out: LeftOut) -> Iterator[Source]:
    """Those whose tokens are all that the model was given."""
    assert target.model
    for source in sources:
        tokens = source.prompt_ids + (source.token_ids if isinstance(source, Completion) else [])
        maybe_cut = source.request.prompt and source.request.params.get("truncate_prompt_tokens")
        if _has_media(source.request):
            left_out.add("images", source)
        elif maybe_cut or not (source.prompt_ids and min(tokens) >= 0 and max(tokens) < target.model.vocab_size):
            left_out.add("unknown_ids" if asks_for_logprobs(source) else "no_logprobs", source)
        else:
            yield source


def ask(sources: Iterable[Source], target: Target, left_out: LeftOut) -> Iterator[Asked]:
    seen: set[int] = set()
    for source in sources:
        table = source.table if isinstance(source, Completion) else source.prompt_table
        reason = _why_not_compared(source, table, target)
        ids, served = (Rows.of([], int), Rows.of([])) if reason else _listed(table)
        if isinstance(source, Completion):
            job = _of_output(source, ids, served, target)
        else:
            # Prompts follow a logits mode from 0.26 on.
            logits = target.mode.logits and look_like_logits(source.prompt_positions)
            job = Job(source.prompt_ids[:-1], 0, ids, served, logits)
        arrays = (each.tobytes() for each in (ids.flat, ids.lengths, served.flat))
        key = hash((*job.tokens, *arrays, repr(replace(job, tokens=[], ids=[], served=[]))))
        if reason or key in seen:
            left_out.add(reason or "repeat", source)
        if (job.ids or job.routing) and key not in seen:
            seen.add(key)
            yield Asked(source, _Positions(source, len(ids)), job)


def _why_not_compared(source: Source, table: Table, target: Target) -> str | None:
    assert target.model
    params, is_output = source.request.params, isinstance(source, Completion)
    if not table:
        lacks_some = asks_for_logprobs(source) and (is_output or len(source.prompt_ids) > 1)
        return "bad_logprobs" if lacks_some else "no_logprobs"
    if is_output and has_grammar(params):
        return "grammar"
    repeatable = all(params.get(name) is not None for name in NEUTRAL) and not params.get("bad_words")
    if is_output and target.mode.processed and not repeatable:
        return "settings"
    listed = table.alternatives.token_ids[table.alternatives.token_ids != MISSING]
    return None if ((listed >= 0) & (listed < target.model.vocab_size)).all() else "unknown_ids"


def has_grammar(params: dict[str, Any]) -> bool:
    """A grammar masks the logits before even the raw logprobs are taken."""
    formatted = params.get("response_format") not in (None, {"type": "text"})
    return formatted or "structured_outputs" in params or params.get("tool_choice") not in (None, "none", "auto")


def _has_media(request: Request) -> bool:
    contents = (message.get("content") for message in request.messages if isinstance(message, dict))
    parts = (part for content in contents if isinstance(content, list) for part in content if isinstance(part, dict))
    return bool(request.extra.get("features")) or any("text" not in part for part in parts)


def _listed(table: Table) -> tuple[Rows, Rows]:
    """The ids and scores at each position: the token that came, then the others that are not masked."""
    own, others = table.own, table.alternatives
    well_labelled = count_distinct(others.token_ids) == table.counts
    kept = well_labelled[:, None] & (others.logprobs > MASKED) & (others.token_ids != own.token_ids[:, None])
    kept = np.column_stack([np.ones(len(table), bool), kept])
    ids = Rows(np.column_stack([own.token_ids, others.token_ids])[kept], kept.sum(1))
    return ids, ids.holding(np.column_stack([own.logprobs, others.logprobs])[kept].clip(max=-MASKED))


def _of_output(completion: Completion, ids: Rows, served: Rows, target: Target) -> Job:
    params = completion.params
    replayable = target.has("routing_replay") and "routed_experts_prompt_start" not in params
    return Job(
        completion.prompt_ids + completion.token_ids[:-1],
        len(completion.prompt_ids) - 1,
        ids,
        served,
        logits=target.mode.logits,
        sampler=_sampler(params, target) if target.mode.processed and ids else None,
        temperature=max(params.get("temperature") or 1.0, LOWEST_TEMPERATURE),
        routing=completion.routed_experts if replayable and sound_routing(completion, target) is not None else None,
    )


def _sampler(params: dict[str, Any], target: Target) -> dict[str, Any]:
    return params | {"stop_token_ids": [*(params.get("stop_token_ids") or ()), *target.eos_ids]}
