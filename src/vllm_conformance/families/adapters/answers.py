"""Whose answer a reply is, judged by what each policy answers to the same request alone and from a cold cache."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations

from vllm_conformance.checks.agreement import differences_until_parted
from vllm_conformance.checks.closeness import Comparison, Ruling, rule_on_sequence
from vllm_conformance.checks.conditions import cold
from vllm_conformance.checks.streams import expect_no_error, expect_scored
from vllm_conformance.contract.expect import LikelyCause, expect, not_applicable, note
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.errors import ConformanceError
from vllm_conformance.families.adapters.loading import Served
from vllm_conformance.wire import adapters
from vllm_conformance.wire.completion import Completion, Position, Reply
from vllm_conformance.wire.policy import Policy
from vllm_conformance.wire.request import Request

BASE = Policy()
KNOWS_THE_NAME = "answer to a request that names an adapter"

_CLEARLY = 1.5
"""Two policies whose answers are this many limits apart cannot be mistaken for each other unnoticed."""


def policy_of(source: Reply | Completion) -> Policy:
    return source.exchange.policies[0].policy


def name_of(policy: Policy) -> str:
    return str(policy) if policy.adapter else "the base model"


def _sizes(one: Completion, other: Completion) -> list[float]:
    """Of the difference at each position. Routes list different numbers of alternatives, so both are cut to one."""

    def cut(position: Position) -> Position:
        own, others = position.own, sorted(position.alternatives, key=lambda score: -score.logprob)
        # By its value, since before 0.22 generate gives every alternative the sampled token's id.
        if listed := [score for score in others if (score.token_id, score.logprob) == (own.token_id, own.logprob)]:
            others.remove(listed[0])
        return Position(own, (own, *others[: max(one.params["logprobs"] - 1, 0)]))

    pair = [replace(each, logprobs=list(map(cut, each.positions))) for each in (one, other)]
    return Comparison(one, other, list(differences_until_parted(*pair))).sizes


def ruling_on(one: Completion, other: Completion, tolerance: Tolerance) -> Ruling | None:
    return rule_on_sequence(_sizes(one, other), tolerance)


def expect_known(served: Served, request: Request, reply: Reply) -> bool:
    """Only a refusal counts as a check, and only if the base model's request is served."""
    if reply.exchange.status == 200:
        return True
    server, name = served.server, request.extra.get("model")
    if name and server.send_alone(request.with_extra(model=served.target.served_name)).exchange.status == 200:
        if name in served.target.served_adapters and name not in adapters.listed_in(
            server.send_alone(adapters.LIST).document
        ):
            raise ConformanceError(f"Somebody unloaded the adapter {name} while it was being checked.")
        expect(reply).equal(KNOWS_THE_NAME, observed=reply.answer, expected="HTTP 200")
    else:
        expect(reply).equal("answer to a valid request", observed=reply.answer, expected="HTTP 200")
    return False


def expect_readable(served: Served, request: Request, reply: Reply) -> list[Completion]:
    """The reply rules do not see these replies. As there, only what is wrong counts as a check."""
    if not (expect_known(served, request, reply) and expect_no_error(reply)):
        return []
    if problem := reply.problem:
        expect(reply, where=problem.path).that("reply", False, expected=problem.expected, observed=problem.observed)
    elif len(reply.completions) != (wanted := request.params.get("n", 1)):
        expect(reply).equal("choices with token ids", observed=len(reply.completions), expected=wanted)
    return [each for each in reply.completions if each.positions or (expect_scored(each) and each.positions)]


class Baselines:
    def __init__(self, served: Served, requests: Sequence[Request]) -> None:
        """`requests` differ only in their policy. They go out one at a time."""
        self._served, self._tolerance = served, served.target.tolerance
        self._requests = {served.policy_of(request): request for request in requests}
        self._answers = {policy: answer for policy in self._requests if (answer := self._ask(policy))}

    def _ask(self, policy: Policy) -> Completion | None:
        request = self._requests[policy]
        return next(iter(expect_readable(self._served, request, self._served.server.send_alone(cold(request)))), None)

    def differ(self, one: Policy, other: Policy) -> bool:
        if not {one, other} <= self._answers.keys():
            return False
        ruling = ruling_on(self._answers[one], self._answers[other], self._tolerance)
        return ruling is not None and ruling.share > _CLEARLY

    def contradict(self, reply: Reply, policy: Policy) -> bool:
        """Whether the reply is not this policy's answer. It is no check."""
        own, answer = self._answers.get(policy), reply.only
        ruling = ruling_on(answer, own, self._tolerance) if own and answer and answer.positions else None
        return ruling is not None and not ruling.holds

    def stands_out(self, policy: Policy) -> bool:
        """Whether it would show if an adapter were left out, or if the base model got one."""
        return any(self.differ(policy, other) for other in ([BASE] if policy.adapter else self._answers))

    def expect_all_different(self) -> None:
        """Only a derived adapter is known to be strong. A trainer's may be all but zero."""
        origins = self._served.target.adapters
        for first, second in combinations(self._answers, 2):
            one, other = self._answers[first], self._answers[second]
            if any(origins[each.adapter].seed is not None for each in (first, second) if each.adapter):
                sizes = _sizes(one, other)
                mean, noise = sum(sizes) / len(sizes), self._tolerance.sequence
                cause = LikelyCause("other-weights", f"{second} gives the answer of {name_of(first)}")
                expect(other, one, cause=cause).that(
                    "difference between two policies' answers",
                    mean > noise,
                    expected=f"more than {noise:.3g} on average",
                    observed=f"{mean:.3g}",
                )
            elif first == BASE:
                self._account_for(second)

    def _account_for(self, policy: Policy) -> None:
        if self.stands_out(policy):
            expect(self._answers[policy]).that("difference from the base model", True, expected=None, observed=None)
            return
        faint = f"the answers of {policy} are too near the base model's to be told apart without the reference"
        if not self._served.target.has("reference"):
            raise ConformanceError(
                f"Either the adapter is not applied, or {faint}: {self._served.target.absent['reference']}"
            )
        note(faint)
        not_applicable(faint)

    def expect_own(
        self, subject: str, sent: Iterable[tuple[Request, Reply]], where: str = "", after: Sequence[Reply] = ()
    ) -> bool:
        """Checks that each reply is its policy's answer. A finding shows that answer, the one that it fits, if any,
        and the calls that it came `after`."""
        answers = [each for request, reply in sent for each in expect_readable(self._served, request, reply)]
        return all([self._expect_own(subject, answer, where, after) for answer in answers])  # noqa: C419

    def _expect_own(self, subject: str, answer: Completion, where: str, after: Sequence[Reply]) -> bool:
        policy = policy_of(answer)
        if (own := self._answers.get(policy)) is None:
            return True
        ruling = ruling_on(answer, own, self._tolerance)
        if ruling is None or (ruling.holds and not self.stands_out(policy)):
            not_applicable("the adapters' answers are too near the base model's for a mix-up to show")
            return True
        fit, cause = [], None
        if not ruling.holds:
            self._require_unchanged(policy)
            fit = [other for other in self._answers.values() if self._agree(answer, other)][:1]
            fits = f"that of {name_of(policy_of(fit[0]))}" if fit else "neither the base model's nor an adapter's"
            text = f"the answer should be that of {name_of(policy)}, and is {fits}"
            cause = LikelyCause("other-weights" if fit else None, text)
        return expect(answer, own, *fit, *after, where=where, cause=cause).within(
            subject, ruling.limit, ruling.share, expected=ruling.expected, observed=ruling.observed
        )

    def _agree(self, one: Completion, other: Completion) -> bool:
        ruling = ruling_on(one, other, self._tolerance)
        return ruling is not None and ruling.holds

    def _require_unchanged(self, policy: Policy) -> None:
        """A trainer may load its next adapter under the same name at any time."""
        server = self._served.server
        is_theirs = policy.adapter and self._served.target.adapters[policy.adapter].served_as and not server.is_ours
        if is_theirs and self.contradict(server.send_alone(cold(self._requests[policy])), policy):
            raise ConformanceError(f"The answers of {policy} changed during the run. Check one that nobody updates.")
