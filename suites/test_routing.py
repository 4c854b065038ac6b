"""`routing.`: `routed_experts` says which experts really served each token, so that a trainer can replay them."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

import numpy as np

from vllm_conformance import GREEDY, Case, Completion, Reference, Request, Server, Target, clause, cold, expect
from vllm_conformance.checks.conditions import send_warm
from vllm_conformance.checks.routing import decoded, dense_layers, due_shape, expect_same_routing, misfit, shaped
from vllm_conformance.families.routing import cause_of_wrong_picks, expect_the_routers_picks, routed_choices, two_turns
from vllm_conformance.strategies import prefixes
from vllm_conformance.wire.routing import decode_routing

MOST_OUTPUTS, MOST_ROWS = 400, 64


def fed_back(completion: Completion) -> Request:
    """The same inputs, all as a prompt."""
    return cold(Request("generate", completion.prompt_ids + completion.token_ids[:-1], GREEDY | {"max_tokens": 1}))


@clause(
    "routing.decodes", needs=["routed_experts"], harm="loud", effect="`routed_experts` is missing or cannot be decoded"
)
def test_routing_decodes(completions: list[Completion]) -> None:
    """Every choice has `routed_experts`: base64 of a `.npy` file with three axes of integers."""
    for completion in completions:
        if completion.request.streams and not completion.routed_experts:  # `stream.routing` says which must.
            continue
        try:
            decode_routing(completion.routed_experts)
            problem = None
        except ValueError as error:
            problem = str(error)
        expect(completion).that("routed_experts", problem is None, expected="an array of ids", observed=problem)


@clause(
    "routing.shape",
    needs=["routed_experts"],
    harm="loud",
    effect="`routed_experts` has the wrong shape, so it does not line up with the tokens",
)
def test_routing_shape(completions: list[Completion], target: Target) -> None:
    """`routed_experts` has a row for each prompt and output token except the last, starting at
    `routed_experts_prompt_start`. A row has every layer of the model, and the model's number of experts per token."""
    for completion, routing in decoded(each for each in completions if each.prompt_ids):
        expect(completion).equal("shape", observed=routing.shape, expected=due_shape(completion, routing, target))


@clause(
    "routing.experts",
    needs=["routed_experts"],
    harm="silent",
    effect="`routed_experts` names experts that no router could have picked",
)
def test_experts_are_possible(completions: list[Completion], target: Target) -> None:
    """In `routed_experts`, an MoE layer names distinct experts that the model has, and a dense layer is all zeros."""
    for completion, routing in shaped(completions, target):
        expected, observed = misfit(routing, target) or (None, None)
        expect(completion).that("experts", expected is None, expected=expected, observed=observed)


@clause(
    "routing.varies",
    needs=["routed_experts"],
    pooled=True,
    harm="silent",
    effect="`routed_experts` shows the same experts for every token in a layer",
)
def test_every_layer_varies(completions: Iterable[Completion], target: Target) -> None:
    """Over the whole run, no MoE layer sends every token to the same experts."""
    whole = (each for each in completions if not each.request.streams)  # Sound streams must not excuse these.
    fitting = ((each, routing) for each, routing in shaped(whole, target) if not misfit(routing, target))
    sound = [(each, routing[-MOST_ROWS:].copy()) for each, routing in islice(fitting, MOST_OUTPUTS)]
    if alike := [routing for _, routing in sound if routing.shape[1:] == sound[0][1].shape[1:]]:
        rows, longest = np.concatenate(alike), max(sound, key=lambda each: len(each[1]))[0]
        for layer in np.delete(np.arange(rows.shape[1]), dense_layers(rows, target)):
            expect(longest, where=f"layer {layer}, pooled over {len(rows)} rows").at_least(
                "experts in use", observed=len(np.unique(rows[:, layer])), limit=rows.shape[2] + 1
            )


@clause(
    "routing.choices",
    cases=routed_choices,
    tokens=100,
    needs=["routed_experts", "n", "sampling"],
    harm="silent",
    effect="with `n` above 1, a choice's `routed_experts` do not belong to its tokens",
)
def test_each_choice_has_its_own_rows(server: Server, target: Target, case: Case) -> None:
    """Each of `n` choices has the `routed_experts` of its own tokens: sending those tokens back as a prompt gives the
    same rows."""
    choices = [each for each in server.complete(case) if each.prompt_ids]
    for choice, again in zip(choices, server.send([fed_back(each) for each in choices]), strict=True):
        expect_same_routing("routing of a choice", again.only, choice, target)


@clause(
    "routing.cached",
    cases=prefixes.cacheable,
    tokens=100,
    needs=["routed_experts", "prefix_cache"],
    quiet=True,
    harm="silent",
    effect="a prefix-cache hit changes the `routed_experts` of the prompt",
)
def test_cached_tokens_keep_their_rows(server: Server, target: Target, case: Case) -> None:
    """A prompt that is served from the prefix cache has the same `routed_experts` as when it was computed."""
    first = server.send_alone(request := cold(case[0]))
    for warm in send_warm(server, case, after=request):
        expect_same_routing("routing on a cache hit", first.only, warm.only, target)


@clause(
    "routing.chunked",
    cases=prefixes.long_prompts,
    tokens=100,
    needs=["routed_experts", "chunked_prefill"],
    quiet=True,
    harm="silent",
    effect="chunked prefill changes the `routed_experts` of the prompt",
)
def test_rows_survive_chunked_prefill(server: Server, target: Target, case: Case) -> None:
    """A prompt's `routed_experts` do not depend on where its prefill is cut into chunks."""
    request, neighbour = (each.with_params(prompt_logprobs=None) for each in case)
    whole = server.send_alone(cold(request)).only
    start = server.send_alone(cold(replace(request, prompt=request.prompt[:16]))).only
    _, cut_elsewhere = server.send([cold(neighbour), cold(request)])
    for other in (start, cut_elsewhere.only):
        expect_same_routing("routing across chunks", other, whole, target)


@clause(
    "routing.continuation",
    cases=two_turns,
    tokens=60,
    needs=["routed_experts"],
    harm="silent",
    effect="a second turn's `routed_experts` do not continue those of the first",
)
def test_a_second_turn_continues_the_rows(server: Server, target: Target, case: Case) -> None:
    """A second turn's `routed_experts` begin with the first turn's rows. With `routed_experts_prompt_start`, only the
    new rows are returned."""
    if (first := server.send_alone(case[0]).only) is None:
        return
    so_far = first.prompt_ids + first.token_ids
    second = replace(case[1], prompt=so_far + case[1].prompt)
    whole, new_rows = server.send([second, second.with_params(routed_experts_prompt_start=len(so_far) - 1)])
    expect_same_routing("routing of the first turn", first, whole.only, target)
    for completion, routing in decoded(new_rows.completions):
        if expect(completion).equal("shape", observed=routing.shape, expected=due_shape(completion, routing, target)):
            expect_same_routing("routing of the second turn", whole.only, completion, target)


@clause(
    "routing.router",
    needs=["routed_experts", "reference", "routing_replay"],
    harm="silent",
    effect="`routed_experts` differs from the experts that the model picks in transformers",
)
def test_experts_are_the_routers_choice(reference: Reference, target: Target) -> None:
    """For every token and layer, the last included, `routed_experts` names the experts that the model's router picks in
    transformers, up to near-ties."""
    expect_the_routers_picks(reference.outputs, target, cause_of_wrong_picks(reference))


@clause(
    "routing.replay",
    needs=["routed_experts", "reference", "routing_replay"],
    harm="silent",
    effect="replaying `routed_experts` in transformers does not reproduce the server's logprobs",
)
def test_replay_reproduces_the_logprobs(reference: Reference) -> None:
    """When transformers is made to use the server's experts, every logprob agrees with the server's as closely as it
    would for a dense model."""
    reference.of_replay.expect("logprobs against the replay")
