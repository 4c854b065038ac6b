"""Whether the sampler cuts the distribution just where the request says.

A token that a filter should have removed shows at once. One that was wrongly removed shows only by never being drawn.
Say `top_k` is 3, and the reply's own scores give the third token a chance of a fifth. A healthy server soon draws it,
and the check ends. Otherwise more batches follow, and the clause fails once about 17 such draws were due.

Processed logprobs show the cut itself, as masked alternatives. A request without logprobs is judged by the scores that
its output gets as a prompt, and since those come from another pass, only clear gaps count.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm_conformance.checks.rescoring import scoring_request
from vllm_conformance.checks.survivors import Head
from vllm_conformance.contract.expect import LikelyCause, expect
from vllm_conformance.contract.target import Target
from vllm_conformance.families.sampling.doubts import Claim, Doubts
from vllm_conformance.families.sampling.paths import FULL_LIST, describe, settle
from vllm_conformance.wire.completion import MASKED, Completion, Position
from vllm_conformance.wire.request import NEUTRAL, Request
from vllm_conformance.wire.server import Server

_FILTERS = ("min_p", "top_k", "top_p")
_A_LITTLE_NARROWER = {"top_p": 0.96, "min_p": 1.1}
_HIDDEN: list[dict[str, Any]] = [{"top_k": 5}, {"top_p": 0.95}]
_HIDDEN_AND_WIDE: list[dict[str, Any]] = [{"top_p": 0.99}, {"min_p": 0.01}]
_MOST_FILTERED, _MOST_UNFILTERED = 40, 120
"""The most tokens that a doubt may cost, as a multiple of the first batch's."""
_MOST_RESCORED = 4
"""Of each setting in one batch."""
_AGREEMENT, _ONE_FREE = -0.12, -0.7
"""Evidence taken off for each position that agrees, and once at the start. The first lets a server without noise clear
a doubt, and the second lets a noisy one slip once. Taking evidence off cannot cause a false alarm."""
_CLEARLY_OUT = 0.2
"""No more of the draws than this lie beyond a filter by half the tolerance for one token."""


def expect_exact_filters(server: Server, target: Target, batch: Sequence[Request], doubts: Doubts) -> None:
    scales = _Scales(server, target, describe(batch), doubts)
    settle(server, target, batch, doubts, scales.weigh_filtered, _MOST_FILTERED)


def expect_nothing_cut(server: Server, target: Target, batch: Sequence[Request], doubts: Doubts) -> None:
    if "logit_bias" in batch[0].params:
        _expect_each_id_drawn(server.complete(batch))
    else:
        scales = _Scales(server, target, describe(batch), doubts)
        settle(server, target, batch, doubts, scales.weigh_unfiltered, _MOST_UNFILTERED)


def _expect_each_id_drawn(forced: list[Completion]) -> None:
    """If none comes, it is the bias that is broken."""
    if any(each.token_ids == each.request.favoured_ids for each in forced):
        for each in forced:
            expect(each, cause="a part of the vocabulary is never drawn").equal(
                "token drawn under an overwhelming bias", observed=each.token_ids, expected=each.request.favoured_ids
            )


def _filters(params: dict[str, Any]) -> dict[str, Any]:
    return {name: params[name] for name in _FILTERS if params[name] != NEUTRAL[name]}


def _named(params: dict[str, Any]) -> str:
    return " and ".join(f"{name} {value:g}" for name, value in params.items())


def _sampled(completions: list[Completion]) -> Iterator[Completion]:
    return (each for each in completions if each.params["temperature"] and each.request.leaves_scores_alone)


@dataclass
class _Scales:
    """Weighs the replies to one batch."""

    server: Server
    target: Target
    path: str
    doubts: Doubts
    _contexts: set[tuple[Any, ...]] = field(default_factory=set)

    def weigh_unfiltered(self, completions: list[Completion]) -> None:
        for completion in _sampled(completions):
            if _filters(completion.params):
                continue
            temperature = 1.0 if self.target.mode.processed else completion.params["temperature"]
            for index, position in enumerate(completion.positions):
                if self.target.mode.processed and not self._expect_unmasked(
                    completion, index, len(position.alternatives)
                ):
                    continue
                if head := self._head(position, completion.params["logprobs"], temperature):
                    self._weigh_the_tail(completion, head, position.own.logprob / temperature)

    def _weigh_the_tail(self, completion: Completion, head: Head, own: float) -> None:
        for cut in _HIDDEN + _HIDDEN_AND_WIDE * (completion.params["logprobs"] == FULL_LIST):
            if (kept := head.kept(cut)[1]) < len(head.scores):
                cause = LikelyCause("hidden-filter", f"a hidden {_named(cut)}, or a narrower filter")
                claim = self._claim(completion, "draws from the tail", cause)
                chance = 1 - head.masses[kept] / (head.masses[-1] + head.least_rest)
                self.doubts[claim].never(completion, own <= head.scores[kept], chance)

    def weigh_filtered(self, completions: list[Completion]) -> None:
        to_rescore: list[Completion] = []
        for completion in _sampled(completions):
            params, filters = completion.params, _filters(completion.params)
            if not filters:
                continue
            if "logprobs" not in params or (self.target.mode.processed and filters.keys() != {"top_k"}):
                to_rescore.append(completion)
                continue
            for index, position in enumerate(completion.positions):
                if self.target.mode.processed:
                    self._expect_unmasked(completion, index, min(params["top_k"], len(position.alternatives)))
                elif head := self._head(position, params["logprobs"], params["temperature"]):
                    self._weigh_the_edge(completion, head, position.own.logprob / params["temperature"])
        for completion, index, again in self._rescored(to_rescore):
            (self._weigh_the_count if "logprobs" in completion.params else self._weigh_unscored)(
                completion, index, again
            )

    def _weigh_the_edge(self, completion: Completion, head: Head, own: float, trust: float = 1.0) -> None:
        """Among the draws that fell on a token which is surely kept, how many fell on the last ones?"""
        filters = _filters(completion.params)
        least, most = head.kept(filters)
        if least < 2 or own < head.scores[least - 1]:
            return
        narrower = {"the last token that it should keep is dropped": least - 1} if least == most else {}
        if completion.params.get("logprobs") == FULL_LIST:
            for name in filters.keys() & _A_LITTLE_NARROWER.keys():
                stricter = filters | {name: min(filters[name] * _A_LITTLE_NARROWER[name], 1.0)}
                narrower[f"{name} is too narrow"] = head.kept(stricter)[1]
        for cause, kept in narrower.items():
            if kept < least and head.scores[kept - 1] - head.scores[kept] > head.slack:
                doubt = self.doubts[self._claim(completion, "draws from the edge of a filter", cause)]
                doubt.never(completion, own <= head.scores[kept], trust * (1 - head.masses[kept] / head.masses[least]))

    def _weigh_unscored(self, completion: Completion, index: int, again: Position) -> None:
        """The scores come from another pass, so only clear gaps count, and a chance counts half."""
        tolerance, temperature = self.target.tolerance, completion.params["temperature"]
        if head := self._head(again, self.target.max_logprobs, temperature, tolerance.widening * tolerance.token / 2):
            own = again.own.logprob / temperature
            self._weigh_the_edge(completion, head, own, trust=0.5)
            if (most := head.kept(completion.params)[1]) < len(head.scores):
                doubt = self.doubts[self._claim(completion, "draws from beyond a filter", "it is not applied")]
                doubt.bet(completion, own <= head.scores[most], _CLEARLY_OUT, 3 * _CLEARLY_OUT)

    def _weigh_the_count(self, completion: Completion, index: int, again: Position) -> None:
        """By another pass's scores, noise is as likely to leave a token too many as one too few."""
        params = completion.params
        if not (completion.positions and (head := self._head(again, params["logprobs"], params["temperature"]))):
            return
        least, most = head.kept(params)
        kept = min(_unmasked(completion.positions[index]), len(head.scores))
        for side, excess in (("few", least - kept), ("many", kept - most)):
            claim = self._claim(completion, f"positions at which a filter keeps too {side} tokens")
            if claim not in self.doubts:
                self.doubts[claim].add(completion, _ONE_FREE)
            if excess:
                self.doubts[claim].mostly(completion, excess > 0, 0.5)
            elif least == most < len(head.scores):
                self.doubts[claim].add(completion, _AGREEMENT)

    def _rescored(self, completions: list[Completion]) -> Iterator[tuple[Completion, int, Position]]:
        """The model's own scores, once for each context: where one recurs, so does its rounding."""
        sent: Counter[Claim] = Counter()
        chosen = []
        for each in completions if self.target.has("prompt_logprobs") else ():
            sent[setting := self._claim(each, "")] += 1
            if sent[setting] <= _MOST_RESCORED and each.prompt_ids and each.token_ids:
                chosen.append(each)
        requests = [scoring_request(each.prompt_ids + each.token_ids, self.target.max_logprobs) for each in chosen]
        for completion, reply in zip(chosen, self.server.send(requests) if requests else [], strict=True):
            for index, again in enumerate(reply.prompt_positions[len(completion.prompt_ids) - 1 :]):
                context = (self._claim(completion, ""), *completion.prompt_ids, *completion.token_ids[:index])
                if context not in self._contexts:
                    self._contexts.add(context)
                    yield completion, index, again

    def _head(self, position: Position, asked: int, temperature: float, slack: float = 0.0) -> Head | None:
        """The last place of a list depends on what was drawn."""
        best = position.best_first[: asked - 1]
        if len(best) < asked - 1:
            return None
        return Head.of(best, temperature, slack or self.target.tolerance.slack, not self.target.mode.logits)

    def _expect_unmasked(self, completion: Completion, index: int, count: int) -> bool:
        return expect(completion, where=f"position {index}, {self._setting(completion)}").at_least(
            "unmasked alternatives", observed=_unmasked(completion.positions[index]), limit=count
        )

    def _setting(self, completion: Completion) -> str:
        params = completion.params
        return f"{_named(_filters(params)) or 'no filter'} at temperature {params['temperature']:g}, {self.path}"

    def _claim(self, completion: Completion, subject: str, cause: LikelyCause | str | None = None) -> Claim:
        return Claim(subject, f"{self._setting(completion)}, pooled for {completion.request.route}", cause)


def _unmasked(position: Position) -> int:
    return sum(score.logprob > MASKED for score in position.alternatives)
