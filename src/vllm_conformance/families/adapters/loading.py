"""Puts a case's adapters on the server, records which one each reply belongs to, and takes them off again."""

import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from vllm_conformance.checks.endings import expect_ok
from vllm_conformance.contract.expect import not_applicable, note
from vllm_conformance.contract.target import Target
from vllm_conformance.errors import ConformanceError
from vllm_conformance.wire import adapters
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.interrupts import postponing_interrupts
from vllm_conformance.wire.policy import Policy, Span
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server

_ADVICE = {
    r"max.lora.rank": "Start the server with a larger --max-lora-rank.",
    r"no adapter found|no such file|permission denied": (
        "The server must be able to read that folder. TMPDIR says where the run writes its own."
    ),
    r"lora is not enabled": "Start the server with --enable-lora.",
    r"target.modules|unsupported|not (yet )?support|only supports": "",
}
"""For each reason that a healthy server may give for refusing a sound adapter."""


class Served:
    """The adapters that one case uses. Those that it loads get names that nobody else can have."""

    def __init__(self, server: Server, target: Target) -> None:
        self.server, self.target = server, target
        self.requests: list[Request] = []
        """The case, with the server's names for its adapters, and without those that the server refused."""
        self.refusals: list[str] = []
        self.has_old_cache = False
        """While this is set, replies may rest on the cache of a name's former adapter."""
        self._adapters = {origin.served_as: name for name, origin in target.adapters.items() if origin.served_as}
        self._ours: list[str] = []
        self._names = map(f"vllm-conformance-{secrets.token_hex(6)}-{{}}".format, count(1))

    @property
    def loaded(self) -> list[Request]:
        """Those of the `requests` whose adapter we may replace or unload."""
        return [request for request in self.requests if request.extra.get("model") in self._ours]

    def policy_of(self, request: Request) -> Policy:
        return Policy(adapter=self._adapters.get(request.extra.get("model", ""), ""))

    def spans_of(self, request: Request) -> list[Span]:
        is_known = request.extra.get("model", self.target.served_name) in (self.target.served_name, *self._adapters)
        return [Span(self.policy_of(request), 0, self.has_old_cache)] if is_known and request.route != "other" else []

    def folder_of(self, policy: Policy) -> str:
        return self.target.adapters[policy.adapter].folder

    def new_name(self) -> str:
        return next(self._names)

    def load(self, policy: Policy, name: str, folder: str | None = None, in_place: bool = False) -> Reply:
        if name not in self._ours:  # Noted before it is sent, since the call may act and its reply be lost.
            self._ours.append(name)
        reply = self.server.send_alone(adapters.load(name, folder or self.folder_of(policy), in_place))
        if reply.exchange.status == 200:
            self._adapters[name] = policy.adapter
        return reply

    def expect_loaded(self, policy: Policy, name: str, folder: str | None = None) -> Reply | None:
        """For a new name. A refusal is no finding if the adapter or the server's settings can explain it."""
        reply = self.load(policy, name, folder)
        if reply.exchange.status == 200:
            return reply
        said = self.server.connection.key.hidden_in(reply.answer).removesuffix(".")
        advice = next((advice for reason, advice in _ADVICE.items() if re.search(reason, said, re.IGNORECASE)), None)
        if advice is None and self.target.adapters[policy.adapter].seed is not None:
            expect_ok(reply)
        else:
            where = folder or self.folder_of(policy)
            self.refusals.append(f"{policy} was not checked, since the server refused {where} ({said}). {advice or ''}")
        return None

    def unload(self, name: str) -> Reply:
        reply = self.server.send_alone(adapters.unload(name))
        if reply.exchange.status == 200:
            self._ours.remove(name)
            del self._adapters[name]
        return reply

    def take(self, case: Sequence[Request]) -> None:
        names: dict[str | None, str | None] = {}
        for adapter in filter(None, dict.fromkeys(request.extra.get("model") for request in case)):
            if adapter not in self.target.adapters:
                note(lacking := f"a stored case names the adapter {adapter}, which this run lacks; give --adapter")
                not_applicable(lacking)
            elif served_as := self.target.adapters[adapter].served_as:
                names[adapter] = served_as
            elif self.expect_loaded(Policy(adapter=adapter), name := self.new_name()):
                names[adapter] = name
        for request in case if names else ():
            if "model" not in request.extra:
                self.requests.append(request)
            elif request.extra["model"] in names:
                self.requests.append(request.with_extra(model=names[request.extra["model"]]))

    def unload_all(self) -> None:
        """A server that has died has none."""
        for name in [] if self.server.killed else self._ours:
            reply = self.server.send_last(adapters.unload(name))
            if reply.exchange.status not in (200, 404):
                said = self.server.connection.key.hidden_in(reply.answer)
                # A note outlasts an error that ends the clause.
                note(f"The server may still have our adapter {name}: {adapters.UNLOAD} got {said}.")
                self.refusals.append("An adapter of ours could not be unloaded.")


@contextmanager
def serving(server: Server, target: Target, case: Sequence[Request]) -> Iterator[Served]:
    """Whatever happens, what was loaded is unloaded. If an adapter was refused, the others are judged first, and
    then the clause ends as `not-run`."""
    served, earlier = Served(server, target), server.policies_of
    with postponing_interrupts():
        try:
            server.policies_of = served.spans_of
            served.take(case)
            yield served
        finally:
            served.unload_all()
            server.policies_of = earlier
    if served.refusals:
        raise ConformanceError(" ".join(each.strip() for each in dict.fromkeys(served.refusals)))
