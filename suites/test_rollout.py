"""`rollout.`: the contract still holds at a trainer's sizes, where kernels, positions, blocks and slots go wrong."""

from dataclasses import replace

from vllm_conformance import Case, Completion, Reference, Server, Target, clause, cold, expect_same_answers
from vllm_conformance.families.rollout import cache, cases, crowd, groups, length
from vllm_conformance.families.rollout.rescoring import expect_rescored, limits_at, whole_outputs
from vllm_conformance.reference.left_out import note_left_out

SCENARIOS = [
    f"rollout.{name}" for name in ("long-outputs", "groups", "seeded-groups", "crowd", "turns", "long-prompts")
]


@clause(
    "rollout.long-outputs",
    cases=cases.long_outputs,
    needs=["deep"],
    quiet=True,
    harm="silent",
    effect="long outputs are cut short or have wrong logprobs",
)
def test_long_outputs(server: Server, target: Target, case: Case) -> None:
    """An output runs to the end of the context, or to 32,768 tokens, streamed or not and with or without `max_tokens`.
    At every position it has the logprobs that it gets when it is sent back as a prompt."""
    length.note_length(target, case)
    outputs = whole_outputs(length.send_as_they_fit(server, target, case), target)
    expect_rescored(server, target, [[each] for each in outputs])


def sound_members(server: Server, target: Target, group: Case) -> list[Completion]:
    """In order. There are none if they break the rule, so that one fault is reported once."""
    length.note_groups(target)
    members = groups.members_of(server, target, group)
    if not expect_rescored(server, target, [[each] for each in members]):
        return []
    return members if groups.expect_independent(members, target) else []


@clause(
    "rollout.groups",
    cases=cases.groups,
    needs=["deep", "sampling"],
    quiet=True,
    harm="silent",
    effect="samples of one prompt are incomplete, copy each other, or have wrong logprobs",
)
def test_groups(server: Server, target: Target, case: Case) -> None:
    """Up to 64 samples of one prompt, as `n` choices or as separate requests, are all there and are independent draws.
    Each has the logprobs of its own tokens."""
    all(sound_members(server, target, group) for group in groups.in_groups(case))


@clause(
    "rollout.seeded-groups",
    cases=cases.seeded_groups,
    needs=["deep", "sampling"],
    quiet=True,
    harm="silent",
    effect="seeded samples of one prompt are incomplete, alike, unrepeatable, or have wrong logprobs",
)
def test_seeded_groups(server: Server, target: Target, case: Case) -> None:
    """Samples of one prompt are also complete and independent, with the right logprobs, when they have seeds: one for
    all `n` choices, or one for each request. Sent again, they give the same tokens, as far as numerical noise
    allows."""
    for group in groups.in_groups(case):
        if not (members := sound_members(server, target, group)):
            return
        groups.expect_repeated(members, groups.members_of(server, target, group), target)


@clause(
    "rollout.crowd",
    cases=cases.crowd,
    needs=["deep"],
    evidence=["metrics"],
    quiet=True,
    harm="silent",
    effect="under heavy load, requests get wrong logprobs or do not follow their own settings",
)
def test_crowd(server: Server, target: Target, case: Case) -> None:
    """When 256 different requests run at once, or as many as the server admits, each follows its own sampling
    parameters and has the logprobs of its own prompt and tokens."""
    outputs = whole_outputs(crowd.send_together(server, target, case), target)
    for output in outputs:
        crowd.expect_own_settings(output, target)
    expect_rescored(server, target, [[each] for each in outputs if crowd.has_the_models_scores(each, target)])


@clause(
    "rollout.turns",
    cases=cases.turns,
    needs=["deep", "prefix_cache"],
    quiet=True,
    harm="silent",
    effect="long conversations get wrong logprobs as their cached prefix grows",
)
def test_turns(server: Server, target: Target, case: Case) -> None:
    """In a conversation of up to 64 turns whose growing prefix is cached, every output has the logprobs that the whole
    transcript gets from a cold cache."""
    length.note_turns(target, case)
    if outputs := cache.converse(server, target, case):
        expect_rescored(server, target, [outputs])


@clause(
    "rollout.long-prompts",
    cases=cases.alike_prompts,
    needs=["deep", "prefix_cache", "alternatives"],
    quiet=True,
    harm="silent",
    effect="long prompts get wrong answers when a similar prompt is cached",
)
def test_long_prompts(server: Server, target: Target, case: Case) -> None:
    """A long prompt may differ from a cached one in a single place: early, in the middle or late. It reuses only the
    cache before that place, and gets the same answer as from a cold cache."""
    length.note_reach(target)
    warm = cache.answers_after(server, target, cold(case[0]), case[1:])
    pairs = [
        (first, again) for replies in warm for first in server.send([cold(replies[0].request)]) for again in replies
    ]
    expect_same_answers("from a warm cache", pairs, replace(target, tolerance=limits_at(target, len(case[0].prompt))))


@clause(
    "rollout.reference",
    needs=["deep", "reference"],
    fed_by=SCENARIOS,
    harm="silent",
    effect="in long or large rollouts, logprobs differ from those that transformers computes",
)
def test_rollouts_against_the_reference(reference: Reference) -> None:
    """At every position, the outputs of the other `rollout.` clauses have the logprobs that transformers computes. This
    finds faults that decoding and prefill share, such as a wrong position encoding or attention window."""
    outputs = [each for each in reference.outputs if each.source.exchange.sender in (*SCENARIOS, "traffic.recalled")]
    reference.compare(outputs).expect("logprobs against the reference")
    note_left_out(reference.summary)
