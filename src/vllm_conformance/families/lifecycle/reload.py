"""Whether a reload of the same weights changes nothing, and yet takes place."""

from vllm_conformance.checks.conditions import cold
from vllm_conformance.checks.endings import expect_ok
from vllm_conformance.checks.likeness import expect_scores, greedy_pairs, telling_requests
from vllm_conformance.checks.updates import Updater
from vllm_conformance.contract.expect import Violation, expect
from vllm_conformance.contract.symptom import symptom
from vllm_conformance.contract.target import Target
from vllm_conformance.families.lifecycle.fresh_start import expecting_a_fresh_start
from vllm_conformance.wire import control
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.policy import Policy
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server

_PAUSE = control.pause("abort", clear_cache=True)
_DOUBT = (
    "Either the server had other weights in memory than on disk, and now has those on disk, or the reload spoils "
    "them. A server that the run starts (--vllm) tells which."
)


class _Refused(Exception):
    """The server stays paused, since one that is half loaded dies of the next request."""


def expect_a_fresh_start(server: Server, target: Target, updater: Updater, request: Request) -> bool:
    """Whether the reload was accepted."""
    doubt = None if updater.can_judge_home("reload") else _DOUBT
    try:
        with expecting_a_fresh_start("after a weight reload", server, target, request, doubt):
            try:
                paused = expect_ok(server.send_alone(_PAUSE))
                if not (paused and updater.reload_in_place()):
                    raise _Refused
            finally:
                if not updater.ways:  # Else putting the weights back resumes it.
                    server.send_last(control.RESUME)
            expect_ok(server.send_alone(control.RESUME))
    except _Refused:
        return False
    return True


def expect_it_to_act(server: Server, target: Target, updater: Updater) -> None:
    """The same answers do not show that anything was reloaded. So another checkpoint is loaded, which must change
    them. If the run has none, a reload with an argument that does not exist must at least be refused."""
    if target.checkpoints and not target.updating.reload_harm:
        if not (expect_ok(server.send_alone(_PAUSE)) and _pushed(updater, next(iter(target.checkpoints)))):
            return
        expect_ok(server.send_alone(control.RESUME))
        if expect_scores(answers := server.send(list(map(cold, telling_requests(target))))):
            updater.expect_changed(greedy_pairs(server.custody.first_answers, answers), Policy())
    elif target.updating.workers == 1:  # With several, an error upsets the calls that follow it.
        reply = server.send_alone(control.IMPOSSIBLE_RELOAD)
        expect(reply, where="reload_weights takes no such argument, so the call cannot have reached it").that(
            "answer to an impossible reload", reply.exchange.status != 200, expected="an error", observed=reply.answer
        )


def _pushed(updater: Updater, name: str) -> bool:
    return updater.push(name, "reload")[-1].exchange.status == 200


@symptom("reload-spoils-experts")
def _experts_spoilt(reply: Reply, violation: Violation, target: Target) -> bool:
    return target.on_a_cpu and target.model is not None and target.model.moe
