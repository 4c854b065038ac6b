"""Puts a saved rollout into the form of a server's reply."""

from dataclasses import replace
from typing import Any

import numpy as np

from vllm_conformance.checks.routing import dense_layers, shaped
from vllm_conformance.contract.target import Target
from vllm_conformance.rollout_files.rollout import Rollout
from vllm_conformance.wire.completion import Completion
from vllm_conformance.wire.exchange import Exchange
from vllm_conformance.wire.npy import encode_array
from vllm_conformance.wire.request import NEUTRAL, Request
from vllm_conformance.wire.table import MISSING, Floats, Scores, Table

_SENDER = "rollout.saved"
_PATH = "/saved"
"""It is no route of vLLM's, so no known fault is recognised: their symptoms are in the bodies, which nobody saved."""


def completion_of(
    rollout: Rollout, nth: int, sampling: dict[str, Any] | None, logprobs: Floats | None = None
) -> Completion:
    """With the engine's logprobs unless others are given. A token that does not count gets 0, whatever was saved."""
    stated = {
        name: value for name, value in ((sampling or {}) | (rollout.sampling_params or {})).items() if value is not None
    }
    request = Request("generate", rollout.prompt_ids, NEUTRAL | stated | {"logprobs": 0})
    exchange = Exchange(str(nth), _SENDER, "check", _PATH, {}, 200, "", 0.0, 0.0)
    values = rollout.logprobs if logprobs is None else logprobs
    if rollout.loss_mask is not None and len(values) == len(rollout.loss_mask):
        values = np.where(rollout.loss_mask, values, 0.0)
    labels = np.resize(np.array(rollout.token_ids, np.int64), len(values))
    own = Scores(labels, values, np.full(len(values), MISSING))
    return Completion.with_columns(
        Table.of(own, own[:0], np.zeros(len(values), np.int64)),
        exchange=exchange,
        request=request,
        index=0,
        prompt_ids=rollout.prompt_ids,
        token_ids=rollout.token_ids,
        finish_reason=rollout.finish_reason or "",
        stop_reason=None,
        text=None,
        routed_experts=rollout.routed_experts,
    )


def with_dense_layers_in_place(completion: Completion, target: Target) -> Completion:
    """Routing whose layers are out of order cannot be replayed while a dense layer's zeros stand for experts. With
    only those moved back it can, which shows the order of the rest. `routing.experts` reports it in any case."""
    experts = target.model and target.model.experts
    for _, routing in shaped([completion] if experts and experts["dense_layers"] else [], target):
        dense, empty = dense_layers(routing, target), np.flatnonzero(~routing.any(axis=(0, 2))).tolist()
        if len(empty) == len(dense) and empty != dense:
            moved = np.zeros(routing.shape, np.int32)
            moved[:, np.delete(np.arange(routing.shape[1]), dense)] = np.delete(routing, empty, axis=1)
            return replace(completion, routed_experts=encode_array(moved))
    return completion
