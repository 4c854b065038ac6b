"""Carries out a case's steps."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from vllm_conformance.checks.cache_meter import CacheMeter
from vllm_conformance.checks.endings import expect_ok
from vllm_conformance.checks.updates import FEATURE_OF, Updater, usable_way, why_no_way
from vllm_conformance.contract.expect import not_applicable
from vllm_conformance.contract.target import Feature, Target
from vllm_conformance.wire import control
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.flight import Flight
from vllm_conformance.wire.interrupts import postponing_interrupts
from vllm_conformance.wire.policy import Policy, Span
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server
from vllm_conformance.wire.steps import Step, Steps

_RELEASES = {"resume": control.RESUME, "wake_up": control.WAKE_UP}
_RELEASED_BY = {"pause": "resume", "sleep": "wake_up"}
_CHUNKS_IN_TRANSIT_SECONDS = 0.1


def play(server: Server, target: Target, steps: Steps) -> list[list[Reply]] | None:
    """Carries out the steps, and returns each one's replies. The server is never left paused or asleep, and gets its
    original weights back. Where steps update them, each exchange's `policies` say which weights were due.

    It returns `None` if the steps did not happen as written, so there is nothing to judge: the server lacks a route
    (`not-applicable`), it refused a step (a finding), or a request that was begun had ended before the next step.
    """
    with staged(server, target, steps) as stage:
        return stage.replies[:-1] if stage and stage.play(steps) else None


@contextmanager
def staged(server: Server, target: Target, steps: Steps) -> Iterator["Stage | None"]:
    """A stage on which these steps can be played, for a clause that sends more before the weights are put back."""
    if lack := next(_lacks(server, target, steps), None):
        not_applicable(lack)
        yield None
        return
    updates = any(map(_changes_weights, steps))
    if updates and not Updater(server, target).take_custody():  # It may take minutes, so Ctrl-C must end it.
        yield None
        return
    with postponing_interrupts(), Stage(server, target, updates) as stage:
        yield stage


def _changes_weights(step: Step) -> bool:
    return step.action == "update" or step.arguments.get("level") == 2


def _lacks(server: Server, target: Target, steps: Steps) -> Iterator[str]:
    needs: list[Feature] = ["disruption", "dev_routes"] if any(step.disrupts for step in steps) else []
    needs += ["streams"] if any(step.action == "begin" for step in steps) else []
    needs += ["checkpoints"] if any(map(_changes_weights, steps)) else []
    updates = [step.arguments for step in steps if step.action == "update"]
    needs += [FEATURE_OF[each["way"]] for each in updates if each.get("way")]
    needs += ["weight_versions" for each in updates if each.get("version")]
    yield from (target.absent[feature] for feature in needs if not target.has(feature))
    if not all(each.get("way") for each in updates) and usable_way(server, target) is None:
        yield why_no_way(target)
    drops_a_draft = target.updating.has_draft_weights and target.has("offload") and not server.is_ours
    if drops_a_draft and any(step.arguments.get("level") == 2 for step in steps):
        yield "a sleep at level 2 drops the draft model's weights, and only a restart brings them back; use --vllm"
    known = {"", *target.checkpoints, *target.updating.unfit}
    for name in (each["weights"] for each in updates if each["weights"] not in known):
        yield f"the case has a checkpoint {name}, and this run has none of that name; give --weights as it was"
    ranks = [request.headers.get(control.REPLICA_HEADER) for step in steps for request in step.requests]
    if updates and not set(ranks) <= {None, *map(str, range(target.updating.replicas))}:
        yield "the case is for a server with more data-parallel replicas"


@dataclass
class _Begun:
    flight: Flight
    requests: Sequence[Request]
    replies: list[Reply]


class Stage(ExitStack):
    def __init__(self, server: Server, target: Target, updates: bool) -> None:
        super().__init__()
        self.replies: list[list[Reply]] = []
        """Of each step so far."""
        self.hits: dict[str, float | None] | None = None
        """Once it is a dict, requests go one at a time, and it takes their cached tokens by exchange id."""
        self.updater = Updater(server, target)
        self._server, self._target = server, target
        self._begun: list[_Begun] = []
        self._owed: list[str] = []
        self._spans: list[tuple[Request, list[Span]]] = []
        self._cached: dict[object, Policy] = {}
        self._salt = secrets.token_hex(8)
        self._recomputes = False
        """Whether the running requests have lost their keys and values since they last ran."""
        self.callback(self.release)
        if updates:
            self.callback(setattr, server, "policies_of", server.policies_of)
            server.policies_of = self._policies_of
            self.callback(self.updater.put_back)

    def play(self, steps: Steps) -> bool:
        """Whether they happened as written."""
        # A held server would never finish what was begun.
        return all(map(self.take, steps)) and self.release() and self.take(Step.land())

    def replies_by_step(self, steps: Steps) -> Iterator[tuple[Step, list[Reply]]]:
        """For a clause that judges as it goes. `land` has the replies that it waited for. A refusal ends the steps."""
        for step in steps:
            landing = list(self._begun) if step.action == "land" else []
            if not self.take(step) and step.action != "begin":
                return
            yield step, [*self.replies[-1], *(reply for begun in landing for reply in begun.replies)]

    def take(self, step: Step) -> bool:
        self.replies.append(replies := [])
        if step.action == "send":
            replies += self.send(step.requests)
        elif step.action == "begin":
            requests = self._tagged([request.streamed(usage=self._tags) for request in step.requests])
            flight = self.enter_context(self._server.begin(requests))
            self._begun.append(_Begun(flight, requests, replies))
            sent = range(len(requests))
            return bool(self._owed) or (all(map(flight.await_tokens, sent)) and not any(map(flight.ended, sent)))
        elif step.action == "land":
            while self._begun:
                begun = self._begun.pop(0)
                begun.replies += begun.flight.land()
        elif step.action == "update":
            return self._update(replies, **step.arguments)
        else:
            return self._steer(step, replies)
        return True

    def send(self, requests: Sequence[Request]) -> list[Reply]:
        if self.hits is None:
            return self._server.send(self._tagged(requests))
        meter = CacheMeter(self._server)
        counted = [meter.send(request, request.cache_salt or self._salt) for request in self._tagged(requests)]
        self.hits.update({reply.exchange.id: hits for reply, hits in counted})
        return [reply for reply, _ in counted]

    def _update(self, replies: list[Reply], weights: str, way: control.Way | None, version: str | None) -> bool:
        if (way := way or usable_way(self._server, self._target)) is None:
            return False
        if weights in self._target.updating.unfit:  # It should be refused, which is the clause's to judge.
            replies += self.updater.attempt(way, self._target.updating.unfit[weights])
            return True
        if not self._owed:  # Nobody knows at which token it will act, so those from now on are only measured.
            self._split(Policy(weights))
        replies += self.updater.push(weights, way, version)
        return replies[-1].exchange.status == 200

    def _steer(self, step: Step, replies: list[Reply]) -> bool:
        action, arguments = step.action, step.arguments
        if _changes_weights(step):
            if (way := usable_way(self._server, self._target)) is None:
                return False
            self.updater.endanger(way)
        if action in _RELEASED_BY:  # Owed before it is sent, since the call may act and its reply be lost.
            self._owed.append(_RELEASED_BY[action])
        ends_a_hold = action in _RELEASES and arguments.get("part") != "weights"
        if ends_a_hold:
            self._before_release()
        self.updater.weights_asleep |= action == "sleep"
        replies.append(reply := self._server.send_alone(_call(step)))
        if action == "wake_up" and arguments.get("part") != "kv_cache" and reply.exchange.status == 200:
            self.updater.weights_asleep = False
        if ends_a_hold and reply.exchange.status == 200:
            self._owed = [each for each in self._owed if each != action]
        if action in ("sleep", "reset_cache") or (action == "pause" and arguments.get("clear_cache", True)):
            reaches_running = action != "reset_cache" or bool(arguments.get("running"))
            self._recomputes |= reaches_running and bool(self._owed)
            if reaches_running or not any(self._running()):
                self._cached.clear()
        return expect_ok(reply)

    def release(self) -> bool:
        if self._owed and not self._server.connection.called_off:
            self._before_release()
        owed, self._owed = self._owed, []
        if self._server.killed or self._server.custody.given_up:
            return False  # Putting the weights back has released it, as far as it could be.
        replies = [self._server.send_last(_RELEASES[action]) for action in reversed(owed)]
        return all(map(expect_ok, replies))

    @property
    def _tags(self) -> bool:
        return self._server.policies_of == self._policies_of

    def _tagged(self, requests: Sequence[Request]) -> list[Request]:
        """A prompt that earlier weights may have left in the cache is only measured. Those of other cases are kept
        out by a salt."""
        if not self._tags:
            return list(requests)
        copies = [replace(each, cache_salt=self._salt + (each.cache_salt or "")) for each in requests]
        policy, block = self.updater.policy, self._target.block_size
        for request in copies:
            key = (request.cache_salt, *request.headers.values(), *request.prompt[:block])
            cacheable = request.route == "chat" or len(request.prompt) >= block
            old_cache = cacheable and self._cached.setdefault(key, policy) != policy
            self._spans.append((request, [Span(policy, old_cache=old_cache)]))
        return copies

    def _policies_of(self, request: Request) -> list[Span]:
        """What did not go through the stage has none. The cache meter sends a copy."""
        same = [spans for each, spans in self._spans if each is request]
        alike = same or [spans for each, spans in self._spans if each == request]
        return list(alike[-1]) if alike and request.route != "other" else []

    def _running(self) -> Iterator[tuple[int, list[Span]]]:
        """How many tokens each has, and its spans."""
        for begun in self._begun if self._tags else ():
            for nth, request in enumerate(begun.requests):
                if not begun.flight.ended(nth):
                    yield begun.flight.tokens(nth), next(spans for each, spans in self._spans if each is request)

    def _before_release(self) -> None:
        if any(spans[-1].policy != self.updater.policy for _, spans in self._running()):
            for begun in self._begun:
                begun.flight.await_all(_CHUNKS_IN_TRANSIT_SECONDS)
            self._split(self.updater.policy, old_cache=not self._recomputes or self._target.updating.holds_tokens_back)
        self._recomputes = False

    def _split(self, policy: Policy, old_cache: bool = True) -> None:
        for tokens, spans in self._running():
            if spans[-1].policy != policy:
                spans[:] = [*(each for each in spans if each.start < tokens), Span(policy, tokens, old_cache)]


def _call(step: Step) -> Request:
    if step.action == "pause":
        return control.pause(**step.arguments) if step.arguments else control.PAUSE
    if step.action == "resume":
        return control.RESUME
    if step.action == "sleep":
        return control.sleep(**step.arguments)
    return (control.wake_up if step.action == "wake_up" else control.reset_cache)(**step.arguments)
