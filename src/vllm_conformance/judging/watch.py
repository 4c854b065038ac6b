"""Holds replies to the reply rules in the process that got them, so that none is kept or parsed twice."""

import base64
import inspect
import pickle
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from vllm_conformance.checks.streams import stands_for_a_whole_reply
from vllm_conformance.contract.clause import FAMILIES, Clause, Phase
from vllm_conformance.contract.expect import Ledger
from vllm_conformance.contract.target import Target
from vllm_conformance.judging import known_faults
from vllm_conformance.judging.coverage import Coverage
from vllm_conformance.judging.surface import SurfaceBuilder
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.own_lines import LINE_HEADER

Body = Callable[..., object]

_CHUNK = 128
_MOST_PENDING_CHARACTERS = 2**20


def arguments_of(body: Body) -> set[str]:
    """What has to be given to it. As in pytest, an argument with a default keeps that default."""
    parameters = inspect.signature(body).parameters.values()
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return {each.name for each in named if each.default is each.empty}


def new_ledger(target: Target) -> Ledger:
    return Ledger(partial(known_faults.recognise, target=target))


def for_the_reply_rules(reply: Reply) -> bool:
    whole = reply.readable and (reply.stream is None or stands_for_a_whole_reply(reply))
    return whole and reply.exchange.purpose != "private" and reply.request.route != "other"


VIEWS: dict[str, Callable[[Iterable[Reply]], Iterable[Any]]] = {
    "completions": lambda replies: (
        each for reply in filter(for_the_reply_rules, replies) for each in reply.completions
    ),
    "replies": lambda replies: filter(for_the_reply_rules, replies),
    "exchanges": lambda replies: (reply for reply in replies if reply.exchange.status is not None),
}
"""What a reply rule gets of the run's replies, by the name of its argument."""


def shown_to(clause: Clause, name: str, view: Iterable[Any]) -> Iterable[Any]:
    """A rule of the user's own may read a reply's body as one JSON object, so it gets streams only as `exchanges`."""
    if clause.family in FAMILIES or name == "exchanges":
        return view
    return (each for each in view if not each.request.streams)


@dataclass
class Harvest:
    """What was found in some of the run's replies."""

    ledgers: dict[str, Ledger] = field(default_factory=dict)
    coverage: Coverage = field(default_factory=Coverage)
    surface_builder: SurfaceBuilder = field(default_factory=SurfaceBuilder)
    judged_lines: set[str] = field(default_factory=set)
    """The ids of the exchanges that came from the user's own lines and reached the reply rules."""

    def merge(self, other: "Harvest") -> None:
        for name, ledger in other.ledgers.items():
            if self.ledgers.setdefault(name, ledger) is not ledger:
                self.ledgers[name].merge(ledger)
        self.coverage.merge(other.coverage)
        self.judged_lines |= other.judged_lines
        self.surface_builder.merge(other.surface_builder)

    def to_text(self) -> str:
        """For the way from a worker to the controller. It is never stored."""
        return base64.b64encode(pickle.dumps(self)).decode()

    @staticmethod
    def from_text(text: str) -> "Harvest":
        harvest: Harvest = pickle.loads(base64.b64decode(text))
        return harvest


class Watch:
    def __init__(
        self, rules: Mapping[Clause, Body], target: Target, running: Callable[[Ledger], AbstractContextManager[None]]
    ) -> None:
        """It takes those of `rules` that judge each reply by itself. One with fixtures of its own counts as pooled."""
        names = {clause: arguments_of(body) for clause, body in rules.items()}
        self.rules = {
            clause: (body, names[clause])
            for clause, body in rules.items()
            if clause.phase == Phase.RECORDING
            and not clause.pooled
            and names[clause] <= {*VIEWS, "target"}
            and clause.applies_to(target)
        }
        self._target = target
        self._running = running
        self._pending: list[Reply] = []
        self._pending_characters = 0
        self._harvest = Harvest()

    def add(self, reply: Reply) -> None:
        """Small replies wait for `flush`. Long ones are judged at once, so that they need not be kept."""
        self._pending.append(reply)
        self._pending_characters += len(reply.exchange.response)
        if self._pending_characters > _MOST_PENDING_CHARACTERS:
            self.flush()

    def add_all(self, replies: Iterable[Reply]) -> None:
        for reply in replies:
            self.add(reply)
            if len(self._pending) == _CHUNK:
                self.flush()

    def flush(self) -> None:
        """Mostly between cases, where the time that it takes disturbs nothing."""
        pending, self._pending, self._pending_characters = self._pending, [], 0
        if not pending:
            return
        views = {name: list(view(pending)) for name, view in VIEWS.items()}
        for clause in self.rules:
            self.show(clause, views)
        own = (reply.exchange for reply in views["replies"] if LINE_HEADER in reply.exchange.headers)
        self._harvest.judged_lines.update(exchange.id for exchange in own)
        self._harvest.coverage.add(pending, self._target)
        for reply in pending:
            self._harvest.surface_builder.add(reply)

    def show(self, clause: Clause, views: Mapping[str, Iterable[Any]]) -> Ledger:
        """Calls one of the rules. `views` has what it takes of `VIEWS`."""
        body, names = self.rules[clause]
        ledger = self._harvest.ledgers.setdefault(clause.id, new_ledger(self._target))
        if not ledger.cut_short:
            with self._running(ledger):
                given = {name: [*shown_to(clause, name, views[name])] for name in names & views.keys()}
                body(**{name: given.get(name, self._target) for name in names})
        return ledger

    def take(self) -> Harvest:
        """All since the last call."""
        self.flush()
        harvest, self._harvest = self._harvest, Harvest()
        return harvest
