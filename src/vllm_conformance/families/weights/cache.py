"""Whether keys and values of the old weights are gone after an update, and what it costs to keep them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from vllm_conformance.checks.conditions import cold
from vllm_conformance.checks.likeness import difference, expect_scores
from vllm_conformance.checks.rescoring import paired_positions, scoring_request
from vllm_conformance.checks.steps import Stage, staged
from vllm_conformance.contract.expect import expect, note
from vllm_conformance.contract.target import Target
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.policy import Policy
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server
from vllm_conformance.wire.steps import Steps


def expect_cleared_each_way(server: Server, target: Target, case: Steps) -> None:
    with staged(server, target, case) as stage:
        if stage is None:
            return
        watch, calls, was_cached = _Watch(server, target, stage), [], False
        for step, replies in stage.replies_by_step(case):
            if step.action in ("pause", "reset_cache", "sleep"):
                calls += replies
            elif step.action == "send" and not expect_scores(replies):
                return
            elif step.action == "send" and not calls:
                was_cached = all(watch.hits[each.exchange.id] for each in replies)
            elif step.action == "send":
                if was_cached and not all(map(watch.expect_fresh, step.requests, replies, [calls] * len(replies))):
                    return
                calls, was_cached = [], False


@dataclass
class _Watch:
    server: Server
    target: Target
    stage: Stage
    hits: dict[str, float | None] = field(default_factory=dict)
    _cold: dict[tuple[Policy, str], Reply] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.stage.hits = self.hits

    def expect_fresh(self, request: Request, reply: Reply, calls: Sequence[Reply]) -> bool:
        """The prompt was cached before the update. If the calls kept it so, a new salt must get round it."""
        where = f"after {' and '.join(each.exchange.path for each in calls)}"
        if reply.exchange.policies[0].old_cache:
            if self.hits[reply.exchange.id]:
                note_the_cost("a cached prompt's output", self.server, self.target, [(reply, 0)])
            (reply,), where = self.stage.send([cold(request)]), "with a new cache_salt"
        policy, hits = self.stage.updater.policy, self.hits[reply.exchange.id]
        if (key := (policy, repr(request))) not in self._cold:
            (self._cold[key],) = self.stage.send([cold(request)])
        found = difference([(self._cold[key], reply)], self.target)
        if hits:
            wrong = (
                f", and an answer that does not fit {policy} ({found.words})" if found and not found.is_noise else ""
            )
            return expect(reply, *calls, where=where).that(
                "cached tokens after an update", False, expected=0, observed=f"{round(hits)} of earlier weights{wrong}"
            )
        if hits is not None:
            expect(reply).equal("cached tokens after an update", observed=0, expected=0)
        observed = "an answer that fits no checkpoint, as with old keys and values"
        return found is None or found.expect_noise(
            "cached prompt after an update", f"that of {policy}", observed, where
        )


def note_the_cost(what: str, server: Server, target: Target, outputs: Sequence[tuple[Reply, int]]) -> None:
    """Each output comes with the place of its first token under the new weights, which the server has now."""
    said = f"Keeping the cache across an update is no fault, but {what} then uses keys and values of the old weights"
    gaps = []
    if target.has("prompt_logprobs") and not target.mode.logits:
        for reply, start in outputs:
            (output,) = reply.completions
            scoring = cold(scoring_request(output.prompt_ids + output.token_ids, 0))
            pairs = paired_positions(output, server.send_alone(scoring))[start:]
            gaps += [abs(kept.own.logprob - fresh.own.logprob) for kept, fresh in pairs]
    cost = (
        f"With these checkpoints, that moved a logprob by {fmean(gaps):.2g} on average." if gaps else "It fits neither."
    )
    note(f"{said}. {cost}", once_for=said)
