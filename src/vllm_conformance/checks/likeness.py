"""Whether two sets of answers came from the same weights, as far as the server itself can show."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from vllm_conformance.checks.agreement import expect_same_answers
from vllm_conformance.contract.expect import Ledger, LikelyCause, expect, recording_into
from vllm_conformance.contract.target import Target
from vllm_conformance.strategies.parameters import GREEDY, scored
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.control import REPLICA_HEADER
from vllm_conformance.wire.masks import repeats
from vllm_conformance.wire.policy import Policy
from vllm_conformance.wire.request import Request

Pairs = Sequence[tuple[Reply, Reply]]
"""Each is an earlier and a later answer to one greedy request."""

_TEXT_TOKENS = 96
_OUTPUT_TOKENS = 6
_SHORT_PROMPTS = 3  # Of an MoE's greedy outputs only a majority counts.
_PROMPT_TOKENS = 12


@dataclass(frozen=True)
class Difference:
    share: float
    """Of the tolerance's `limit`."""
    limit: str
    words: str
    earlier: Reply
    later: Reply

    @property
    def is_noise(self) -> bool:
        return self.share <= 1

    def expect_noise(
        self, subject: str, expected: str, observed: str = "other answers", where: str = "", fit: Policy | None = None
    ) -> bool:
        """`fit` is the checkpoint whose answers the later ones are instead."""
        return expect(self.later, self.earlier, where=where, cause=served_by(fit)).within(
            subject, self.limit, self.share, expected=expected, observed=f"{observed} ({self.words})"
        )


def served_by(other: Policy | None) -> LikelyCause | None:
    return LikelyCause("other-weights", f"the server answers with {other}") if other else None


def difference(pairs: Pairs, target: Target) -> Difference | None:
    """`None` if there was nothing to compare. It is no check."""
    with recording_into(trial := Ledger(lambda violation: None)):
        expect_same_answers("", pairs, target)
    if not trial.tolerance_used:
        return None
    limit, share = max(trial.tolerance_used.items(), key=lambda used: used[1])
    if (found := next((each.smallest for each in trial.symptoms.values()), None)) is None:
        return Difference(share, limit, "within the server's noise", *pairs[0])
    pair = next(pair for pair in pairs if pair[1].exchange.id == found.exchanges[0].id)
    parted = found.subject.startswith("greedy")
    return Difference(share, limit, "greedy tokens differ" if parted else f"logprobs {found.observed}", *pair)


def greedy_pairs(earlier: Sequence[Reply], later: Sequence[Reply]) -> Pairs:
    return [pair for pair in zip(earlier, later, strict=False) if repeats(pair[0].request)]


def are_identical(pairs: Pairs) -> bool:
    def scores(reply: Reply) -> object:
        return reply.prompt_positions, [each.positions for each in reply.completions]

    return all(scores(earlier) == scores(later) for earlier, later in pairs)


def has_scores(reply: Reply) -> bool:
    return bool(reply.only and reply.only.positions)


def expect_scores(replies: Sequence[Reply]) -> bool:
    """Spoilt weights often show as a refusal, or as logprobs that are no numbers."""
    for reply in replies:
        if not has_scores(reply):
            observed = f"{reply.answer}; {reply.problem.observed}" if reply.problem else reply.answer
            return expect(reply).that(
                "answer around an update", False, expected="tokens with logprobs", observed=observed
            )
    return True


def text_from(target: Target, start: int, length: int = _PROMPT_TOKENS) -> list[int]:
    return [target.text_ids[(target.seed + start + offset) % len(target.text_ids)] for offset in range(length)]


def telling_requests(target: Target, start: int = 0) -> list[Request]:
    """Greedy ones whose answers tell one checkpoint from another, for each replica. `start` picks their text."""
    ids = text_from(target, start, _TEXT_TOKENS)
    params = GREEDY | scored(target, 5) | {"max_tokens": _OUTPUT_TOKENS}
    text = Request("generate", ids, params).with_params(prompt_logprobs=0 if target.has("prompt_logprobs") else None)
    short = [Request("generate", ids[nth * _PROMPT_TOKENS :][:_PROMPT_TOKENS], params) for nth in range(_SHORT_PROMPTS)]
    return [on_replica(each, rank, target) for rank in range(target.updating.replicas) for each in (text, *short)]


def on_replica(request: Request, rank: int, target: Target) -> Request:
    replicas = target.updating.replicas
    return replace(request, headers={REPLICA_HEADER: str(rank % replicas)}) if replicas > 1 else request
