"""`sampling.`: each sampling parameter really takes effect. vLLM answers 200 to one that it ignores."""

import math
import secrets
from dataclasses import replace
from functools import partial

from vllm_conformance.harness.clause import Case, clause
from vllm_conformance.harness.expect import expect
from vllm_conformance.rules.contest import MARGIN, Bout, around, expect_handicap
from vllm_conformance.rules.endings import forced
from vllm_conformance.rules.filters import (
    below_min_p,
    beyond_top_k,
    beyond_top_p,
    expect_filter,
    most_log_chance,
    with_known_scores,
)
from vllm_conformance.strategies import batches, contests
from vllm_conformance.target import Target
from vllm_conformance.wire.completion import Completion
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server

NEVER_BY_CHANCE = math.log(1e-9)


@clause("sampling.top-k", needs=["alternatives"])
def test_top_k(completions: list[Completion], target: Target) -> None:
    """With `top_k`, every sampled token scores at least as much as the k-th best."""
    for completion in with_known_scores(completions, target):
        if (top_k := completion.params.get("top_k", 0)) > 0:
            expect_filter(completion, target, "top_k", partial(beyond_top_k, top_k=top_k))


@clause("sampling.top-p", needs=["alternatives"])
def test_top_p(completions: list[Completion], target: Target) -> None:
    """With `top_p`, the tokens better than a sampled one never add up to that mass."""
    for completion in with_known_scores(completions, target):
        if (top_p := completion.params.get("top_p", 1)) < 1:
            top_k = completion.params.get("top_k", 0)
            expect_filter(completion, target, "top_p", partial(beyond_top_p, top_p=top_p, top_k=top_k))


@clause("sampling.min-p", needs=["alternatives", "min_p"])
def test_min_p(completions: list[Completion], target: Target) -> None:
    """With `min_p`, every sampled token has at least that share of the best token's probability."""
    for completion in with_known_scores(completions, target):
        if (min_p := completion.params.get("min_p", 0)) > 0:
            expect_filter(completion, target, "min_p", partial(below_min_p, min_p=min_p))


@clause("sampling.allowed-token-ids")
def test_allowed_token_ids(completions: list[Completion]) -> None:
    """With `allowed_token_ids`, no other token is generated."""
    for completion in completions:
        if completion.token_ids and (allowed := completion.params.get("allowed_token_ids")):
            holds = set(completion.token_ids) <= set(allowed)
            expect(completion).that("token ids", holds, expected=f"only {allowed}", observed=completion.token_ids)


@clause("sampling.bad-words", cases=batches.with_bad_words, tokens=30, needs=["stop_strings"])
def test_bad_words(server: Server, target: Target, case: Case) -> None:
    """A word in `bad_words` is never generated."""
    for completion in forced(server.complete(case)):
        bad = next(word.id for word in target.words if word.text in completion.params["bad_words"])
        holds = bad not in completion.token_ids
        expect(completion).that("token ids", holds, expected=f"no {bad}", observed=completion.token_ids)


@clause("sampling.logit-bias", cases=contests.bias_contests, tokens=60, needs=["logit_bias"])
def test_logit_bias(server: Server, target: Target, case: Case) -> None:
    """`logit_bias` adds to a token's score: of two tokens, greedy takes the one that the bias puts ahead."""
    lifted = [
        expect(each).that(
            "token picked under logit_bias",
            set(each.token_ids) <= set(each.request.favoured_ids),
            expected=f"one of {each.request.favoured_ids}",
            observed=each.token_ids,
        )
        for each in server.complete(case[:: contests.TRIALS])
    ]
    if all(lifted):
        expect_handicap(server, target, case, "token picked under logit_bias", lambda request: around(0))


@clause(
    "sampling.presence-penalty",
    cases=contests.output_penalty_contests("presence_penalty"),
    tokens=60,
    needs=["logit_bias"],
)
def test_presence_penalty(server: Server, target: Target, case: Case) -> None:
    """`presence_penalty` is subtracted once from the score of a token in the output. The prompt does not count."""

    def bouts(request: Request) -> list[Bout]:
        return around(request.params["presence_penalty"])

    expect_handicap(server, target, case, "token picked under presence_penalty", bouts)


@clause(
    "sampling.frequency-penalty",
    cases=contests.output_penalty_contests("frequency_penalty"),
    tokens=60,
    needs=["logit_bias"],
)
def test_frequency_penalty(server: Server, target: Target, case: Case) -> None:
    """`frequency_penalty` is subtracted from a token's score once for each time it is in the output."""

    def bouts(request: Request) -> list[Bout]:
        return around(request.params["frequency_penalty"] * request.params["min_tokens"])

    expect_handicap(server, target, case, "token picked under frequency_penalty", bouts)


@clause("sampling.repetition-penalty", cases=contests.repetition_contests, tokens=60, needs=["logit_bias"])
def test_repetition_penalty(server: Server, target: Target, case: Case) -> None:
    """A `repetition_penalty` above 1 lowers the score of a token that is in the prompt or in the output."""
    bouts = [Bout(MARGIN, favourite_wins=True, penalised=False), Bout(2 * MARGIN, favourite_wins=False)]
    expect_handicap(server, target, case, "token picked under repetition_penalty", lambda request: bouts)


@clause("sampling.seed-repeats", cases=batches.seeded_samples, tokens=60, quiet=True)
def test_a_seed_repeats(server: Server, target: Target, case: Case) -> None:
    """A seeded request, sent alone to a cold cache, gives the same tokens again."""
    for route in target.routes:
        pairs = []
        for request in (each for each in case if each.route == route):
            first, again = (server.send_alone(replace(request, cache_salt=secrets.token_hex(8))).only for _ in range(2))
            if first and again:
                pairs.append((first, again))
        # On a noisy server, other people's requests can tip a draw; an ignored seed changes nearly every one.
        ignored = sum(first.token_ids == again.token_ids for first, again in pairs) <= len(pairs) // 5
        for first, again in pairs:
            if ignored or first.token_ids == again.token_ids:
                expect(again, first).equal("token ids", observed=again.token_ids, expected=first.token_ids)


@clause("sampling.samples-differ", cases=batches.several_samples, tokens=100, needs=["alternatives", "n"])
def test_samples_differ(server: Server, target: Target, case: Case) -> None:
    """The `n` samples of a request, and the samples of different seeds or of none, are not one sample repeated."""
    replies = server.send(case)
    for prompt in {repr((request.prompt, request.messages)) for request in case}:
        alike = [reply for reply in replies if repr((reply.request.prompt, reply.request.messages)) == prompt]
        samples = [completion for reply in alike for completion in reply.completions if completion.positions]
        for sample in samples:
            copies = [other for other in samples if other.token_ids == sample.token_ids]
            chance = most_log_chance(sample, target)
            if (len(samples) - 1) * chance < NEVER_BY_CHANCE:
                holds = (len(copies) - 1) * chance >= NEVER_BY_CHANCE
                expect(*copies).that("copies of one sample", holds, expected=1, observed=len(copies))
