"""How a suite declares a clause."""

import inspect
import runpy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from enum import IntEnum
from functools import cache
from typing import Any, TypeVar

import pytest
from hypothesis.strategies import SearchStrategy, just

from vllm_conformance.clients.contract import Contract
from vllm_conformance.errors import ConformanceError
from vllm_conformance.resources import SUITES
from vllm_conformance.results.report import GUARDS as GUARDS
from vllm_conformance.target import Feature, Target
from vllm_conformance.wire.request import Request

FAMILIES = (
    *("shape", "logprobs", "finish", "sampling", "stream", "isolation"),
    *("chat", "render", "routing", "reference", "lifecycle", "errors", "client"),
)

Case = list[Request]
Cases = Callable[[Target], SearchStrategy[Case]]
Body = TypeVar("Body", bound=Callable[..., None])


class Phase(IntEnum):
    PARALLEL = 0
    QUIET = 1
    DISRUPTIVE = 2
    """Pause, sleep and reset."""
    INVALID = 3
    LETHAL = 4
    """Inputs that are known to kill some release."""
    RECORDING = 5
    REFERENCE = 6


@dataclass(frozen=True)
class Clause:
    id: str
    rule: str
    phase: Phase
    cases: Cases | None
    tokens: int
    """A scenario's share of the quick profile: it draws more cases until it has spent this many tokens."""
    needs: tuple[Feature, ...]
    private: bool = False
    """Its requests provoke a fault that it alone reports, so the reply rules leave them out."""
    judges: bool = True
    """False for traffic, which only feeds the reply rules and has no outcome."""
    only_for: str | None = None
    uses_generate: bool = True
    """False if it also runs on a server that has chat alone."""
    pooled: bool = False
    """A reply rule that judges the whole recording at once, and no reply by itself."""

    @property
    def all_needs(self) -> tuple[Feature, ...]:
        return ("generate", *self.needs) if self.uses_generate else self.needs

    def applies_to(self, target: Target) -> bool:
        return all(map(target.has, self.all_needs))

    @property
    def family(self) -> str:
        return self.id.partition(".")[0]

    @property
    def listing_order(self) -> int:
        return FAMILIES.index(self.family)


def clause(
    clause_id: str,
    *,
    cases: Cases | None = None,
    tokens: int = 0,
    needs: Sequence[Feature] = (),
    quiet: bool = False,
    private: bool = False,
    phase: Phase = Phase.PARALLEL,
    uses_generate: bool = True,
    pooled: bool = False,
) -> Callable[[Body], Body]:
    """Marks a test as a clause; its docstring is the rule.

    With `cases` it is a scenario, called with `server` and one `case` at a time, the strategy's simplest case first.
    A `quiet` one has the server to itself. Without `cases` it is a reply rule, called on a few replies at a
    time; a `pooled` one is called once, with an iterator over the recording.
    """
    phase = Phase.QUIET if quiet else phase
    if cases is None:
        phase = Phase.REFERENCE if "reference" in needs else Phase.RECORDING
    if phase in (Phase.DISRUPTIVE, Phase.LETHAL):
        needs = ["disruption", *needs]
    return lambda body: _marked(
        body,
        Clause(
            clause_id,
            _rule(body),
            phase,
            cases,
            tokens,
            tuple(needs),
            private,
            uses_generate=uses_generate,
            pooled=pooled,
        ),
    )


def traffic(
    name: str,
    *,
    cases: Cases,
    tokens: int = 0,
    quiet: bool = False,
    only_for: str | None = None,
    uses_generate: bool = True,
) -> Callable[[Body], Body]:
    """Marks a test that sends requests for the reply rules. It runs if any is selected, or the one it is `only_for`."""
    phase = Phase.QUIET if quiet else Phase.PARALLEL
    return lambda body: _marked(
        body,
        Clause(
            f"traffic.{name}",
            _rule(body),
            phase,
            cases,
            tokens,
            (),
            judges=False,
            only_for=only_for,
            uses_generate=uses_generate,
        ),
    )


def client_clause(contract: Contract, named: bool = True) -> Clause:
    """One that was not named is traffic, which lets the report say how it fares."""
    return Clause(
        contract.clause_id,
        f"What {contract.name} ({contract.version}) sends is answered, and what it reads and assumes holds.",
        Phase.QUIET,
        lambda target: just([call.request(target) for call in contract.calls]),
        tokens=0,
        needs=(),
        private=True,
        judges=named,
    )


def _rule(body: Callable[..., None]) -> str:
    return " ".join((inspect.getdoc(body) or "").split())


def _marked(body: Body, declared: Clause) -> Body:
    pytest.mark.clause(declared=declared)(body)
    return body


def declared_by(marks: Iterable[Any]) -> Clause | None:
    return next((mark.kwargs["declared"] for mark in marks if mark.name == "clause"), None)


@cache
def _declared() -> dict[Clause, Callable[..., None]]:
    members = (member for path in sorted(SUITES.glob("test_*.py")) for member in runpy.run_path(str(path)).values())
    found = ((declared_by(getattr(each, "pytestmark", ())), each) for each in members if inspect.isfunction(each))
    return {declared: body for declared, body in found if declared}


def clause_bodies() -> dict[Clause, Callable[..., None]]:
    return {declared: body for declared, body in _declared().items() if declared.judges}


def all_traffic() -> list[Clause]:
    return [declared for declared in _declared() if not declared.judges]


def all_clauses() -> list[Clause]:
    return sorted(clause_bodies(), key=lambda each: each.listing_order)


def names_in(only: Iterable[str]) -> set[str]:
    return {name.strip().lower().rstrip(".") for names in only for name in names.split(",")}


def select(clauses: Sequence[Clause], only: Sequence[str]) -> list[Clause]:
    """The clauses that `--only` names, by id or family; all of them when it names none."""
    wanted = names_in(only)
    known = {name for each in clauses for name in (each.id, each.family)}
    for name in sorted(wanted - known):
        hint = "".join(f" Did you mean {match}?" for match in get_close_matches(name, known, n=1))
        raise ConformanceError(f"--only {name!r} is no clause or family.{hint} `vllm-conformance clauses` lists them.")
    return [each for each in clauses if not wanted or wanted & {each.id, each.family}]
