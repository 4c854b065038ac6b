"""prime-rl's token exports, and its traces, which hold each conversation as a tree of messages."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from vllm_conformance.rollout_files.fields import (
    Ids,
    Label,
    Logprobs,
    Mask,
    Place,
    UnreadableError,
    fields_of,
    first_trained,
    flags,
    floats,
    printable,
    require_one_each,
    sound_rollout,
)
from vllm_conformance.rollout_files.rollout import Rollout
from vllm_conformance.rollout_files.sampling import stated_sampling
from vllm_conformance.wire.table import Flags, Floats

_TRAINER = "prime-rl"
_NO_IDS = (
    "it is a prime-rl trace without token ids, as an evaluation writes them. "
    "Audit the training traces, or set enable_token_export"
)
_COUNTED_WITHIN_A_CALL = (
    *("presence_penalty", "frequency_penalty", "min_tokens", "bad_words", "structured_outputs"),
    *("repetition_detection", "thinking_token_budget"),
)


class _Export(msgspec.Struct):
    """Supervised data, whose `training_mode` is `sft`, is not judged."""

    token_ids: Ids
    loss_mask: Mask
    inference_logprobs: Logprobs
    trainer_logprobs: Logprobs | None = None
    training_mode: str | None = None


class _Node(msgspec.Struct):
    """These are the keys of each message in `nodes`; settings and finish reasons come from `calls`. Turns along a
    branch that have the same settings and ending count as one rollout. A finding names the trace's id, or `ID/NODE` if
    the trace has several rollouts."""

    parent: int | None = None
    sampled: bool = False
    token_ids: Ids = []
    mask: list[bool] = []
    logprobs: Logprobs = []
    """Only where the mask is true, as are the trainer's."""
    trainer_logprobs: Logprobs | None = None


class _Call(msgspec.Struct):
    node: int | None = None
    sampling: dict[str, Any] | None = None
    finish_reason: str | None = None


class _Trace(msgspec.Struct):
    id: Label | None = None
    nodes: list[_Node] = []
    calls: list[_Call] = []
    mm_token_type_id_map: dict[str, int] = {}
    """The placeholder ids of images and videos."""


class _Episode(msgspec.Struct):
    traces: list[_Trace]


class _Turn(msgspec.Struct):
    """A message that the model wrote, with the facts of its call."""

    index: int
    node: _Node
    sampling: dict[str, Any] | None
    finish_reason: str | None

    def likeness(self) -> tuple[Any, ...] | None:
        """Turns that share it can be judged as one rollout, in one pass, since the last ends as each of them does."""
        node, settings = self.node, self.sampling or {}
        if self.finish_reason not in ("stop", None) or any(map(settings.get, _COUNTED_WITHIN_A_CALL)):
            return None
        if len(node.logprobs) != sum(node.mask) or sum(node.mask) > settings.get("max_tokens", len(node.mask)):
            return None
        return settings, self.finish_reason, node.token_ids[-1], node.trainer_logprobs is None


def read_token_export(record: dict[str, Any], place: Place) -> Iterator[Rollout]:
    line = fields_of(record, _Export)
    ids, logprobs, trainers = line.token_ids, line.inference_logprobs, line.trainer_logprobs
    mask = flags(line.loss_mask, "loss_mask")
    require_one_each(len(ids), loss_mask=mask, inference_logprobs=logprobs, trainer_logprobs=trainers)
    start = first_trained(mask)
    counts = mask[start:] & (line.training_mode != "sft")  # The policy did not write supervised data.
    yield sound_rollout(
        place, ids[:start], ids[start:], logprobs[start:], counts, trainers and trainers[start:], trainer=_TRAINER
    )


def read_traces(record: dict[str, Any], place: Place) -> Iterator[Rollout]:
    """A line is an episode with its traces, or one trace."""
    for trace in fields_of(record, _Episode).traces if "traces" in record else [fields_of(record, _Trace)]:
        runs = _runs_of_turns(trace)
        for turns in runs:
            label = trace.id if trace.id is None or len(runs) == 1 else f"{trace.id}/{turns[-1].index}"
            yield _joined(trace, turns, label, place)


def _runs_of_turns(trace: _Trace) -> list[list[_Turn]]:
    """Each turn is in one run, so that what two branches share counts once."""
    calls = {call.node: call for call in trace.calls}
    runs: list[list[_Turn]] = []
    run_above: dict[int | None, tuple[list[_Turn], _Turn] | None] = {None: None}
    for index, node in enumerate(trace.nodes):
        if node.parent not in run_above:
            raise UnreadableError(f"the parent of nodes[{index}] is not an earlier node")
        if node.sampled and not any(each.token_ids for each in (node, *trace.nodes[:1])):
            raise UnreadableError(_NO_IDS)
        require_one_each(len(node.token_ids), **{f"nodes[{index}].mask": node.mask})
        require_one_each(sum(node.mask), **{f"nodes[{index}].trainer_logprobs": node.trainer_logprobs})
        run_above[index] = above = run_above[node.parent]
        if not any(node.mask):
            continue
        call = calls.get(index, _Call())
        # The client says tool_calls where the engine said stop.
        finish = printable(call.finish_reason or "").lower().replace("tool_calls", "stop") or None
        turn = _Turn(index, node, stated_sampling(call.sampling, "sampling"), finish)
        if above and above[0][-1] is above[1] and turn.likeness() and turn.likeness() == above[1].likeness():
            run = above[0]
        else:
            runs.append(run := [])
        run.append(turn)
        run_above[index] = run, turn
    return runs


def _joined(trace: _Trace, turns: list[_Turn], label: str | int | None, place: Place) -> Rollout:
    last, own = turns[-1], {turn.index for turn in turns}
    path = [last.index]
    while (parent := trace.nodes[path[-1]].parent) is not None:
        path.append(parent)
    nodes = [(index in own, trace.nodes[index]) for index in reversed(path)]
    ids = [*chain.from_iterable(node.token_ids for _, node in nodes)]
    if trace.mm_token_type_id_map and not trace.mm_token_type_id_map.keys().isdisjoint(map(str, set(ids))):
        raise UnreadableError("it has images or video, and the audit scores only text")
    mask = np.concatenate([np.array(node.mask, bool) & is_own for is_own, node in nodes])
    start = first_trained(mask)
    logprobs = _spread([turn.node.logprobs for turn in turns], mask[start:])
    trainers = last.node.trainer_logprobs and _spread([t.node.trainer_logprobs or [] for t in turns], mask[start:])
    sampling = last.sampling
    if sampling and len(turns) > 1:  # Each turn kept to this limit, and their sum need not.
        sampling = {name: value for name, value in sampling.items() if name != "max_tokens"}
    return sound_rollout(
        place,
        ids[:start],
        ids[start:],
        logprobs,
        mask[start:],
        trainers,
        label,
        finish_reason=last.finish_reason,
        sampling_params=sampling,
        trainer=_TRAINER,
    )


def _spread(parts: list[Logprobs], mask: Flags) -> Floats:
    """Too few or too many stay as they are, for the rule on their count."""
    values = floats([*chain.from_iterable(parts)])
    if len(values) != mask.sum():
        return values
    spread = np.zeros(len(mask))
    spread[mask] = values
    return spread
