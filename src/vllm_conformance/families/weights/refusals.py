"""Whether an update that cannot work is refused, and leaves a server that works or says that it does not."""

from collections.abc import Iterator, Sequence

from vllm_conformance.checks.likeness import difference, expect_scores, greedy_pairs
from vllm_conformance.checks.steps import Stage, staged
from vllm_conformance.checks.survival import expect_alive
from vllm_conformance.contract.expect import expect, note
from vllm_conformance.contract.target import Target
from vllm_conformance.contract.updating import EMPTY, INCOMPLETE
from vllm_conformance.wire import control
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server
from vllm_conformance.wire.steps import Steps

_HOLDS = {EMPTY: "no weights", INCOMPLETE: "only some of the model's tensors"}


def expect_refusals_to_be_safe(server: Server, target: Target, case: Steps) -> None:
    """Each round has a stage of its own, so that it starts from the original weights, after a restart if need be."""
    for steps in _rounds(case):
        with staged(server, target, steps) as stage:
            goes_on = stage is not None and _expect_safe(server, target, stage, steps)
        if not goes_on or (server.killed and not server.is_ours):
            return


def _rounds(case: Steps) -> Iterator[Steps]:
    """Each is: send, pause, update, resume, send."""
    return (case[first : first + 5] for first in range(0, len(case), 5))


def _expect_safe(server: Server, target: Target, stage: Stage, steps: Steps) -> bool:
    """Whether a further round is worth it. It is not after a server has served wrong answers."""
    before, pause, update, resume, after = steps
    if not (expect_scores(earlier := stage.send(before.requests)) and stage.take(pause) and stage.take(update)):
        return False
    answer, holds = stage.replies[-1][-1], _HOLDS[update.arguments["weights"]]
    if answer.exchange.status == 200:
        expect(answer, where=f"the folder has {holds}").that(
            "answer to an update from an unfit folder", False, expected="a refusal", observed=answer.answer
        )
        return True
    # A dead server cannot be resumed, and a paused one might fail a check that generates.
    if (ailing := _ailing(server, control.HEALTH_CHECKS[:1])) is None and not stage.take(resume):
        return False
    if ailing := ailing or _ailing(server, control.HEALTH_CHECKS):
        note(f"After it had refused a folder with {holds}, the server reported itself unhealthy ({ailing.answer}).")
        return expect(answer).that("health after a refused update", True, expected=None, observed=None)
    if not expect_alive(server, target, answer, subject="healthy server after a refused update"):
        return True
    return _expect_unchanged(earlier, server.send(after.requests), answer, target)


def _ailing(server: Server, checks: Sequence[Request]) -> Reply | None:
    """Releases before 0.35 have no /health_generate."""
    return next((each for each in map(server.send_risky, checks) if (each.exchange.status or 500) >= 500), None)


def _expect_unchanged(earlier: Sequence[Reply], later: Sequence[Reply], refusal: Reply, target: Target) -> bool:
    if not expect_scores(later) or (found := difference(greedy_pairs(earlier, later), target)) is None:
        return False
    where = f"{refusal.exchange.path} got {refusal.answer}, and /health says 200"
    observed = "answers that do not fit them, as when some tensors were loaded"
    return found.expect_noise("answers after a refused update", "those of the original weights", observed, where)
