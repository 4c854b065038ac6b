"""NeMo-RL's `train_data_stepN.jsonl`. A line is a padded batch of one, so each value is wrapped in a list."""

from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from vllm_conformance.rollout_files.fields import (
    Ids,
    Logprobs,
    Mask,
    Place,
    UnreadableError,
    fields_of,
    first_trained,
    flags,
    require_one_each,
    sound_rollout,
)
from vllm_conformance.rollout_files.rollout import Rollout

_NO_IDS = (
    "it is a NeMo-RL log without token ids. They are in train_data_stepN.jsonl, "
    "from a release that logs token_ids and token_loss_mask"
)


class _Line(msgspec.Struct):
    """A sample whose `sample_loss_mask` is 0 is not judged. That includes the worst ones, if
    `seq_logprob_error_threshold` has dropped them."""

    token_ids: tuple[Ids]
    input_lengths: tuple[Annotated[int, msgspec.Meta(ge=0)]]
    token_loss_mask: tuple[Mask]
    generation_logprobs: tuple[Logprobs]
    sample_loss_mask: tuple[float | bool] = (1.0,)
    prev_logprobs: tuple[Logprobs] | None = None


def read_step_log(record: dict[str, Any], place: Place) -> Iterator[Rollout]:
    if "token_ids" not in record:
        raise UnreadableError(_NO_IDS)
    line = fields_of(record, _Line)
    (ids,), (end,), (logprobs,) = line.token_ids, line.input_lengths, line.generation_logprobs
    mask, trainers = flags(line.token_loss_mask[0], "token_loss_mask"), line.prev_logprobs and line.prev_logprobs[0]
    require_one_each(len(ids), token_loss_mask=mask, generation_logprobs=logprobs, prev_logprobs=trainers)
    if end > len(ids):
        raise UnreadableError(f"input_lengths is {end:,}, and it has {len(ids):,} token_ids")
    start = first_trained(mask[:end])
    # A step that needs no logprobs from the trainer logs zeros in their place.
    is_computed = trainers and any(value != 0 for value in trainers)
    yield sound_rollout(
        place,
        ids[:start],
        ids[start:end],
        logprobs[start:end],
        mask[start:end] & (line.sample_loss_mask[0] != 0),
        trainers[start:end] if trainers and is_computed else None,
        trainer="NeMo-RL",
    )
