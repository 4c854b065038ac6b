"""`sampling.`: each sampling parameter really takes effect. vLLM answers 200 to one that it ignores."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from vllm_conformance import (
    NEUTRAL,
    Case,
    Completion,
    Reference,
    Reply,
    Request,
    Server,
    Steps,
    Target,
    clause,
    cold,
    expect,
)
from vllm_conformance.checks.distribution import lists_alternatives, log_evidence, log_threshold, pools
from vllm_conformance.checks.endings import forced
from vllm_conformance.checks.filters import (
    below_min_p,
    beyond_top_k,
    beyond_top_p,
    expect_filter,
    most_log_chance,
    with_known_scores,
)
from vllm_conformance.families.sampling import contests, draws, late, paths
from vllm_conformance.families.sampling.contests import due_bouts, expect_handicap
from vllm_conformance.families.sampling.cuts import expect_exact_filters, expect_nothing_cut
from vllm_conformance.families.sampling.independence import expect_independent
from vllm_conformance.families.sampling.tail import expect_the_whole_tail
from vllm_conformance.wire.traces import TRACE

NEVER_BY_CHANCE = math.log(1e-9)
STEADY_REPEATS = 6


@clause(
    "sampling.top-k",
    needs=["alternatives", "sampling"],
    harm="silent",
    effect="tokens that `top_k` should remove can still be sampled",
)
def test_top_k(completions: list[Completion], target: Target) -> None:
    """With `top_k`, every sampled token scores at least as much as the k-th best."""
    for completion in with_known_scores(completions, target):
        if (top_k := completion.params.get("top_k", 0)) > 0:
            expect_filter(completion, target, "top_k", partial(beyond_top_k, top_k=top_k))


@clause(
    "sampling.top-p",
    needs=["alternatives", "sampling"],
    harm="silent",
    effect="tokens that `top_p` should remove can still be sampled",
)
def test_top_p(completions: list[Completion], target: Target) -> None:
    """With `top_p`, a token is sampled only if the tokens more likely than it have less than that probability together,
    counted after `min_p` and `top_k`."""
    for completion in with_known_scores(completions, target):
        if (top_p := completion.params.get("top_p", 1)) < 1:
            earlier = {name: completion.params.get(name, 0) for name in ("top_k", "min_p")}
            expect_filter(completion, target, "top_p", partial(beyond_top_p, top_p=top_p, **earlier))


@clause(
    "sampling.min-p",
    needs=["alternatives", "min_p"],
    harm="silent",
    effect="tokens that `min_p` should remove can still be sampled",
)
def test_min_p(completions: list[Completion], target: Target) -> None:
    """With `min_p`, every sampled token has at least that share of the best token's probability."""
    for completion in with_known_scores(completions, target):
        if (min_p := completion.params.get("min_p", 0)) > 0:
            expect_filter(completion, target, "min_p", partial(below_min_p, min_p=min_p))


@clause("sampling.allowed-token-ids", harm="silent", effect="tokens outside `allowed_token_ids` are generated")
def test_allowed_token_ids(completions: list[Completion]) -> None:
    """With `allowed_token_ids`, no other token is generated."""
    for completion in completions:
        allowed = completion.params.get("allowed_token_ids")
        if allowed and completion.token_ids and TRACE not in completion.params:
            holds = set(completion.token_ids) <= set(allowed)
            expect(completion).that("token ids", holds, expected=f"only {allowed}", observed=completion.token_ids)


@clause(
    "sampling.bad-words",
    cases=draws.with_bad_words,
    tokens=30,
    needs=["stop_strings"],
    harm="silent",
    effect="words listed in `bad_words` are generated",
)
def test_bad_words(server: Server, target: Target, case: Case) -> None:
    """A word in `bad_words` is never generated."""
    for completion in forced(server.complete(case)):
        bad = next(word.id for word in target.words if word.text in completion.params["bad_words"])
        holds = bad not in completion.token_ids
        expect(completion).that("token ids", holds, expected=f"no {bad}", observed=completion.token_ids)


@clause(
    "sampling.filters-exact",
    cases=paths.filtered,
    tokens=200,
    needs=["alternatives", "sampling"],
    quiet=True,
    harm="silent",
    effect="`top_k`, `top_p` or `min_p` does not keep exactly the tokens that it should",
)
def test_each_filter_keeps_all_that_it_should(server: Server, target: Target, case: Steps) -> None:
    """`top_k`, `top_p` and `min_p` keep every token that they should, even the least likely. This is checked on each of
    vLLM's sampling paths: alone, in a large batch, with seeds, beside greedy requests, and without logprobs."""
    paths.on_each_path(server, target, case, expect_exact_filters)


@clause(
    "sampling.no-hidden-filter",
    cases=paths.unfiltered,
    tokens=150,
    needs=["alternatives", "sampling", "unfiltered"],
    quiet=True,
    harm="silent",
    effect="unlikely tokens are filtered out, though the request asks for no filter",
)
def test_without_a_filter_nothing_is_cut(server: Server, target: Target, case: Steps) -> None:
    """A request without filters also samples from the least likely 1% of the probability, and can sample from every
    part of the vocabulary. The filters of other requests in its batch do not change that."""
    paths.on_each_path(server, target, case, expect_nothing_cut)


@clause(
    "sampling.tail",
    needs=["reference", "sampling", "unfiltered"],
    harm="silent",
    effect="unlikely tokens are sampled less often than the model says they should be",
)
def test_draws_reach_far_into_the_tail(reference: Reference) -> None:
    """Without filters, tokens that transformers ranks below the best 50, 200, 1,000 and so on are sampled as often as
    they should be. A large `top_k` is not capped."""
    expect_the_whole_tail(reference.draws)


@clause(
    "sampling.logit-bias",
    cases=contests.bias_contests,
    tokens=60,
    needs=contests.NEEDS,
    quiet=True,
    harm="silent",
    effect="`logit_bias` is ignored or applied wrongly",
)
def test_logit_bias(server: Server, target: Target, case: Case) -> None:
    """`logit_bias` adds exactly its value to a token's logit: of two tokens, greedy decoding picks the one that the
    bias puts ahead."""
    expect_handicap(server, target, case, "token picked under logit_bias", due_bouts)


@clause(
    "sampling.presence-penalty",
    cases=contests.output_penalty_contests("presence_penalty"),
    tokens=60,
    needs=contests.NEEDS,
    quiet=True,
    harm="silent",
    effect="`presence_penalty` is ignored or applied wrongly",
)
def test_presence_penalty(server: Server, target: Target, case: Case) -> None:
    """`presence_penalty` is subtracted once from the score of a token in the output. The prompt does not count."""
    expect_handicap(server, target, case, "token picked under presence_penalty", due_bouts)


@clause(
    "sampling.frequency-penalty",
    cases=contests.output_penalty_contests("frequency_penalty"),
    tokens=60,
    needs=contests.NEEDS,
    quiet=True,
    harm="silent",
    effect="`frequency_penalty` is ignored or applied wrongly",
)
def test_frequency_penalty(server: Server, target: Target, case: Case) -> None:
    """`frequency_penalty` is subtracted from a token's score once for each time it is in the output."""
    expect_handicap(server, target, case, "token picked under frequency_penalty", due_bouts)


@clause(
    "sampling.repetition-penalty",
    cases=contests.repetition_contests,
    tokens=60,
    needs=contests.NEEDS,
    quiet=True,
    harm="silent",
    effect="`repetition_penalty` is ignored or applied wrongly",
)
def test_repetition_penalty(server: Server, target: Target, case: Case) -> None:
    """`repetition_penalty` divides the positive logit of a token that is in the prompt or in the output, and multiplies
    a negative one, once."""
    expect_handicap(server, target, case, "token picked under repetition_penalty", due_bouts)


# Private, since rounding does far more to one word repeated than the reference allows for.
@clause(
    "sampling.late-penalties",
    cases=late.long_outputs,
    tokens=100,
    needs=["alternatives", "greedy"],
    private=True,
    harm="silent",
    effect="penalties are applied wrongly late in a long output",
)
def test_penalties_last(server: Server, target: Target, case: Case) -> None:
    """Late in a long output, the penalties still count the tokens from its start, and count every occurrence of a
    frequent token."""
    late.expect_lasting_penalties(server, target, case)


def tokens_of(reply: Reply) -> list[list[int]]:
    return [each.token_ids for each in sorted(reply.completions, key=lambda each: each.index)]


@clause(
    "sampling.seed-repeats",
    cases=draws.seeded_samples,
    tokens=100,
    needs=["sampling"],
    quiet=True,
    harm="silent",
    effect="the same request with the same seed gives different tokens",
)
def test_a_seed_repeats(server: Server, case: Case) -> None:
    """A seeded request, sent alone to a cold cache, gives the same tokens again."""

    def twice(request: Request) -> tuple[Reply, Reply]:
        first, again = server.send_alone(cold(request)), server.send_alone(cold(request))
        return in_both(first, again), in_both(again, first)

    def repeats(pair: tuple[Reply, Reply]) -> bool:
        return tokens_of(pair[0]) == tokens_of(pair[1])

    def in_both(reply: Reply, other: Reply) -> Reply:
        """`shape.choices` reports a choice that is lost."""
        return replace(reply, completions=[each for each in reply.completions if each.index in other.indexes])

    for start in range(0, len(case), draws.SEED_VOTES):
        pairs = [twice(case[start])]
        # Other people's requests can tip a draw on a GPU, but an ignored seed changes nearly every one.
        if not repeats(pairs[0]):
            pairs += map(twice, case[start + 1 : start + draws.SEED_VOTES])
        agreeing = list(filter(repeats, pairs))
        first, again = agreeing[0] if len(agreeing) >= min(2, len(pairs)) else pairs[0]
        if first.completions and again.completions:
            expect(again, first).equal("token ids", observed=tokens_of(again), expected=tokens_of(first))


@clause(
    "sampling.defaults",
    cases=draws.omitted_fields,
    tokens=50,
    needs=["sampling", "unfiltered", "model_facts"],
    quiet=True,
    harm="silent",
    effect="omitted sampling parameters get hidden defaults that change what is sampled",
)
def test_omitted_fields_hide_nothing(server: Server, target: Target, case: Case) -> None:
    """On generate, an omitted sampling parameter has no effect or takes the model's own default: with the same seed, a
    request that spells those values out gives the same tokens."""
    assert target.model
    model_defaults = {name: value for name, value in target.model.sampling_defaults.items() if name in NEUTRAL}
    for omitted in case:
        first = server.send_alone(cold(omitted))
        spelled_out = [
            omitted.with_params(**NEUTRAL | each) for each in ({}, model_defaults)[: 1 + bool(model_defaults)]
        ]
        others = []
        for request in spelled_out:
            others.append(server.send_alone(cold(request)))
            if tokens_of(others[-1]) == tokens_of(first):
                break
        else:
            # Only a difference that holds every time is the defaults' doing, not noise or an ignored seed.
            sent = [first, *others] * STEADY_REPEATS
            if not all(tokens_of(server.send_alone(cold(reply.request))) == tokens_of(reply) for reply in sent):
                continue
        if first.completions:
            expect(first, others[-1]).equal("token ids", observed=tokens_of(first), expected=tokens_of(others[-1]))


@clause(
    "sampling.distribution",
    needs=["alternatives", "sampling"],
    pooled=lists_alternatives,
    harm="silent",
    effect="tokens are not sampled with the probabilities that their logprobs and settings imply",
)
def test_draws_follow_the_distribution(completions: Iterable[Completion], target: Target) -> None:
    """Taken together, the run's sampled tokens follow the distribution that their listed logprobs, the temperature and
    the filters define. A correct sampler fails this in fewer than 1 run in 5,000."""
    for name, pool in pools(completions, target).items():
        evidence, threshold = float(log_evidence(pool.log_ratios)), log_threshold(name)
        where = f"{pool.tokens} tokens pooled for {name}; no single request shows it"
        expect(pool.most_telling, where=where, cause=pool.likeliest.description).at_most(
            "log likelihood ratio of a wrong sampler", observed=evidence, limit=threshold
        )


@clause(
    "sampling.samples-differ",
    cases=draws.several_samples,
    tokens=100,
    needs=["alternatives", "n", "sampling"],
    quiet=True,
    harm="silent",
    effect="samples of one prompt are copies of each other",
)
def test_samples_differ(server: Server, target: Target, case: Case) -> None:
    """Samples of one prompt are not copies of each other, whether they are the `n` choices of one request, or separate
    requests with different seeds or no seed."""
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


@clause(
    "sampling.independent",
    cases=paths.side_by_side,
    tokens=100,
    needs=["alternatives", "sampling"],
    quiet=True,
    harm="silent",
    effect="samples share their randomness, so they are not independent",
)
def test_samples_are_independent(server: Server, target: Target, case: Steps) -> None:
    """Every token is sampled with fresh randomness. Requests in a batch do not share it, whatever their prompts and
    seeds, and a step does not reuse that of the step before."""
    paths.on_each_path(server, target, case, expect_independent)
