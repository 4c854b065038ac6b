"""`logprobs.`: the numbers that trainers use are there, in place, and mean what the server's mode says."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from vllm_conformance import MASKED, Case, Completion, Reply, Server, Target, clause, expect
from vllm_conformance.checks.agreement import expect_same_greedy
from vllm_conformance.checks.filters import with_known_scores
from vllm_conformance.checks.mode import look_like_logits, mode_variants, signs_of_processing
from vllm_conformance.checks.precision import expect_full_precision
from vllm_conformance.checks.rescoring import expect_rescored
from vllm_conformance.families import logprobs
from vllm_conformance.strategies import texts
from vllm_conformance.wire.table import MISSING, Flags, Floats, Table, count_distinct
from vllm_conformance.wire.traces import TRACE

ROUNDING = 1e-5


def asking_for_the_best(completions: list[Completion]) -> Iterator[Completion]:
    return (each for each in completions if "logprobs" in each.params and "logprob_token_ids" not in each.params)


def with_alternatives(completions: list[Completion]) -> Iterator[tuple[Completion, Table, Flags]]:
    """Each that lists several at some position, with its table and those positions."""
    for completion in asking_for_the_best(completions):
        if (several := completion.table.counts > 1).any():
            yield completion, completion.table, several


@clause("logprobs.one-per-token", harm="silent", effect="outputs do not have exactly one logprob for each token")
def test_one_logprob_per_token(completions: list[Completion]) -> None:
    """A request that asks for logprobs gets exactly one for each generated token."""
    for completion in asking_for_the_best(completions):
        observed = None if completion.columns is None else len(completion.columns)
        expect(completion).equal("number of logprobs", observed=observed, expected=len(completion.token_ids))


@clause(
    "logprobs.labels", harm="silent", effect="logprobs are labelled with other tokens than those that were generated"
)
def test_logprobs_are_labelled_in_order(completions: list[Completion]) -> None:
    """The logprobs come in the order of the tokens, each labelled with the token that was sampled."""
    for completion in completions:
        if completion.columns and len(completion.columns) == len(completion.token_ids):
            expect(completion).equal("labels", observed=completion.columns.labels, expected=completion.token_ids)


@clause(
    "logprobs.range", harm="silent", effect="some logprobs are impossible values, such as -9999 or a number above 0"
)
def test_logprobs_are_in_range(completions: list[Completion], target: Target) -> None:
    """A sampled token's logprob is finite, not the filler -9999 and, unless the server returns logits, at most 0."""
    for completion in completions:
        # A trace may hold a token that the request's filters remove.
        if not (table := completion.columns) or (target.mode.processed and TRACE in completion.params):
            continue
        # A grammar masks even raw scores.
        masks_show = target.mode.processed or "structured_outputs" in completion.params
        # A logit of -100 at temperature 0.01 really is below the floor.
        magnified = target.mode.processed and target.mode.logits and 0 < completion.params.get("temperature", 1) < 0.05
        check, own = expect(completion), table.own.logprobs
        lowest, highest = own if masks_show else np.fmin(own, table.worst), np.fmax(own, table.best)
        check.at_each("logprob", (lowest > MASKED) | magnified, expected=f"above {MASKED:g}", observed=lowest)
        if not target.mode.logits:
            check.at_each("logprob", highest <= ROUNDING, expected="at most 0", observed=highest)


@clause(
    "logprobs.alternative-count", harm="silent", effect="replies list more or fewer top logprobs than were asked for"
)
def test_number_of_alternatives(completions: list[Completion], target: Target) -> None:
    """Each position lists as many alternatives as `logprobs` asks for. Whether the sampled token comes on top of those
    depends on the route and the release."""
    for completion in asking_for_the_best(completions):
        asked, listed, ranks = completion.params["logprobs"], completion.table.counts, completion.table.own.ranks
        counts = target.dialect.alternative_counts(completion.request.route, asked)
        fewest, most = np.full_like(listed, min(counts)), np.full_like(listed, max(counts))
        if len(counts) > 1:
            ranked = ranks != MISSING
            fewest[ranked] = most[ranked] = asked + (ranks[ranked] > asked)
        expect(completion).at_each(
            "number of alternatives",
            (listed == fewest) | (listed == most),
            expected=lambda index: " or ".join(map(str, {int(fewest[index]), int(most[index])})),
            observed=listed,
        )


@clause(
    "logprobs.alternative-labels",
    needs=["alternatives"],
    harm="silent",
    effect="top logprobs are listed under the wrong token ids",
)
def test_alternatives_have_their_own_labels(completions: list[Completion]) -> None:
    """The first alternative is the sampled token, and each of the others carries its own id."""
    for completion, table, several in with_alternatives(completions):
        labels = table.alternatives.token_ids
        expect(completion).at_each(
            "labels of the alternatives",
            (labels[:, 0] == table.own.token_ids) & (count_distinct(labels) == table.counts),
            among=several,
            expected=lambda index: f"{completion.token_ids[index]} first, then distinct ids",
            observed=lambda index: [other.token_id for other in completion.positions[index].alternatives],
        )


@clause(
    "logprobs.alternative-order",
    needs=["alternatives"],
    harm="silent",
    effect="top logprobs are out of order, or do not start with the sampled token's",
    harm_by_subject={"ranks": ("cosmetic", "the `rank` fields of top logprobs do not match their values")},
)
def test_alternatives_are_in_order(completions: list[Completion], target: Target) -> None:
    """The first alternative has the sampled token's logprob, the others follow best first, and any ranks agree."""
    slack = target.tolerance.slack

    def never_rise(values: Floats) -> Flags:
        return np.logical_not((values[:, 1:] > values[:, :-1] + slack).any(axis=1))

    for completion, table, several in with_alternatives(completions):
        values, ranks = table.alternatives.logprobs, table.alternatives.ranks
        ordered = (abs(values[:, 0] - table.own.logprobs) <= slack) & never_rise(values[:, 1:])
        expect(completion).at_each(
            "order of the alternatives",
            ordered,
            among=several,
            expected=lambda index: f"{table.own.logprobs[index]:.5g} first, then best first",
            observed=lambda index: [other.logprob for other in completion.positions[index].alternatives],
        )
        ranked = ranks != MISSING
        by_rank = np.take_along_axis(np.where(ranked, values, np.nan), ranks.argsort(), axis=1)
        from_one = np.where(ranked, ranks, 2).min(axis=1) == 1
        expect(completion).at_each(
            "ranks",
            from_one & (count_distinct(ranks) == ranked.sum(axis=1)) & never_rise(by_rank),
            among=several & ordered & ranked.any(axis=1),
            expected="distinct ranks from 1, with the lowest on the best logprob",
            observed=lambda index: [
                f"rank {other.rank} for {other.logprob:.3f}" for other in completion.positions[index].alternatives
            ],
        )


@clause(
    "logprobs.alternative-mass",
    needs=["alternatives", "normalised_logprobs"],
    harm="silent",
    effect="the probabilities of the top tokens add up to an impossible total",
)
def test_mass_of_the_alternatives(completions: list[Completion], target: Target) -> None:
    """The probabilities of the alternatives add up to at most 1. They add up to exactly 1 if the list has every token
    that the filters left."""
    slack = target.tolerance.slack
    for completion, table, several in with_alternatives(completions):
        check, mass, sound = expect(completion), table.mass, several & (table.best <= ROUNDING)
        check.at_each("probability mass", mass <= 1 + slack, among=sound, expected="at most 1", observed=mass)
        if target.mode.processed:
            whole = sound & (table.worst <= MASKED)
            check.at_each("probability mass", mass >= 1 - slack, among=whole, expected="at least 1", observed=mass)


@clause(
    "logprobs.greedy",
    needs=["alternatives", "greedy"],
    harm="silent",
    effect="greedy decoding does not pick the most likely token",
)
def test_greedy_takes_a_best_token(completions: list[Completion], target: Target) -> None:
    """At temperature 0, no alternative scores higher than the token taken."""
    greedy = [each for each in with_known_scores(completions, target) if each.params["temperature"] == 0]
    for completion, table, several in with_alternatives(greedy):
        expect(completion).at_each(
            "greedy token's score",
            table.own.logprobs >= table.best - target.tolerance.slack,
            among=several,
            expected=lambda index: f"at least {table.best[index]:.5g}",
            observed=table.own.logprobs,
        )


@clause(
    "logprobs.prompt",
    needs=["prompt_logprobs"],
    harm="silent",
    effect="prompt logprobs are missing, impossible, or listed under the wrong tokens",
)
def test_prompt_logprobs(replies: list[Reply], target: Target) -> None:
    """Prompt logprobs have one item for each prompt token, and the first is null. Each other item lists the prompt's
    own token first and then the best k tokens, whose probabilities add up to at most 1."""
    for reply in replies:
        asked, items = reply.request.params.get("prompt_logprobs"), reply.prompt_logprobs
        if asked is None or not reply.prompt_ids:
            continue
        count = None if items is None else len(items)
        if not expect(reply).equal("number of prompt logprobs", observed=count, expected=len(reply.prompt_ids)):
            continue
        own_ids = [item[0].token_id if item else None for item in items or ()]
        expect(reply).equal("tokens of the prompt logprobs", observed=own_ids, expected=[None, *reply.prompt_ids[1:]])
        table, slack = reply.prompt_table, target.tolerance.slack
        at_each = partial(expect(reply).at_each, place=lambda index: f"prompt position {index + 1}")
        # The prompt's own token is listed in addition only when it is not among the best.
        extra = (table.counts == asked + 1) & (table.own.logprobs <= table.worst + slack)
        at_each(
            "prompt alternatives",
            extra | (table.counts == asked),
            expected=f"the best {asked}",
            observed=lambda index: reply.prompt_positions[index].best_first,
        )
        at_each("prompt logprob", table.worst > MASKED, expected=f"above {MASKED:g}", observed=table.worst)
        if not target.mode.logits:
            sound, mass = table.best <= ROUNDING, table.mass
            at_each("prompt logprob", sound, expected="at most 0", observed=table.best)
            at_each("prompt probability mass", mass <= 1 + slack, among=sound, expected="at most 1", observed=mass)


@clause(
    "logprobs.mode",
    cases=logprobs.one_text_a_route,
    tokens=60,
    harm="silent",
    effect="logprobs do not follow the server's `--logprobs-mode`",
)
def test_one_mode_throughout(server: Server, target: Target, case: Case) -> None:
    """Every route follows the configured `--logprobs-mode`. A temperature, a filter or forcing a token must not change
    raw logprobs, and must change processed ones."""
    for request in case:
        variants = server.send(
            mode_variants(request, target.words[0], min(5, target.max_logprobs), target.has("logit_bias"))
        )
        neutral = variants[0].only
        if not (target.mode_detected and neutral and neutral.positions):
            continue
        for index, processed in signs_of_processing(variants).items():
            observed, expected = ("processed" if each else "raw" for each in (processed, target.mode.processed))
            expect(variants[index], neutral).equal("scores", observed=observed, expected=expected)
        if len(neutral.positions[0].alternatives) > 1:
            observed, expected = (
                "logits" if each else "logprobs" for each in (look_like_logits(neutral.positions), target.mode.logits)
            )
            expect(neutral).equal("scores", observed=observed, expected=expected)
        if target.declared_mode:
            expect(*variants[1::-1]).equal("logprobs mode", observed=str(target.mode), expected=target.declared_mode)


@clause(
    "logprobs.rescoring",
    cases=logprobs.unfiltered_samples,
    tokens=250,
    harm="silent",
    effect="generated tokens get different logprobs when the same server scores them again",
)
def test_rescoring_reproduces_the_logprobs(server: Server, target: Target, case: Case) -> None:
    """Scoring prompt plus output as one prompt reproduces the logprobs of the output and of its alternatives."""
    expect_rescored(server, target, server.complete(case))


@clause(
    "logprobs.no-side-effect",
    cases=logprobs.greedy_texts,
    tokens=100,
    needs=["alternatives", "greedy"],
    harm="silent",
    effect="asking for logprobs changes which tokens are generated",
)
def test_asking_changes_nothing(server: Server, target: Target, case: Case) -> None:
    """Asking for logprobs does not change the greedy tokens, other than at a near-tie."""
    replies = server.send([*case, *(request.with_params(logprobs=None) for request in case)])
    pairs = [(a.only, b.only) for a, b in zip(replies, replies[len(case) :], strict=False) if a.only and b.only]
    expect_same_greedy("greedy ids without logprobs", pairs, target)


def expect_chosen_ids_scored(completions: list[Completion]) -> None:
    for completion in completions:
        for index, sampled in enumerate(completion.token_ids):
            position = completion.positions[index] if completion.positions else None
            expected = list(dict.fromkeys([sampled, *completion.params["logprob_token_ids"]]))
            observed = position and [other.token_id for other in position.alternatives]
            subject = "labels of the alternatives" if position and position.by_token is None else "scored ids"
            expect(completion, where=f"position {index}").equal(subject, observed=observed, expected=expected)


@clause(
    "logprobs.chosen-ids",
    cases=texts.counted_chosen_ids,
    needs=["alternatives", "chosen_ids"],
    quiet=True,
    harm="silent",
    effect="`logprob_token_ids` does not return the logprobs of exactly those ids",
)
def test_chosen_ids_are_scored(server: Server, case: Case) -> None:
    """With `logprob_token_ids` and a matching `logprobs`, each position lists the sampled token and then those ids."""
    expect_chosen_ids_scored(server.complete(case))


@clause(
    "logprobs.chosen-ids-alone",
    cases=texts.chosen_ids,
    needs=["alternatives", "chosen_ids"],
    quiet=True,
    harm="silent",
    effect="without `logprobs`, `logprob_token_ids` does not return the logprobs of those ids",
)
def test_chosen_ids_alone_are_scored(server: Server, case: Case) -> None:
    """`logprob_token_ids` returns the logprobs of those ids even when the request has no `logprobs`."""
    expect_chosen_ids_scored(server.complete(case))


@clause(
    "logprobs.precision",
    needs=["normalised_logprobs"],
    harm="silent",
    effect="logprobs are rounded to less than float32 precision",
)
def test_logprobs_keep_their_precision(replies: list[Reply], target: Target) -> None:
    """Logprobs have float32's precision, for sampled tokens, alternatives and prompts: they are not computed in 16 bits
    or rounded to a few decimals."""
    for reply in replies:
        expect_full_precision(reply, target)
