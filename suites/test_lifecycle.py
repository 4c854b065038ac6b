"""`lifecycle.`: aborts, pauses, sleep and reloads lose nothing, and leave nothing stale."""

from dataclasses import replace

from vllm_conformance import Case, Feature, Phase, Server, Target, clause, expect, left_unjudged, not_applicable
from vllm_conformance.checks.endings import expect_ok
from vllm_conformance.checks.rescoring import expect_rescored
from vllm_conformance.checks.updates import in_custody
from vllm_conformance.families.lifecycle import cases, reload
from vllm_conformance.families.lifecycle.fresh_start import expecting_a_fresh_start
from vllm_conformance.families.lifecycle.interruptions import (
    answered_while_paused,
    expect_aborted,
    expect_all_counted_tokens,
    expect_unbroken,
    held,
    interrupted,
    joined,
    running_both_ways,
    send_aborted,
    send_across_a_pause,
    tokens_until_idle,
)
from vllm_conformance.wire import control

ABORTS: list[Feature] = ["streams", "abort"]
PAUSES: list[Feature] = ["streams", "dev_routes"]
RELOADS: list[Feature] = ["dev_routes", "weight_reload"]
TOKENS_AFTER = 4
PAUSES_THAT_KEEP: list[tuple[control.PauseMode, bool]] = [("keep", False), ("keep", True), ("wait", False)]


@clause(
    "lifecycle.abort",
    cases=cases.endless_on_each_route,
    tokens=100,
    needs=ABORTS,
    quiet=True,
    private=True,
    harm="silent",
    effect="aborted requests run on, lose tokens or logprobs, or do not say `abort`",
)
def test_abort_returns_the_tokens_so_far(server: Server, target: Target, case: Case) -> None:
    """An aborted request, streamed or not, returns its tokens so far, each with its logprob, and finish reason
    `abort`."""
    for request in case:
        if not (replies := send_aborted(server, target, request, report_misses=True)):
            left_unjudged(request.route)
        for reply in replies:
            expect_aborted(reply)


@clause(
    "lifecycle.continue",
    cases=cases.endless,
    tokens=100,
    needs=[*ABORTS, "alternatives"],
    quiet=True,
    private=True,
    harm="silent",
    effect="an aborted and continued output differs from one that was never interrupted",
)
def test_an_aborted_output_can_be_continued(server: Server, target: Target, case: Case) -> None:
    """An aborted output and its continuation have the tokens and logprobs of an output that was never interrupted."""
    for partial in send_aborted(server, target, case[0])[-1:]:
        if not (partial.only and partial.only.positions and partial.only.finish_reason != "length"):
            continue
        if expect_all_counted_tokens(partial):
            so_far = partial.only.token_ids
            onwards = replace(case[0], prompt=case[0].prompt + so_far).with_params(max_tokens=TOKENS_AFTER)
            unbroken, rest = server.send([case[0].with_params(max_tokens=len(so_far) + TOKENS_AFTER), onwards])
            expect_unbroken("after continuing", unbroken, joined(partial, rest) if rest.only else rest, target)
            # That comparison ends where the two part at a near-tie. This one goes on, and shows a gap beyond it.
            expect_rescored(server, target, [partial.only])


@clause(
    "lifecycle.disconnect",
    cases=cases.endless,
    needs=["streams", "metrics"],
    quiet=True,
    private=True,
    harm="cosmetic",
    effect="requests keep generating after their connection is closed, which wastes compute",
)
def test_a_dropped_connection_frees_the_request(server: Server, case: Case) -> None:
    """When its connection is closed, a request stops generating, whether it is streamed or not."""
    (request,), before = case, server.metrics()
    with running_both_ways(server, request) as flight:
        dropped = flight.drop() if flight else []
    generated = tokens_until_idle(server, before, 2 * len(request.prompt), server.patience.for_batch(case))
    if generated is None:
        not_applicable("other users' requests hide ours in /metrics, or that page does not count them")
    elif dropped:
        expect(*dropped, where="close both connections after a few tokens").at_most(
            "tokens generated for both", observed=generated, limit=request.params["max_tokens"] - 1
        )


@clause(
    "lifecycle.pause",
    cases=cases.pausable,
    tokens=30,
    needs=PAUSES,
    phase=Phase.DISRUPTIVE,
    private=True,
    harm="silent",
    effect="a pause changes or cuts running requests, or lets new ones through",
)
def test_pause_and_resume_lose_nothing(server: Server, target: Target, case: Case) -> None:
    """A running request loses nothing to a pause in mode `keep` or `wait`. In mode `keep`, a new request waits until
    the server is resumed."""
    unbroken = server.send_alone(case[0])
    if (early := answered_while_paused(server, case[0].with_params(max_tokens=1))) is not None:
        expect(early).that("request during a pause", False, expected="no answer until the resume", observed="an answer")
    for mode, clear_cache in PAUSES_THAT_KEEP:
        if (reply := send_across_a_pause(server, case[0], mode, clear_cache)) is None:
            return
        expect_unbroken("across a pause", unbroken, reply, target)


@clause(
    "lifecycle.pause-abort",
    cases=cases.endless,
    needs=PAUSES,
    phase=Phase.DISRUPTIVE,
    private=True,
    harm="silent",
    effect="a pause in mode `abort` does not end requests with their tokens so far",
)
def test_a_pause_can_abort(server: Server, case: Case) -> None:
    """A pause in mode `abort` ends each running request as an abort does, and the server works after the resume."""
    with running_both_ways(server, case[0]) as flight:
        if flight is None:
            return
        with held(server, control.pause("abort"), control.RESUME) as paused:
            replies = flight.land()
    for reply in interrupted(replies, by=paused) if paused else ():
        expect_aborted(reply)
    expect_ok(server.send_alone(case[0].with_params(max_tokens=1)))


@clause(
    "lifecycle.reset-cache",
    cases=cases.cached,
    needs=["dev_routes", "prefix_cache"],
    phase=Phase.DISRUPTIVE,
    harm="silent",
    effect="resetting the prefix cache leaves stale blocks, or changes the answers",
)
def test_a_reset_empties_the_cache(server: Server, target: Target, case: Case) -> None:
    """After a reset of the prefix cache, a prompt that was cached is computed anew, and gets the same answer."""
    with expecting_a_fresh_start("after a cache reset", server, target, case[0]):
        expect_ok(server.send_alone(control.RESET_CACHE))


@clause(
    "lifecycle.sleep",
    cases=cases.cached,
    needs=["dev_routes"],
    evidence=["offload"],
    phase=Phase.DISRUPTIVE,
    harm="silent",
    effect="after a sleep, the server reuses stale cache blocks or answers differently",
)
def test_sleep_and_wake(server: Server, target: Target, case: Case) -> None:
    """A server that has offloaded its weights says that it sleeps. Once awake, it computes a cached prompt anew, and
    gives the same answer."""
    with (
        expecting_a_fresh_start("after sleep", server, target, case[0]),
        held(server, control.SLEEP, control.WAKE_UP) as asleep,
    ):
        state = server.send_alone(control.IS_SLEEPING)
        if asleep and state.document.get("is_sleeping") is not True:
            expect(state, asleep).equal("is_sleeping", observed=state.document.get("is_sleeping"), expected=True)


@clause(
    "lifecycle.reload-weights",
    cases=cases.cached,
    needs=RELOADS,
    evidence=["reload_proof"],
    phase=Phase.DISRUPTIVE,
    private=True,
    harm="silent",
    effect="a weight reload does nothing, keeps stale cache blocks, or spoils the answers",
)
def test_reloading_the_weights(server: Server, target: Target, case: Case) -> None:
    """After a pause that clears the cache and a reload of the same weights, a cached prompt is computed anew, and gets
    the same answer. The server must really reload, and not only answer HTTP 200."""
    if "reload" in server.custody.broken:  # Each further case might cost a restart.
        return
    with in_custody(server, target) as updater:
        if updater and reload.expect_a_fresh_start(server, target, updater, case[0]):
            reload.expect_it_to_act(server, target, updater)
