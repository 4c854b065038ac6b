"""Holds the answers after each update to those that the server gave earlier, so it needs no reference."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from vllm_conformance.checks.likeness import Pairs, difference, expect_scores, greedy_pairs, served_by
from vllm_conformance.checks.steps import staged
from vllm_conformance.checks.updates import Updater
from vllm_conformance.contract.expect import expect, not_applicable
from vllm_conformance.contract.target import Target
from vllm_conformance.wire import control
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.masks import repeats
from vllm_conformance.wire.policy import Policy
from vllm_conformance.wire.server import Server
from vllm_conformance.wire.steps import Step, Steps


class Answers:
    """Each checkpoint's first answers to the case's requests. Those that earlier clauses got count too, so one way of
    updating is held to the other."""

    def __init__(self, server: Server, target: Target, updater: Updater, case: Steps) -> None:
        self._target, self._updater = target, updater
        requests = next(step.requests for step in case if step.requests)
        self._first = server.custody.answers.setdefault(repr([replace(each, cache_salt=None) for each in requests]), {})
        for policy in [policy for policy, (way, _) in self._first.items() if way in server.custody.broken]:
            del self._first[policy]

    def expect_due(self, replies: Sequence[Reply]) -> bool:
        """A checkpoint's first answers must be unlike every other's, and its later ones like its first."""
        updater, way = self._updater, next(reversed(self._updater.ways), None)
        if not expect_scores(replies):
            if way:
                updater.blame(way)
            return False
        if way and not all(self._expect_due(replies, way, *replica) for replica in self._replicas(replies)):
            return False
        self._first.setdefault(updater.policy, (way, replies))
        return True

    def fitting(self, replies: Sequence[Reply], places: Sequence[int] | None = None) -> Policy | None:
        """The checkpoint whose answers these are."""
        for policy in self._first:
            found = difference(self._pairs(policy, replies, places or range(len(replies))), self._target)
            if found and found.is_noise:
                return policy
        return None

    def _expect_due(self, replies: Sequence[Reply], way: control.Way, where: str, places: list[int]) -> bool:
        updater, due = self._updater, self._updater.policy
        if due not in self._first:
            return all(updater.expect_changed(self._pairs(old, replies, places), old, where) for old in self._first)
        if (found := difference(self._pairs(due, replies, places), self._target)) is None:
            return False
        if found.is_noise and not any(self._are_told_apart(old, due, places) for old in self._first if old != due):
            return True  # An update that did nothing would look the same.
        fit = None if found.is_noise else self.fitting(replies, places)
        observed = f"answers that fit {fit or 'no checkpoint, as when only some tensors are loaded'}{where}"
        if not fit and (earlier_way := self._first[due][0]) not in (way, None):
            observed += f"; the earlier ones came after a {earlier_way}, which may be the way at fault"
        return updater.expect_as_before(found, way, observed, fit)

    def _are_told_apart(self, one: Policy, other: Policy, places: Sequence[int]) -> bool:
        found = difference(self._pairs(one, self._first[other][1], places), self._target)
        return found is not None and not found.is_noise

    def _pairs(self, policy: Policy, replies: Sequence[Reply], places: Sequence[int]) -> Pairs:
        return greedy_pairs([self._first[policy][1][nth] for nth in places], [replies[nth] for nth in places])

    def _replicas(self, replies: Sequence[Reply]) -> list[tuple[str, list[int]]]:
        """Each is judged by itself, so that the others do not hide one that missed the update."""
        places = defaultdict(list)
        for nth, reply in enumerate(replies):
            if repeats(reply.request):
                rank = reply.exchange.headers.get(control.REPLICA_HEADER)
                places["" if rank is None else f", on replica {rank}"].append(nth)
        return list(places.items())


def expect_each_update_to_act(server: Server, target: Target, case: Steps) -> None:
    with staged(server, target, case) as stage:
        if stage is None:
            return
        answers = Answers(server, target, stage.updater, case)
        for step, replies in stage.replies_by_step(case):
            if (step.action == "send" and not answers.expect_due(replies)) or not _sleeps_as_due(server, step, replies):
                return


def _sleeps_as_due(server: Server, step: Step, replies: Sequence[Reply]) -> bool:
    if step.action not in ("sleep", "wake_up"):
        return True
    state, due = server.send_alone(control.IS_SLEEPING), step.arguments.get("part", "weights") == "weights"
    return (observed := state.document.get("is_sleeping")) is due or expect(state, *replies).equal(
        "is_sleeping", observed=observed, expected=due
    )


def survives_a_reload(server: Server, target: Target) -> bool:
    """Where a reload is known to do harm, it is first tried with the same weights, which are the easiest to judge."""
    if (harm := target.updating.reload_harm) is None:
        return True
    if "reload" in server.custody.broken and not target.has("weight_transfer"):
        not_applicable(f"{harm}, as lifecycle.reload-weights has shown, and only a restart fixes that")
        return False
    steps = [Step.pause("abort", clear_cache=True), Step.update("", "reload")]
    with staged(server, target, steps) as stage:
        done = stage is not None and stage.play(steps)
    return done and "reload" not in server.custody.broken


def expect_the_named_model_by_default(server: Server, target: Target, case: Steps) -> None:
    with staged(server, target, case) as stage:
        if stage is None:
            return
        answers = Answers(server, target, stage.updater, case)
        if not all(answers.expect_due(replies) for step, replies in stage.replies_by_step(case) if step.requests):
            return
        if len(stage.replies) < len(case) or not case[-1].requests:
            return
        pushed = stage.updater.policy
        # Unless the two are told apart, nothing shows which one a reload reads.
        if answers.fitting(stage.replies[-1]) != pushed or not stage.take(Step.pause("abort", clear_cache=True)):
            return
        reload = stage.updater.attempt("reload", "")[-1]
        if reload.exchange.status != 200 and not expect(reload).equal(
            "answer to an update", observed=reload.answer, expected="HTTP 200"
        ):
            return
        stage.release()
        replies, listed = server.send(case[-1].requests), server.send_alone(control.MODELS)
        named = pushed if target.checkpoints[pushed.weights].folder in listed.exchange.response else Policy()
        fit = answers.fitting(replies)
        expect(reload, replies[0], listed, where=f"after a reload of {pushed}", cause=served_by(fit)).that(
            "weights after a reload without a path",
            fit == named,
            expected=f"{named}, which /v1/models names",
            observed=f"answers that fit {fit or 'no checkpoint'}",
        )
