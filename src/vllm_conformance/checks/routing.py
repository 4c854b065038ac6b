"""Which routing is sound enough to compare."""

from collections.abc import Iterable, Iterator

import numpy as np

from vllm_conformance.contract.target import Target
from vllm_conformance.wire.completion import Completion
from vllm_conformance.wire.routing import Routing, decode_routing


def decoded(completions: Iterable[Completion]) -> Iterator[tuple[Completion, Routing]]:
    for completion in completions:
        try:
            yield completion, decode_routing(completion.routed_experts)
        except ValueError:
            continue


def due_rows(completion: Completion) -> int:
    """The last generated token was never an input, so it has no row."""
    skipped: int = completion.params.get("routed_experts_prompt_start", 0)
    return len(completion.prompt_ids) + len(completion.token_ids) - 1 - skipped


def due_shape(completion: Completion, routing: Routing, target: Target) -> tuple[int, ...]:
    experts = target.model and target.model.experts
    return (due_rows(completion), *((experts["layers"], experts["per_token"]) if experts else routing.shape[1:]))


def shaped(completions: Iterable[Completion], target: Target) -> Iterator[tuple[Completion, Routing]]:
    for completion, routing in decoded(completions):
        if completion.prompt_ids and routing.size and routing.shape == due_shape(completion, routing, target):
            yield completion, routing


def dense_layers(routing: Routing, target: Target) -> list[int]:
    """Where the model's files do not say, a layer counts as dense if it is all zeros."""
    known = target.model.experts["dense_layers"] if target.model and target.model.experts else None
    return list(known) if known is not None else np.flatnonzero(~routing.any(axis=(0, 2))).tolist()


def misfit(routing: Routing, target: Target) -> tuple[str, str] | None:
    """What was expected and what was observed, at the first place that no router could have produced."""
    experts = target.model and target.model.experts
    is_dense = np.isin(np.arange(routing.shape[1]), dense_layers(routing, target))
    if is_dense.all():
        return "at least one layer with experts", "only zeros"
    ordered = np.sort(routing, axis=2)
    beyond = ordered[..., -1] >= experts["count"] if experts else False
    wrong = {
        f"ids from 0 to {experts['count'] - 1}" if experts else "no negative id": (ordered[..., 0] < 0) | beyond,
        "distinct ids": (np.diff(ordered, axis=2) == 0).any(axis=2) & ~is_dense,
        "zeros in a dense layer": routing.any(axis=2) & is_dense,
    }
    for expected, cells in wrong.items():
        for row, layer in np.argwhere(cells)[:1]:
            return expected, f"{routing[row, layer].tolist()} in row {row}, layer {layer}"
    return None


def sound_routing(completion: Completion | None, target: Target) -> Routing | None:
    """The routing, unless one of the reply rules has a finding about it."""
    candidates = shaped([completion] if completion else [], target)
    return next((routing for _, routing in candidates if misfit(routing, target) is None), None)
