"""`weights.`: a server that was updated to a checkpoint answers as one that was started on it."""

from functools import partial

from vllm_conformance import Feature, Phase, Reference, Server, Steps, Target, clause, not_applicable
from vllm_conformance.families.routing import expect_the_routers_picks
from vllm_conformance.families.weights import answers, cache, cases, pauses, refusals, routing, versions

UPDATES: list[Feature] = ["checkpoints", "dev_routes"]
RELOADS: list[Feature] = [*UPDATES, "weight_reload"]
PAUSES: list[Feature] = [*UPDATES, "streams"]

# They are private because the reply rules would take a fault in an update for one of their own.
updating = partial(clause, phase=Phase.DISRUPTIVE, private=True, tokens=150)


@updating(
    "weights.reload",
    cases=cases.tour("reload"),
    needs=RELOADS,
    harm="silent",
    effect="after `reload_weights`, the server does not answer with the new weights",
)
def test_a_reload_gives_the_new_weights(server: Server, target: Target, case: Steps) -> None:
    """After each of several `reload_weights` calls with a path, the server no longer answers like any of the other
    checkpoints. Loading a checkpoint again brings back its earlier answers."""
    if answers.survives_a_reload(server, target):
        answers.expect_each_update_to_act(server, target, case)


@updating(
    "weights.transfer",
    cases=cases.tour("transfer"),
    needs=[*UPDATES, "weight_transfer"],
    harm="silent",
    effect="after a weight transfer, the server does not answer with the new weights",
)
def test_a_transfer_gives_the_new_weights(server: Server, target: Target, case: Steps) -> None:
    """After each of several updates, sent in chunks through the start, update and finish routes, the server no longer
    answers like any of the other checkpoints. Loading a checkpoint again brings back its earlier answers."""
    answers.expect_each_update_to_act(server, target, case)


@clause("weights.nccl", needs=["gpu_transport"], harm="silent", effect="weights sent over NCCL do not arrive whole")
def test_the_nccl_transport() -> None:
    """Weights that a trainer broadcasts through vLLM's `nccl` engine arrive whole. The suite lists this, and cannot
    check it."""
    not_applicable("it needs a GPU and a trainer")


@clause("weights.ipc", needs=["gpu_transport"], harm="silent", effect="weights shared over IPC do not arrive whole")
def test_the_ipc_transport() -> None:
    """Weights that a trainer shares through vLLM's `ipc` engine arrive whole. The suite lists this, and cannot check
    it."""
    not_applicable("it needs a GPU and a trainer")


@updating(
    "weights.colocated",
    cases=cases.colocated,
    needs=UPDATES,
    evidence=["offload"],
    harm="silent",
    effect="after sleep, update and wake-up, the server does not answer with the new weights",
)
def test_the_colocated_cycle(server: Server, target: Target, case: Steps) -> None:
    """After a sleep at level 2, a wake-up of the weights, an update and a wake-up of the KV cache, the server has the
    new weights. `/is_sleeping` is true until the last of those steps."""
    answers.expect_each_update_to_act(server, target, case)


@updating(
    "weights.across-a-pause",
    cases=cases.across_pauses,
    needs=[*PAUSES, "alternatives"],
    harm="silent",
    effect="requests that span a weight update lose tokens or use the wrong weights",
)
def test_a_request_across_an_update(server: Server, target: Target, case: Steps) -> None:
    """A request that is paused across an update loses no token. Its tokens before the pause come from the old weights
    and, if the pause cleared the cache, those after it from the new ones. In mode `wait`, all come from the old
    weights."""
    pauses.expect_old_heads_and_new_tails(server, target, case)


@updating(
    "weights.versions",
    cases=cases.labelled,
    needs=[*PAUSES, "weight_versions"],
    harm="silent",
    effect="the server reports the wrong weight version for itself or for some tokens",
)
def test_versions_label_the_right_tokens(server: Server, target: Target, case: Steps) -> None:
    """`/weight_info` shows the version label of the latest update. A reply's `weight_versions` cover all its tokens,
    and change at exactly the token where it was paused."""
    versions.expect_labels_on_their_tokens(server, target, case)


@updating(
    "weights.cache",
    cases=cases.cache_clearings,
    needs=[*PAUSES, "prefix_cache"],
    harm="silent",
    effect="after a weight update, prompts still use the cache of the old weights",
)
def test_each_way_clears_the_cache(server: Server, target: Target, case: Steps) -> None:
    """A prompt that was cached under the old weights is computed anew after each way of clearing the cache:
    `clear_cache` or a reset in each pause mode, a sleep, and a new salt. Keeping the cache on request is no failure,
    and a note says how far that moves the logprobs."""
    cache.expect_cleared_each_way(server, target, case)


@updating(
    "weights.routing",
    cases=cases.routed,
    needs=[*UPDATES, "routed_experts"],
    harm="silent",
    effect="after a weight update, `routed_experts` does not follow the new weights",
)
def test_routing_follows_the_weights(server: Server, target: Target, case: Steps) -> None:
    """After an update, no layer reports the `routed_experts` of another checkpoint, with or without a cache hit.
    Loading a checkpoint again brings back its earlier routing."""
    routing.expect_routing_to_follow(server, target, case)


@updating(
    "weights.default-path",
    cases=cases.one_reload,
    needs=[*RELOADS, "odd_updates"],
    harm="silent",
    effect="a reload without a path does not load the weights that `/v1/models` names",
)
def test_a_reload_without_a_path(server: Server, target: Target, case: Steps) -> None:
    """A reload without a path loads the model that `/v1/models` names, whichever path an earlier reload had."""
    if harm := target.updating.reload_harm or ("reload" in server.custody.broken and "a weight reload has a finding"):
        not_applicable(harm)
    else:
        answers.expect_the_named_model_by_default(server, target, case)


@updating(
    "weights.restored",
    cases=cases.there_and_back,
    needs=UPDATES,
    harm="silent",
    effect="going back to the original weights does not restore the original answers",
)
def test_going_back_restores_the_answers(server: Server, target: Target, case: Steps) -> None:
    """After the updates of the other `weights.` clauses and one more, loading the original weights restores the answers
    that the server gave before any update."""
    answers.expect_each_update_to_act(server, target, case)


@updating(
    "weights.refused",
    cases=cases.bad_updates,
    needs=[*UPDATES, "bad_updates"],
    phase=Phase.LETHAL,
    tokens=0,
    harm="silent",
    effect="an incomplete weight update is accepted, or leaves the server with mixed weights",
)
def test_a_refused_update_is_safe(server: Server, target: Target, case: Steps) -> None:
    """An update from a folder without weights, or a reload from one that lacks tensors, is refused. The server then
    answers as before, or reports itself unhealthy."""
    refusals.expect_refusals_to_be_safe(server, target, case)


@clause(
    "weights.logprobs",
    needs=["checkpoints", "reference"],
    fed_by=["weights.reload", "weights.transfer", "weights.across-a-pause"],
    harm="silent",
    effect="after a weight update, logprobs or experts differ from the checkpoint's in transformers",
)
def test_logprobs_are_the_checkpoints(reference: Reference, target: Target) -> None:
    """Each token has the logprob that transformers computes with the checkpoint that should have produced it, so no
    tensor is left stale. For an MoE, its experts are those that this checkpoint's router picks."""
    sequences = [each for each in reference.under_policies if not each.source.exchange.sender.startswith("adapters.")]
    if not any(each.span.policy.weights for each in sequences):
        not_applicable("no clause could update the weights")
    elif reference.expect_policies("logprobs against the checkpoint", sequences):
        expect_the_routers_picks([each for each in sequences if not each.span.old_cache], target)
