"""`routing.`: its cases, and whether the experts are those of the reference."""

from collections.abc import Sequence

from hypothesis import strategies as st

from vllm_conformance.contract.expect import expect
from vllm_conformance.contract.target import Target
from vllm_conformance.reference.jobs import GROSS_SHORTFALL
from vllm_conformance.reference.scored import Scored
from vllm_conformance.strategies.prefixes import greedy_probe
from vllm_conformance.strategies.texts import text_batch
from vllm_conformance.strategies.tokens import real_text
from vllm_conformance.wire.request import NEUTRAL, Request

MOST_UNFAIR_SHARE = 0.05


def routed_choices(target: Target) -> st.SearchStrategy[list[Request]]:
    params = NEUTRAL | {"n": min(3, target.max_choices), "max_tokens": 6, "ignore_eos": True}
    return text_batch(target, target.routes, params)


@st.composite
def two_turns(draw: st.DrawFn, target: Target) -> list[Request]:
    """The first turn, and what the second adds to its prompt and output."""
    return [greedy_probe(target, draw(real_text(target, 6, 12, nth)), 6) for nth in range(2)]


def expect_the_routers_picks(sequences: Sequence[Scored], target: Target) -> None:
    for scored in sequences:
        if (check := scored.scores.router) is None:
            continue
        assert target.model and target.model.experts
        slots = target.model.experts["per_token"]
        rows, layers = len(check.unfair_by_row), len(check.layers)
        row, layer, shortfall = check.worst
        by_row, by_layer = max(check.unfair_by_row), max(check.unfair_by_layer)
        observed = None
        # One pick is let through in each, since rounding is at its worst where a model's activations are extreme.
        if by_layer > 1 + MOST_UNFAIR_SHARE * rows * slots:
            observed = (
                f"{by_layer} of {rows * slots} wrong in layer {check.layers[check.unfair_by_layer.index(by_layer)]}"
            )
        elif by_row > 1 + MOST_UNFAIR_SHARE * layers * slots:
            observed = f"{by_row} of {layers * slots} wrong in row {check.unfair_by_row.index(by_row)} of {rows}"
        elif shortfall > GROSS_SHORTFALL:
            observed = f"one {shortfall:.1f} standard deviations short in row {row} of {rows}, layer {layer}"
        expect(scored.source).that("experts", observed is None, expected="the router's picks", observed=observed)
