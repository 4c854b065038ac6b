"""The dumps of vime and of slime, from which vime descends: `torch.save` of `{"rollout_id", "samples"}`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np

from vllm_conformance.rollout_files.fields import (
    Ids,
    Label,
    Logprobs,
    Mask,
    Place,
    UnreadableError,
    encoded_routing,
    fields_in_memory,
    flags,
    or_damage,
    sound_rollout,
)
from vllm_conformance.rollout_files.rollout import Found, Rollout

_FINISH_REASONS = {"completed": "stop", "truncated": "length", "aborted": "abort"}


class _Sample(msgspec.Struct):
    """A finding names a sample by its `index` or, if samples share one, by its place in the file. An aborted sample's
    tokens are judged, but not those of one with `remove_sample`."""

    tokens: Ids
    response_length: Annotated[int, msgspec.Meta(ge=0)]
    index: Label | None = None
    rollout_log_probs: Logprobs | None = None
    loss_mask: Mask | None = None
    remove_sample: bool = False
    status: str = ""
    rollout_routed_experts: Any = None
    multimodal_train_inputs: Any = None


def read_dump(dump: Any, file: str) -> Iterator[Found]:
    if not (isinstance(dump, dict) and isinstance(samples := dump.get("samples"), list)):
        raise UnreadableError("it has no list of samples. vime and slime write one with --save-debug-rollout-data")
    read = partial(_read_sample, trainer="slime" if any(map(_came_from_sglang, samples)) else "vime")
    found = [each for line, sample in enumerate(samples, 1) for each in or_damage(read, sample, Place(file, line))]
    # The samples of one agent share an index, and so do those of several evaluation sets.
    ids = [each.id for each in found if isinstance(each, Rollout)]
    is_unique = len(set(ids)) == len(ids)
    return iter([replace(each, id=None) if isinstance(each, Rollout) and not is_unique else each for each in found])


def _came_from_sglang(sample: Any) -> bool:
    """The two formats differ only in the names of their timing events."""
    match sample:
        case {"trace": {"events": list(events)}}:
            names = [each.get("name") for each in events if isinstance(each, dict)]
            return any(isinstance(name, str) and name.startswith("sglang") for name in names)
    return False


def _read_sample(record: Any, place: Place, trainer: str) -> Iterator[Rollout]:
    sample = fields_in_memory(record, _Sample)
    status = sample.status.lower()
    if not sample.tokens and not sample.response_length and status in ("aborted", "failed", "pending"):
        return  # It never reached the engine.
    if not sample.tokens:
        raise UnreadableError("it has no token ids. The generate function must fill sample.tokens")
    if (start := len(sample.tokens) - sample.response_length) < 0:
        raise UnreadableError(
            f"response_length is {sample.response_length:,}, and it has {len(sample.tokens):,} tokens"
        )
    if isinstance(sample.multimodal_train_inputs, dict) and sample.multimodal_train_inputs:
        raise UnreadableError("it has images or video, and the audit scores only text")
    mask = np.ones(sample.response_length, bool) if sample.loss_mask is None else flags(sample.loss_mask, "loss_mask")
    yield sound_rollout(
        place,
        sample.tokens[:start],
        sample.tokens[start:],
        sample.rollout_log_probs or [],
        mask & (not sample.remove_sample),
        id=sample.index,
        finish_reason=_FINISH_REASONS.get(status),
        routed_experts=encoded_routing(sample.rollout_routed_experts, "rollout_routed_experts"),
        trainer=trainer,
    )
