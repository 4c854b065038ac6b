"""How a suite declares a clause."""

import inspect
import itertools
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pytest
from hypothesis.strategies import SearchStrategy

from vllm_conformance.contract.target import Feature, Target
from vllm_conformance.errors import ConformanceError
from vllm_conformance.resources import SUITES
from vllm_conformance.results.harm import Harm
from vllm_conformance.results.report import GUARDS as GUARDS
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.steps import Steps

FAMILIES = (
    *("shape", "logprobs", "finish", "sampling", "stream", "isolation", "rollout"),
    *("chat", "tools", "render", "routing", "reference", "lifecycle", "weights", "adapters", "errors", "client"),
)

"""Ours, in the order of reports. The families of a user's own suites follow."""

Case = list[Request]
"""A scenario's case, as a list of requests."""
Cases = Callable[[Target], SearchStrategy[Case] | SearchStrategy[Steps]]
Body = TypeVar("Body", bound=Callable[..., None])


class Phase(IntEnum):
    """When a scenario runs. The phases come in this order."""

    PARALLEL = 0
    """Beside other scenarios."""
    QUIET = 1
    """With the server to itself."""
    DISRUPTIVE = 2
    """It pauses, sleeps or resets the server. With `--url`, it needs `--disruptive`."""
    INVALID = 3
    """It sends requests that must be refused."""
    LETHAL = 4
    """It sends inputs that may kill the server. With `--url`, it needs `--disruptive`."""
    RECORDING = 5
    REFERENCE = 6


DISRUPTING = (Phase.DISRUPTIVE, Phase.LETHAL)


class Site(NamedTuple):
    """The top-level statement that declared a clause, perhaps by calling a function that makes clauses."""

    file: Path
    line: int
    nth: int = 0
    """Among the file's clauses, since a loop declares many on one line."""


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
    pooled: bool | Callable[[Request], bool] = False
    """A reply rule that judges the whole recording at once, and no reply by itself."""
    site: Site | None = field(default=None, compare=False)
    evidence: tuple[Feature, ...] = ()
    """Without these it runs and can fail, but cannot pass."""
    fed_by: tuple[str, ...] = ()
    """The scenarios whose replies this rule judges. They run with it, and are reported if they fail."""
    harm: Harm | None = None
    effect: str | None = None
    """What a user would meet if it broke, as in "outputs run past their stop id"."""
    harm_by_subject: Mapping[str, tuple[Harm, str]] = field(default_factory=dict, compare=False)
    """The harm and effect of those of its checks that differ from the rest."""

    @property
    def is_ours(self) -> bool:
        """The clauses of clients and of the audit have no site."""
        return self.site is None or self.site.file.resolve().parent == SUITES

    @property
    def all_needs(self) -> tuple[Feature, ...]:
        return ("generate", *self.needs) if self.uses_generate else self.needs

    def applies_to(self, target: Target) -> bool:
        return all(map(target.has, self.all_needs))

    @property
    def reads_traffic(self) -> bool:
        """The rules on other checkpoints and on adapters judge only the scenarios that they are fed by."""
        return self.cases is None and self.family not in ("weights", "adapters")

    @property
    def family(self) -> str:
        return self.id.partition(".")[0]

    @property
    def listing_order(self) -> int:
        return FAMILIES.index(self.family) if self.family in FAMILIES else len(FAMILIES)


@dataclass(frozen=True)
class Declaration:
    """A clause with its function."""

    clause: Clause
    body: Callable[..., object]

    @property
    def written_at(self) -> Site:
        code = inspect.unwrap(self.body).__code__
        return Site(Path(code.co_filename), code.co_firstlineno)

    @property
    def site(self) -> Site:
        return self.clause.site or self.written_at

    @property
    def is_ours(self) -> bool:
        return self.site.file.resolve().parent == SUITES

    @property
    def place(self) -> str:
        return f"{self.site.file}, line {self.site.line}"

    @property
    def identity(self) -> tuple[str, Site]:
        """It stays the same if the file is loaded again."""
        return self.clause.id, self.site._replace(file=self.site.file.resolve())


DECLARATIONS: list[Declaration] = []
"""Every one that this process has seen."""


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
    pooled: bool | Callable[[Request], bool] = False,
    evidence: Sequence[Feature] = (),
    fed_by: Sequence[str] = (),
    harm: Harm | None = None,
    effect: str | None = None,
    harm_by_subject: Mapping[str, tuple[Harm, str]] | None = None,
) -> Callable[[Body], Body]:
    """Marks a function as a clause. Its docstring is the rule, and its id has the form `family.name`.

    Without `cases` it is a reply rule, which sends nothing. It takes `completions`, `replies` or `exchanges` (refusals
    and streams too), and is called many times, on a few replies each. A `pooled` one is called once, with an iterator
    over the whole run or, of a large one, an even sample. If `pooled` is a function, only the replies to the requests
    that it accepts are read. The scenarios that it is `fed_by` run whenever it does.

    With `cases`, a function from the target to a Hypothesis strategy, it is a scenario. It takes `server` and one
    `case` at a time: the strategy's simplest first, then drawn ones until they have cost `tokens`. A `quiet` one has
    the server to itself, and the reply rules leave out the replies of a `private` one.

    Either kind may take `target`. Without a feature that it `needs`, it is `not-applicable`. Without one that is its
    `evidence` it runs and can fail, but is `not-applicable` where it would pass. One that also works on a server that
    has chat alone says `uses_generate=False`.

    `harm` and `effect` are optional, and say what a failure does to a user. `harm` is `"silent"` (wrong training data
    with no error), `"loud"` (an error or a crash) or `"cosmetic"` (nothing that a trainer uses changes). It sets the
    order of the findings, and never the verdict. `effect` is a few words that can follow "Do not train on this
    server:", such as `"outputs run past their stop id"`. If one check differs from the rest, give it its own pair
    under its subject: `harm_by_subject={"usage": ("cosmetic", "usage is miscounted")}`.
    """
    if not isinstance(clause_id, str):
        raise TypeError('@clause needs an id, as in @clause("acme.no-padding")')
    phase = Phase.QUIET if quiet else phase
    if cases is None:
        phase = Phase.REFERENCE if "reference" in needs else Phase.RECORDING
    if phase in DISRUPTING:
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
            evidence=tuple(evidence),
            fed_by=tuple(fed_by),
            harm=harm,
            effect=effect,
            harm_by_subject=harm_by_subject or {},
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
    """Marks a function that only sends requests, for the reply rules to judge. It takes what a scenario takes.

    It runs if any reply rule is selected or, with `only_for`, if that clause is.
    """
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


def _rule(body: Callable[..., None]) -> str:
    return " ".join((inspect.getdoc(body) or "").split())


def _marked(body: Body, declared: Clause) -> Body:
    declared = replace(declared, site=_calling_site())
    pytest.mark.clause(declared=declared)(body)
    DECLARATIONS.append(Declaration(declared, body))
    return body


def _calling_site() -> Site | None:
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "<module>":
            count = frame.f_globals.setdefault("__clause_count__", itertools.count())
            return Site(Path(frame.f_code.co_filename), line, next(count))
    return None


def declared_by(marks: Iterable[Any]) -> Clause | None:
    return next((mark.kwargs["declared"] for mark in marks if mark.name == "clause"), None)


def in_listing_order(clauses: Iterable[Clause]) -> list[Clause]:
    return sorted(clauses, key=lambda each: (each.listing_order, each.family))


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
