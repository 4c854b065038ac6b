"""Whether a request that was paused across an update is whole, and has each token from the right weights."""

from collections.abc import Sequence
from dataclasses import replace

from vllm_conformance.checks.conditions import cold
from vllm_conformance.checks.endings import expect_accepted
from vllm_conformance.checks.likeness import Pairs, difference, expect_scores
from vllm_conformance.checks.steps import Stage, staged
from vllm_conformance.checks.streams import expect_no_error, expect_scored
from vllm_conformance.contract.expect import expect, left_unjudged, not_applicable
from vllm_conformance.contract.target import Target
from vllm_conformance.families.weights.cache import note_the_cost
from vllm_conformance.families.weights.cases import COMPARED_TOKENS
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server
from vllm_conformance.wire.steps import Step, Steps

HELD_BACK = "with --stream-interval, a stream does not show at which token it was paused"


def expect_old_heads_and_new_tails(server: Server, target: Target, case: Steps) -> None:
    if target.updating.holds_tokens_back:
        return not_applicable(HELD_BACK)
    with staged(server, target, case) as stage:
        if stage is None:
            return None
        undisturbed: list[Reply] = []
        begun: Sequence[Request] = []
        pause = Step.pause()
        for step, replies in stage.replies_by_step(case):
            if step.action == "send":
                pairs = [*zip(undisturbed, replies, strict=False)]
                if pairs and not stage.updater.expect_changed(pairs, undisturbed[0].exchange.policies[0].policy):
                    break
                undisturbed = replies
            elif step.action == "begin":
                begun = step.requests
            elif step.action == "pause":
                pause = step
            elif step.action == "land" and not _Round(server, target, stage, pause, begun, undisturbed).holds(replies):
                break
    return None


class _Round:
    def __init__(
        self, server: Server, target: Target, stage: Stage, pause: Step, begun: Sequence[Request], old: Sequence[Reply]
    ) -> None:
        self._server, self._target, self._stage = server, target, stage
        self._mode, self._begun, self._undisturbed = pause.arguments.get("mode"), begun, old

    def holds(self, replies: Sequence[Reply]) -> bool:
        split = [nth for nth, reply in enumerate(replies) if len(reply.exchange.policies) > 1]
        if self._mode == "keep" and not split and all(map(_is_whole, replies)):
            left_unjudged("generate")  # They had all ended before the pause.
            return False
        if not (expect_scores(self._undisturbed) and all(map(self._expect_whole, replies))):
            return False
        for reply in (replies[nth] for nth in split if self._mode == "wait"):
            return expect(reply).that(
                "request when a pause in mode wait returns", False, expected="ended", observed="still running"
            )
        if not self._expect_old_heads(replies):
            return False
        if split and replies[split[0]].exchange.policies[-1].old_cache:
            tails = [(replies[nth], _split_of(replies[nth])) for nth in split]
            note_the_cost("the rest of a paused request", self._server, self._target, tails)
            return True
        return not split or self._expect_new_tails(replies, split)

    def _expect_whole(self, reply: Reply) -> bool:
        if not (expect_accepted(reply) and expect_no_error(reply)):
            return False
        ending = [(len(each.token_ids), each.finish_reason) for each in reply.completions]
        due = [(reply.request.params["max_tokens"], "length")]
        where = f"across a pause in mode {self._mode}"
        if not expect(reply, where=where).equal(
            "tokens and finish reason across an update", observed=ending, expected=due
        ):
            return False
        return expect_scored(reply.completions[0]) and expect_scores([reply])

    def _expect_old_heads(self, replies: Sequence[Reply]) -> bool:
        ends = [min(_split_of(reply), COMPARED_TOKENS) for reply in replies]
        rows = zip(self._undisturbed, replies, ends, strict=True)
        heads = [(_part(old, 0, end), _part(reply, 0, end)) for old, reply, end in rows]
        found, due = difference(heads, self._target), replies[0].exchange.policies[0].policy
        return found is None or found.expect_noise("tokens before an update", f"answers of {due}")

    def _expect_new_tails(self, replies: Sequence[Reply], split: Sequence[int]) -> bool:
        """The server itself gives what is due, when it gets the head as a part of the prompt."""
        tails = [_part(replies[nth], start := _split_of(replies[nth]), start + COMPARED_TOKENS) for nth in split]
        fresh = self._stage.send([_onwards(self._begun[nth], replies[nth]) for nth in split])
        if not expect_scores(fresh) or not (found := difference([*zip(fresh, tails, strict=True)], self._target)):
            return False
        old, new = (span.policy for span in replies[split[0]].exchange.policies[-2:])
        as_if_unbroken = difference(self._beside_the_undisturbed(replies, split), self._target)
        fit = old if as_if_unbroken and as_if_unbroken.is_noise else None
        observed = (
            f"answers that fit {fit}" if fit else f"answers that fit neither it nor {old}, as with old keys and values"
        )
        where = f"paused after {_split_of(replies[split[0]])} tokens"
        return found.expect_noise("tokens after an update", f"answers of {new}", observed, where, fit)

    def _beside_the_undisturbed(self, replies: Sequence[Reply], split: Sequence[int]) -> Pairs:
        starts = {nth: start for nth in split if (start := _split_of(replies[nth])) < COMPARED_TOKENS}
        return [
            (_part(self._undisturbed[nth], start, COMPARED_TOKENS), _part(replies[nth], start, COMPARED_TOKENS))
            for nth, start in starts.items()
        ]


def _is_whole(reply: Reply) -> bool:
    return reply.only is not None and len(reply.only.token_ids) == reply.request.params["max_tokens"]


def _split_of(reply: Reply) -> int:
    """How many of its tokens came before the update."""
    spans = reply.exchange.policies
    return spans[-1].start if len(spans) > 1 else len(reply.completions[0].token_ids)


def _onwards(request: Request, reply: Reply) -> Request:
    ids, start = reply.completions[0].token_ids, _split_of(reply)
    left = max(min(len(ids) - start, COMPARED_TOKENS), 1)
    return cold(replace(request, prompt=request.prompt + ids[:start]).with_params(max_tokens=left))


def _part(reply: Reply, start: int, end: int) -> Reply:
    (whole,) = reply.completions
    part = replace(whole, token_ids=whole.token_ids[start:end], logprobs=whole.positions[start:end])
    return replace(reply, completions=[part])
