"""Our own format. `schemas/rollout.schema.json` describes it."""

from collections.abc import Iterator
from typing import Any

import msgspec

from vllm_conformance.rollout_files.fields import (
    Ids,
    Label,
    Logprobs,
    Mask,
    Place,
    encoded_routing,
    fields_in_memory,
    fields_of,
    flags,
    printable,
    sound_rollout,
)
from vllm_conformance.rollout_files.rollout import Rollout
from vllm_conformance.rollout_files.sampling import stated_sampling


class Line(msgspec.Struct):
    prompt_token_ids: Ids
    token_ids: Ids
    logprobs: Logprobs | None
    id: Label | None = None
    finish_reason: str | None = None
    sampling_params: dict[str, Any] | None = None
    loss_mask: Mask | None = None
    trainer_logprobs: Logprobs | None = None
    routed_experts: Any = None


def read_line(record: dict[str, Any], place: Place) -> Iterator[Rollout]:
    yield _rollout(fields_of(record, Line), place)


def read_record(record: Any, place: Place) -> Iterator[Rollout]:
    yield _rollout(fields_in_memory(record, Line), place)


def _rollout(line: Line, place: Place) -> Rollout:
    return sound_rollout(
        place,
        line.prompt_token_ids,
        line.token_ids,
        line.logprobs or [],
        None if line.loss_mask is None else flags(line.loss_mask, "loss_mask"),
        line.trainer_logprobs,
        line.id,
        finish_reason=printable(line.finish_reason or "").strip().lower() or None,
        sampling_params=stated_sampling(line.sampling_params, "sampling_params"),
        routed_experts=encoded_routing(line.routed_experts, "routed_experts"),
    )
