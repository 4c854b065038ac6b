"""`routing.`: whether two routings of the same tokens agree."""

import numpy as np
from hypothesis import strategies as st
from numpy.typing import NDArray

from vllm_conformance.checks.routing import dense_layers, sound_routing
from vllm_conformance.contract.expect import expect
from vllm_conformance.contract.target import Target
from vllm_conformance.strategies.prefixes import greedy_probe
from vllm_conformance.strategies.texts import text_batch
from vllm_conformance.strategies.tokens import real_text
from vllm_conformance.wire.completion import Completion
from vllm_conformance.wire.request import NEUTRAL, Request
from vllm_conformance.wire.routing import Routing

LEAST_LAYER_OVERLAP = 0.8
LEAST_ROW_OVERLAP = 0.5


def routed_choices(target: Target) -> st.SearchStrategy[list[Request]]:
    params = NEUTRAL | {"n": min(3, target.max_choices), "max_tokens": 6, "ignore_eos": True}
    return text_batch(target, target.routes, params)


@st.composite
def two_turns(draw: st.DrawFn, target: Target) -> list[Request]:
    """The first turn, and what the second adds to its prompt and output."""
    return [greedy_probe(target, draw(real_text(target, 6, 12, nth)), 6) for nth in range(2)]


def overlaps(first: Routing, second: Routing, target: Target) -> NDArray[np.float64]:
    """For each row and MoE layer, the share of experts that the two have in common."""
    shared: NDArray[np.float64] = (first[..., :, None] == second[..., None, :]).any(axis=3).mean(axis=2)
    return np.delete(shared, dense_layers(first, target), axis=1)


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
