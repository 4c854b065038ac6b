"""`isolation.`: a request's answer does not depend on its neighbours or its history."""

from vllm_conformance import MASKED, Case, Server, Target, clause, cold, expect, expect_same_answers
from vllm_conformance.checks.conditions import send_counted, send_warm
from vllm_conformance.checks.rescoring import expect_rescored
from vllm_conformance.families import cache_keys, isolation
from vllm_conformance.families.cache_keys import (
    expect_answers_as_if_cold,
    expect_only_shared_prefixes_hit,
    expect_salts_kept_apart,
)
from vllm_conformance.strategies import prefixes
from vllm_conformance.wire.completion import completions_of
from vllm_conformance.wire.metrics import DRAFT_TOKENS, PREEMPTIONS


@clause(
    "isolation.load",
    cases=isolation.probes_and_crowd,
    tokens=200,
    needs=["alternatives"],
    quiet=True,
    harm="silent",
    effect="a request's tokens or logprobs change when the server is busy",
)
def test_load_changes_nothing(server: Server, target: Target, case: Case) -> None:
    """A request gets the same answer alone and among 32 different requests, or 128 in the nightly profile."""
    probes, crowd = case[: isolation.PROBES], case[isolation.PROBES :]
    alone = [server.send_alone(cold(probe)) for probe in probes]
    # The probes go last, so that they arrive at a server that is already full.
    crowded = server.send([*crowd, *map(cold, probes)])[len(crowd) :]
    expect_same_answers("under load", list(zip(alone, crowded, strict=True)), target)


@clause(
    "isolation.own-tokens",
    cases=isolation.each_its_own_token,
    tokens=30,
    harm="silent",
    effect="requests get tokens that belong to other requests",
)
def test_no_request_gets_anothers_tokens(server: Server, case: Case) -> None:
    """When many requests run at once, each forced to generate a different token, none gets another's token."""
    in_use = {token_id for request in case for token_id in request.favoured_ids}
    for completion in server.complete(case):
        if completion.token_ids and set(completion.token_ids) <= in_use:
            own = completion.request.favoured_ids * len(completion.token_ids)
            expect(completion).equal("token ids", observed=completion.token_ids, expected=own)


@clause(
    "isolation.cached",
    cases=prefixes.cacheable,
    tokens=100,
    needs=["prefix_cache", "alternatives"],
    quiet=True,
    harm="silent",
    effect="a prefix-cache hit changes a request's tokens or logprobs",
)
def test_a_cache_hit_changes_nothing(server: Server, target: Target, case: Case) -> None:
    """A request gets the same answer from a cold cache and from a prefix-cache hit."""
    first = server.send_alone(request := cold(case[0]))
    expect_same_answers("on a cache hit", [(first, warm) for warm in send_warm(server, case, request)], target)


@clause(
    "isolation.shared-prefix",
    cases=isolation.shared_prefixes,
    tokens=100,
    needs=["prefix_cache", "alternatives"],
    quiet=True,
    harm="silent",
    effect="sharing a cached prefix with other requests changes a request's tokens or logprobs",
)
def test_a_shared_prefix_changes_nothing(server: Server, target: Target, case: Case) -> None:
    """A request gets the same answer from a cold cache and when it shares a cached prefix with prompts that end
    differently."""
    server.send_alone(case[0])
    for shared in send_warm(server, case[1:], after=case[0])[-1:]:
        expect_same_answers("on a shared prefix", [(server.send_alone(cold(case[-1])), shared)], target)


@clause(
    "isolation.cache-key",
    cases=cache_keys.near_misses,
    tokens=100,
    evidence=["prefix_cache"],
    quiet=True,
    harm="silent",
    effect="the prefix cache serves blocks that belong to a different prompt",
)
def test_the_cache_is_keyed_by_the_whole_prefix(server: Server, target: Target, case: Case) -> None:
    """A cached block is reused only for a prompt that has the same tokens in that block and in every block before
    it."""
    if not expect_only_shared_prefixes_hit(server, target, case):
        expect_answers_as_if_cold(server, target, case)


@clause(
    "isolation.cache-salt",
    cases=cache_keys.one_prompt_a_route,
    tokens=50,
    needs=["prefix_cache"],
    quiet=True,
    harm="silent",
    effect="a new `cache_salt` does not keep a request from reusing cached blocks",
)
def test_the_cache_is_keyed_by_the_salt(server: Server, case: Case) -> None:
    """On every route, a block that was cached under one `cache_salt` does not serve a request with another."""
    expect_salts_kept_apart(server, case)


@clause(
    "isolation.long-prompt",
    cases=prefixes.long_prompts,
    tokens=100,
    needs=["chunked_prefill", "alternatives"],
    quiet=True,
    harm="silent",
    effect="chunked prefill changes the answer to a long prompt, or loses its start",
)
def test_chunked_prefill_changes_nothing(server: Server, target: Target, case: Case) -> None:
    """A long prompt gets the same answer wherever its prefill is cut into chunks. Changing its first tokens still
    changes the logprobs."""
    request, other_start = case
    # Each goes alone: in a batch, rounding would tell the two apart even if their first tokens were lost.
    whole, other = (server.send_alone(cold(each)) for each in case)
    _, cut_elsewhere = server.send([cold(other_start), cold(request)])
    expect_same_answers("across prefill chunks", [(whole, cut_elsewhere)], target)
    alone, changed = whole.only, other.only
    if alone and alone.positions and changed:
        differs = changed.positions != alone.positions
        expect(changed, alone).that(
            "logprobs after other first tokens", differs, expected="different logprobs", observed="the same ones"
        )


@clause(
    "isolation.preemption",
    cases=isolation.outgrowing_the_cache,
    tokens=100,
    needs=["small_cache", "alternatives"],
    quiet=True,
    harm="silent",
    effect="requests that are preempted get different tokens or logprobs",
)
def test_preemption_changes_nothing(server: Server, target: Target, case: Case) -> None:
    """A request gets the same answer when the KV cache overflows and it is preempted and recomputed."""
    alone = [server.send_alone(cold(request)) for request in case[:2]]
    squeezed = send_counted(server, [cold(request) for request in case], PREEMPTIONS) or []
    expect_same_answers("under preemption", [(alone[nth % 2], reply) for nth, reply in enumerate(squeezed)], target)


@clause(
    "isolation.speculation",
    cases=isolation.repetitive_prompts,
    tokens=100,
    needs=["speculation"],
    quiet=True,
    harm="silent",
    effect="tokens from speculative decoding have the wrong logprobs",
)
def test_speculation_changes_nothing(server: Server, target: Target, case: Case) -> None:
    """Tokens from speculative decoding have the same logprobs as when they are sent back as a prompt, where nothing is
    drafted."""
    outputs = completions_of(send_counted(server, case, DRAFT_TOKENS) or [])
    expect_rescored(
        server, target, [each for each in outputs if not (target.mode.processed and each.request.favoured_ids)]
    )


@clause(
    "isolation.chosen-ids",
    cases=isolation.beside_chosen_ids,
    needs=["alternatives", "chosen_ids"],
    quiet=True,
    private=True,
    harm="silent",
    effect="one request's `logprob_token_ids` wipe out the top logprobs of other requests",
)
def test_chosen_ids_stay_in_their_request(server: Server, case: Case) -> None:
    """One request's `logprob_token_ids` does not take away the alternatives of another that runs beside it."""
    # Several of each, so that the two kinds meet in one engine on a data-parallel server too.
    chooser, *others = server.send([*case, *(request for request in case for _ in range(isolation.MOST_ENGINES))])
    for completion in completions_of(each for each in others if "logprob_token_ids" not in each.request.params):
        for index, position in enumerate(completion.positions):
            unmasked = sum(value > MASKED for value in position.best_first)
            expect(completion, chooser, where=f"position {index}; send both requests at once").at_least(
                "alternatives beside chosen ids", observed=unmasked, limit=completion.params["logprobs"]
            )


@clause(
    "isolation.allowed-ids",
    cases=isolation.beside_masks,
    needs=["batched_masks", "sampling"],
    quiet=True,
    private=True,
    harm="silent",
    effect="one request's `allowed_token_ids` also restrict other requests",
)
def test_allowed_ids_stay_in_their_request(server: Server, case: Case) -> None:
    """One request's `allowed_token_ids` does not restrict another request that runs beside it, or that takes its place
    in the batch afterwards."""
    free, confined = case
    server.send([free, free, confined, confined])
    masker, *neighbours = server.send([confined, free, free, free, free])
    for completion in completions_of(neighbours):
        first = completion.token_ids[:3]
        expect(completion, masker, where="to see it again, send both at once, twice in a row").that(
            "first tokens beside allowed ids",
            first != confined.favoured_ids * 3,
            expected="any tokens, not only those that its neighbour is confined to",
            observed=first,
        )
