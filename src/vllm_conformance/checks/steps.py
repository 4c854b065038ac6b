"""Carries out a case's steps."""

from contextlib import ExitStack

from vllm_conformance.checks.endings import expect_ok
from vllm_conformance.contract.expect import not_applicable
from vllm_conformance.contract.target import Feature, Target
from vllm_conformance.wire import control
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.flight import Flight
from vllm_conformance.wire.interrupts import postponing_interrupts
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server
from vllm_conformance.wire.steps import Step, Steps

_CALLS = {"sleep": control.SLEEP, "reset_cache": control.RESET_CACHE}
_RELEASES = {"resume": control.RESUME, "wake_up": control.WAKE_UP}
_RELEASED_BY = {"pause": "resume", "sleep": "wake_up"}


def play(server: Server, target: Target, steps: Steps) -> list[list[Reply]] | None:
    """Carries out the steps, and returns each one's replies. The server is never left paused or asleep.

    It returns `None` if the steps did not happen as written, so there is nothing to judge: the server lacks a route
    (`not-applicable`), it refused a step (a finding), or a request that was begun had ended before the next step.
    """
    needs: list[Feature] = ["disruption", "dev_routes"] if any(step.disrupts for step in steps) else []
    needs += ["streams"] if any(step.action == "begin" for step in steps) else []
    if lacking := [feature for feature in needs if not target.has(feature)]:
        not_applicable(target.absent[lacking[0]])
        return None
    with postponing_interrupts(), _Stage(server) as stage:
        # A held server would never finish what was begun.
        played = all(map(stage.take, steps)) and stage.release() and stage.take(Step.land())
        return stage.replies[:-1] if played else None


class _Stage(ExitStack):
    def __init__(self, server: Server) -> None:
        super().__init__()
        self.replies: list[list[Reply]] = []
        self._server = server
        self._flights: list[tuple[Flight, list[Reply]]] = []
        self._owed: list[str] = []
        self.callback(self.release)

    def take(self, step: Step) -> bool:
        self.replies.append(replies := [])
        if step.action == "send":
            replies += self._server.send(step.requests)
        elif step.action == "begin":
            flight = self.enter_context(self._server.begin([request.streamed() for request in step.requests]))
            self._flights.append((flight, replies))
            sent = range(len(step.requests))
            return bool(self._owed) or (all(map(flight.await_tokens, sent)) and not any(map(flight.ended, sent)))
        elif step.action == "land":
            while self._flights:
                flight, begun = self._flights.pop(0)
                begun += flight.land()
        else:
            replies.append(self._steer(step))
            return expect_ok(replies[0])
        return True

    def _steer(self, step: Step) -> Reply:
        if step.action in _RELEASED_BY:  # Owed before it is sent, since the call may act and its reply be lost.
            self._owed.append(_RELEASED_BY[step.action])
        reply = self._server.send_alone(_call(step))
        self._owed = [each for each in self._owed if each != step.action or reply.exchange.status != 200]
        return reply

    def release(self) -> bool:
        owed, self._owed = self._owed, []
        replies = [self._server.send_last(_RELEASES[action]) for action in reversed(owed)]
        return all(map(expect_ok, replies))


def _call(step: Step) -> Request:
    return control.pause(**step.arguments) if step.action == "pause" else (_CALLS | _RELEASES)[step.action]
