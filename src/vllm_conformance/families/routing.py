"""`routing.`: its cases, and whether the experts are those of the reference."""

from collections.abc import Sequence

from hypothesis import strategies as st

from vllm_conformance.contract.expect import LikelyCause, expect
from vllm_conformance.contract.target import Target
from vllm_conformance.reference.causes import MISROUTED
from vllm_conformance.reference.jobs import MOST_UNFAIR_SHARE as MOST_UNFAIR_SHARE
from vllm_conformance.reference.reference import Reference
from vllm_conformance.reference.scored import Scored
from vllm_conformance.strategies.prefixes import greedy_probe
from vllm_conformance.strategies.texts import text_batch
from vllm_conformance.strategies.tokens import real_text
from vllm_conformance.wire.request import NEUTRAL, Request


def routed_choices(target: Target) -> st.SearchStrategy[list[Request]]:
    params = NEUTRAL | {"n": min(3, target.max_choices), "max_tokens": 6, "ignore_eos": True}
    return text_batch(target, target.routes, params)


@st.composite
def two_turns(draw: st.DrawFn, target: Target) -> list[Request]:
    """The first turn, and what the second adds to its prompt and output."""
    return [greedy_probe(target, draw(real_text(target, 6, 12, nth)), 6) for nth in range(2)]


def cause_of_wrong_picks(reference: Reference) -> LikelyCause:
    """A model that computes other states picks other experts, however truly it lists them."""
    found = reference.of_outputs.cause
    return found if found and found.word in ("other-weights", "late-positions") else MISROUTED


def expect_the_routers_picks(sequences: Sequence[Scored], target: Target, cause: LikelyCause | None = None) -> None:
    for scored in sequences:
        if (check := scored.scores.router) is None:
            continue
        assert target.model and target.model.experts
        observed = check.fault(target.model.experts["per_token"])
        expect(scored.source, cause=cause).that(
            "experts", observed is None, expected="the router's picks", observed=observed
        )
