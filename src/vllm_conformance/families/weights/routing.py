"""Whether the routing that a server reports follows its weights."""

from vllm_conformance.checks.likeness import expect_scores
from vllm_conformance.checks.routing import expect_same_routing, overlaps, sound_routing
from vllm_conformance.checks.steps import staged
from vllm_conformance.contract.expect import expect, not_applicable
from vllm_conformance.contract.target import Target
from vllm_conformance.wire.completion import Completion
from vllm_conformance.wire.policy import Policy
from vllm_conformance.wire.server import Server
from vllm_conformance.wire.steps import Steps

_STALE_OVERLAP = 0.95
"""A derived checkpoint gives the tokens other meanings, so no layer routes them as before."""


def expect_routing_to_follow(server: Server, target: Target, case: Steps) -> None:
    with staged(server, target, case) as stage:
        if stage is None:
            return
        first: dict[Policy, Completion] = {}
        for replies in (replies for step, replies in stage.replies_by_step(case) if step.action == "send"):
            due = stage.updater.policy
            if not expect_scores(replies) or not _expect_due(replies[0].completions[0], due, first, target):
                return
            first.setdefault(due, replies[0].completions[0])


def _expect_due(now: Completion, due: Policy, first: dict[Policy, Completion], target: Target) -> bool:
    if (routing := sound_routing(now, target)) is None:
        # If it was unsound from the start, the `routing.` clauses say why.
        return bool(first) and expect(now, where=f"after an update to {due}").that(
            "routing after an update", False, expected="experts for every token", observed="none, or impossible ones"
        )
    for old, earlier in ((policy, each) for policy, each in first.items() if policy != due):
        theirs = sound_routing(earlier, target)
        assert theirs is not None
        by_layer = overlaps(theirs, routing, target).mean(axis=0)
        derived = any(target.checkpoints[each.weights].seed is not None for each in (old, due) if each.weights)
        if by_layer.max() >= _STALE_OVERLAP and not derived:
            not_applicable(f"{old} and {due} route too much alike; add --weights auto")
            return False
        if not expect(now, earlier, where=f"after an update to {due}").that(
            "routing after an update",
            bool(by_layer.max() < _STALE_OVERLAP),
            expected=f"that of {due}",
            observed=f"that of {old}, in {(by_layer >= _STALE_OVERLAP).sum()} of {len(by_layer)} MoE layers",
        ):
            return False
    if due in first:
        expect_same_routing("routing when the weights come again", first[due], now, target)
    return True
