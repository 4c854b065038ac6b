"""Which routing is sound enough to compare, and whether two routings of the same tokens agree."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from vllm_conformance.contract.expect import expect
from vllm_conformance.contract.target import Target
from vllm_conformance.wire.completion import Completion
from vllm_conformance.wire.routing import Routing, decode_routing

LEAST_LAYER_OVERLAP = 0.8
LEAST_ROW_OVERLAP = 0.5
"""The share of experts that two passes must have in common. Near-ties in a router keep it below 1 on a noisy server."""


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


def overlaps(first: Routing, second: Routing, target: Target) -> NDArray[np.float64]:
    """For each row and MoE layer, the share of experts that the two have in common."""
    return np.delete(in_common(first, second), dense_layers(first, target), axis=1)


def in_common(first: Routing, second: Routing) -> NDArray[np.float64]:
    """Along the last axis, which is that of the slots."""
    shared: NDArray[np.float64] = (first[..., :, None] == second[..., None, :]).any(axis=-1).mean(axis=-1)
    return shared


def expect_same_routing(subject: str, first: Completion | None, second: Completion | None, target: Target) -> None:
    """Compares the rows that both have and that follow the same tokens."""
    one, other = sound_routing(first, target), sound_routing(second, target)
    if first is None or second is None or one is None or other is None or one.shape[1:] != other.shape[1:]:
        return
    inputs = [(each.prompt_ids + each.token_ids)[:-1] for each in (first, second)]
    starts = [each.params.get("routed_experts_prompt_start", 0) for each in (first, second)]
    end = next((row for row, (a, b) in enumerate(zip(*inputs, strict=False)) if a != b), min(map(len, inputs)))
    rows = np.arange(max(starts), end)
    if not rows.size:
        return
    shared = overlaps(one[rows - starts[0]], other[rows - starts[1]], target)
    by_row, worst_layer = shared.mean(axis=1), shared.mean(axis=0).min()
    # A near-tie that tips one layer changes the layers after it, so a lone poor row proves nothing on a noisy server.
    poor_rows_allowed = 0 if target.tolerance.noise == 0 else 1 + rows.size // 50
    least_in_a_layer = LEAST_LAYER_OVERLAP - poor_rows_allowed / rows.size
    expect(second, first).that(
        subject,
        bool(worst_layer >= least_in_a_layer and (by_row < LEAST_ROW_OVERLAP).sum() <= poor_rows_allowed),
        expected=f"an overlap of {least_in_a_layer:.2f} in each layer and {LEAST_ROW_OVERLAP} in each row",
        observed=f"{worst_layer:.2f} in the worst layer, and {by_row.min():.2f} in row {rows[by_row.argmin()]}",
    )
