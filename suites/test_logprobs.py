"""`logprobs.`: the numbers that trainers use are there, in place, and mean what the server's mode says."""

import itertools
from collections.abc import Iterator

from vllm_conformance import MASKED, Case, Completion, Expectation, Position, Reply, Server, Target, clause, expect
from vllm_conformance.checks.agreement import expect_same_greedy
from vllm_conformance.checks.filters import with_known_scores
from vllm_conformance.checks.mode import look_like_logits, mass, mode_variants, signs_of_processing
from vllm_conformance.checks.rescoring import expect_rescored
from vllm_conformance.families import logprobs
from vllm_conformance.strategies import texts

ROUNDING = 1e-5


def asking_for_the_best(completions: list[Completion]) -> Iterator[Completion]:
    return (each for each in completions if "logprobs" in each.params and "logprob_token_ids" not in each.params)


def each_position(completions: list[Completion]) -> Iterator[tuple[Completion, Position, Expectation]]:
    for completion in asking_for_the_best(completions):
        for index, position in enumerate(completion.positions):
            yield completion, position, expect(completion, where=f"position {index}")


@clause("logprobs.one-per-token")
def test_one_logprob_per_token(completions: list[Completion]) -> None:
    """A request that asks for logprobs gets exactly one for each generated token."""
    for completion in asking_for_the_best(completions):
        observed = None if completion.logprobs is None else len(completion.logprobs)
        expect(completion).equal("number of logprobs", observed=observed, expected=len(completion.token_ids))


@clause("logprobs.labels")
def test_logprobs_are_labelled_in_order(completions: list[Completion]) -> None:
    """The logprobs come in the order of the tokens, each labelled with the token that was sampled."""
    for completion in completions:
        if completion.logprobs and len(completion.logprobs) == len(completion.token_ids):
            labels = [position.own.token_id for position in completion.logprobs]
            expect(completion).equal("labels", observed=labels, expected=completion.token_ids)


@clause("logprobs.range")
def test_logprobs_are_in_range(completions: list[Completion], target: Target) -> None:
    """A sampled token's logprob is finite, not the filler -9999 and, unless the server returns logits, at most 0."""
    for completion in completions:
        # A grammar masks even raw scores.
        masks_show = target.mode.processed or "structured_outputs" in completion.params
        # A logit of -100 at temperature 0.01 really is below the floor.
        magnified = target.mode.processed and target.mode.logits and 0 < completion.params.get("temperature", 1) < 0.05
        for index, position in enumerate(completion.logprobs or ()):
            check = expect(completion, where=f"position {index}")
            lowest = position.own.logprob if masks_show else min([position.own.logprob, *position.best_first])
            check.that("logprob", lowest > MASKED or magnified, expected=f"above {MASKED:g}", observed=lowest)
            if not target.mode.logits:
                highest = max([position.own.logprob, *position.best_first])
                check.at_most("logprob", observed=highest, limit=0, slack=ROUNDING)


@clause("logprobs.alternative-count")
def test_number_of_alternatives(completions: list[Completion], target: Target) -> None:
    """Each position lists as many alternatives as the dialect gives for the number asked."""
    for completion, position, check in each_position(completions):
        asked, listed = completion.params["logprobs"], len(position.alternatives)
        counts = target.dialect.alternative_counts(completion.request.route, asked)
        if len(counts) > 1 and position.own.rank is not None:
            counts = {asked if position.own.rank <= asked else asked + 1}
        check.that("number of alternatives", listed in counts, expected=" or ".join(map(str, counts)), observed=listed)


@clause("logprobs.alternative-labels", needs=["alternatives"])
def test_alternatives_have_their_own_labels(completions: list[Completion]) -> None:
    """The first alternative is the sampled token, and each of the others carries its own id."""
    for _, position, check in each_position(completions):
        if len(position.alternatives) > 1:
            labels = [other.token_id for other in position.alternatives]
            holds = position.by_token is not None and labels[0] == position.own.token_id
            expected = f"{position.own.token_id} first, then distinct ids"
            check.that("labels of the alternatives", holds, expected=expected, observed=labels)


@clause("logprobs.alternative-order", needs=["alternatives"])
def test_alternatives_are_in_order(completions: list[Completion], target: Target) -> None:
    """The first alternative has the sampled token's logprob, the others follow best first, and any ranks agree."""
    slack = target.tolerance.slack
    for _, position, check in each_position(completions):
        if len(position.alternatives) < 2:
            continue
        values = [other.logprob for other in position.alternatives]
        ordered = abs(values[0] - position.own.logprob) <= slack and all(
            later <= earlier + slack for earlier, later in itertools.pairwise(values[1:])
        )
        expected = f"{position.own.logprob:.5g} first, then best first"
        if check.that("order of the alternatives", ordered, expected=expected, observed=values):
            ranked = sorted((other.rank, other.logprob) for other in position.alternatives if other.rank is not None)
            agree = all(a[0] < b[0] and b[1] <= a[1] + slack for a, b in itertools.pairwise(ranked))
            if ranked:
                observed = [other.rank for other in position.alternatives]
                check.that("ranks", agree and ranked[0][0] == 1, expected="from 1, by logprob", observed=observed)


@clause("logprobs.alternative-mass", needs=["alternatives", "normalised_logprobs"])
def test_mass_of_the_alternatives(completions: list[Completion], target: Target) -> None:
    """The alternatives' probabilities add up to at most 1, and to exactly 1 if they include every unmasked token."""
    for _, position, check in each_position(completions):
        values = position.best_first
        if len(values) > 1 and values[0] <= ROUNDING:
            check.at_most("probability mass", observed=mass(values), limit=1, slack=target.tolerance.slack)
            if target.mode.processed and values[-1] <= MASKED:
                check.at_least("probability mass", observed=mass(values), limit=1, slack=target.tolerance.slack)


@clause("logprobs.greedy", needs=["alternatives"])
def test_greedy_takes_a_best_token(completions: list[Completion], target: Target) -> None:
    """At temperature 0, no alternative scores higher than the token taken."""
    greedy = [each for each in with_known_scores(completions, target) if each.params["temperature"] == 0]
    for _, position, check in each_position(greedy):
        if len(position.alternatives) > 1:
            best = position.best_first[0]
            check.at_least(
                "greedy token's score", observed=position.own.logprob, limit=best, slack=target.tolerance.slack
            )


@clause("logprobs.prompt", needs=["prompt_logprobs"])
def test_prompt_logprobs(replies: list[Reply], target: Target) -> None:
    """Prompt logprobs have one item per prompt token. The first is null; each other has its own token first, then the
    best k, with a mass of at most 1."""
    for reply in replies:
        asked, items = reply.request.params.get("prompt_logprobs"), reply.prompt_logprobs
        if asked is None or not reply.prompt_ids:
            continue
        count = None if items is None else len(items)
        if not expect(reply).equal("number of prompt logprobs", observed=count, expected=len(reply.prompt_ids)):
            continue
        own_ids = [item[0].token_id if item else None for item in items or ()]
        expect(reply).equal("tokens of the prompt logprobs", observed=own_ids, expected=[None, *reply.prompt_ids[1:]])
        for index, position in enumerate(reply.prompt_positions, start=1):
            check, values = expect(reply, where=f"prompt position {index}"), position.best_first
            # The prompt's own token is listed in addition only when it is not among the best.
            extra = len(values) == asked + 1 and position.own.logprob <= values[-1] + target.tolerance.slack
            check.that(
                "prompt alternatives", extra or len(values) == asked, expected=f"the best {asked}", observed=values
            )
            check.that("prompt logprob", values[-1] > MASKED, expected=f"above {MASKED:g}", observed=values[-1])
            if not target.mode.logits and check.at_most("prompt logprob", observed=values[0], limit=0, slack=ROUNDING):
                check.at_most("prompt probability mass", observed=mass(values), limit=1, slack=target.tolerance.slack)


@clause("logprobs.mode", cases=logprobs.one_text_a_route, tokens=60)
def test_one_mode_throughout(server: Server, target: Target, case: Case) -> None:
    """Every route follows one logprobs mode, the configured one: a temperature, a filter and forcing all leave raw
    scores alone, and all change processed ones."""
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


@clause("logprobs.rescoring", cases=logprobs.unfiltered_samples, tokens=250)
def test_rescoring_reproduces_the_logprobs(server: Server, target: Target, case: Case) -> None:
    """Scoring prompt plus output as one prompt reproduces the logprobs of the output and of its alternatives."""
    expect_rescored(server, target, server.complete(case))


@clause("logprobs.no-side-effect", cases=logprobs.greedy_texts, tokens=100, needs=["alternatives"])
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


@clause("logprobs.chosen-ids", cases=texts.counted_chosen_ids, needs=["alternatives", "chosen_ids"], quiet=True)
def test_chosen_ids_are_scored(server: Server, case: Case) -> None:
    """With `logprob_token_ids` and a matching `logprobs`, each position lists the sampled token and then those ids."""
    expect_chosen_ids_scored(server.complete(case))


@clause("logprobs.chosen-ids-alone", cases=texts.chosen_ids, needs=["alternatives", "chosen_ids"], quiet=True)
def test_chosen_ids_alone_are_scored(server: Server, case: Case) -> None:
    """`logprob_token_ids` is enough to get those scores: it needs no count of alternatives beside it."""
    expect_chosen_ids_scored(server.complete(case))
