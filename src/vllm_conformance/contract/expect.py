"""How a clause states what it expects. Nothing raises: every check is counted, and the search goes on."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from vllm_conformance.contract.consequences import MALFORMED, field_at
from vllm_conformance.contract.irrelevant import Irrelevant, irrelevant_if
from vllm_conformance.results.causes import Cause
from vllm_conformance.results.report import KnownFault
from vllm_conformance.wire.cases import AnyCase
from vllm_conformance.wire.completion import Completion, Reply
from vllm_conformance.wire.exchange import Exchange
from vllm_conformance.wire.own_lines import line_of
from vllm_conformance.wire.schemas import is_cosmetic
from vllm_conformance.wire.table import Flags

_SHOWN_CHARACTERS = 240
_MOST_SHARE = 1e6  # JSON has no infinity.
_BEYOND_DOUBT = 2.5
"""A difference of this many times its limit is no accident, however many comparisons came before it."""


class LikelyCause(NamedTuple):
    """A cause that programs can read too: `word` becomes the finding's `cause`, and `text` its `likely_cause`."""

    word: Cause | None
    text: str


@dataclass(frozen=True)
class Violation:
    subject: str
    expected: Any
    observed: Any
    where: str
    exchanges: tuple[Exchange, ...]
    case: AnyCase | None
    cause: str | None = None
    word: Cause | None = None

    @property
    def size(self) -> int:
        return sum(len(json.dumps(exchange.request)) for exchange in self.exchanges)

    @property
    def rank(self) -> tuple[bool, int]:
        """A finding shows its lowest: the smallest, though a cosmetic field must not stand for one that matters."""
        return self.subject == MALFORMED and is_cosmetic(field_at(self.where)), self.size


@dataclass
class Symptom:
    smallest: Violation
    known_fault: KnownFault | None
    exchange_ids: set[str] = field(default_factory=set)
    paths: set[str] = field(default_factory=set)


@dataclass
class Ledger:
    """What one clause has checked and found."""

    recognise: Callable[[Violation], KnownFault | None]
    case: AnyCase | None = None
    checks: Counter[str] = field(default_factory=Counter)
    judged: int = 0
    """How many exchanges, up to the last `settle`."""
    unsettled: set[str] = field(default_factory=set)
    symptoms: dict[tuple[str, KnownFault | None], Symptom] = field(default_factory=dict)
    failures: int = 0
    spoiled_senders: set[str] = field(default_factory=set)
    tried_routes: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    obstacle: str | None = None
    cut_short: str | None = None
    seconds: float = 0.0
    tolerance_used: dict[str, float] = field(default_factory=dict)
    """For each of the tolerance's limits, the largest share of it that a comparison took."""
    comparisons: int = 0
    suspects: list[Violation] | None = None
    """While this is a list, it takes the differences that are over their limit by little, for others to confirm."""

    @property
    def condition_met(self) -> bool:
        return bool(self.checks) and self.tried_routes <= self.checks.keys()

    def settle(self) -> None:
        """No exchange so far will be judged again, so their ids need not be kept."""
        self.judged += len(self.unsettled)
        self.unsettled.clear()

    def merge(self, other: "Ledger") -> None:
        """Adds what the same rule found in other exchanges."""
        self.checks.update(other.checks)
        self.judged += other.judged
        self.failures += other.failures
        self.seconds += other.seconds
        self.spoiled_senders |= other.spoiled_senders
        self.tried_routes |= other.tried_routes
        self.obstacle = self.obstacle or other.obstacle
        self.cut_short = self.cut_short or other.cut_short
        for limit, share in other.tolerance_used.items():
            self.note_use(limit, share)
        self.notes += [text for text in other.notes if text not in self.notes]
        for key, theirs in other.symptoms.items():
            symptom = self.symptoms.setdefault(key, theirs)
            symptom.exchange_ids |= theirs.exchange_ids
            symptom.paths |= theirs.paths
            symptom.smallest = min(symptom.smallest, theirs.smallest, key=lambda each: each.rank)

    def note_use(self, limit: str, share: float) -> None:
        self.tolerance_used[limit] = max(round(min(_MOST_SHARE, share), 3), self.tolerance_used.get(limit, 0.0))

    def add(self, violation: Violation) -> None:
        first = violation.exchanges[0]
        if any(first.id in seen.exchange_ids for key, seen in self.symptoms.items() if key[0] == violation.subject):
            return
        known_fault = self.recognise(violation)
        # A clause may pass any value, and a ledger has to travel between processes.
        expected, observed = (shown(each) or "an empty text" for each in (violation.expected, violation.observed))
        violation = replace(violation, expected=expected, observed=observed)
        symptom = self.symptoms.setdefault((violation.subject, known_fault), Symptom(violation, known_fault))
        symptom.exchange_ids.add(first.id)
        symptom.paths.update(exchange.path for exchange in violation.exchanges)
        if violation.rank < symptom.smallest.rank:
            symptom.smallest = violation
        if known_fault is None:
            self.failures += 1
            self.spoiled_senders.add(first.sender)


_ledger: ContextVar[Ledger] = ContextVar("ledger")


@contextmanager
def recording_into(ledger: Ledger) -> Iterator[None]:
    token = _ledger.set(ledger)
    try:
        yield
    finally:
        _ledger.reset(token)


@dataclass(slots=True)
class Expectation:
    """Each method is one check. It returns whether the check held, and never raises.

    `subject` says what was looked at. It names the fault in waivers and comparisons, so keep it the same.
    """

    about: tuple[Reply | Completion, ...]
    where: str
    cause: LikelyCause | str | None

    def that(self, subject: str, holds: bool, *, expected: Any, observed: Any) -> bool:
        """Checks that `holds` is true. The other two are for the finding."""
        return self._check(subject, holds, expected, observed, _ledger.get().add)

    def within(self, subject: str, limit: str, share: float, *, expected: Any, observed: Any) -> bool:
        """Checks a difference between two forward passes, given as a `share` of the tolerance's `limit`, such as
        `"token"`. After a scenario's first cases, one that is over it by little holds until later cases confirm it."""
        ledger = _ledger.get()
        ledger.comparisons += 1
        ledger.note_use(limit, share)
        if ledger.suspects is None or not 1 < share < _BEYOND_DOUBT:
            return self.that(subject, share <= 1, expected=expected, observed=observed)
        self._check(subject, False, expected, observed, ledger.suspects.append)
        return True

    def equal(self, subject: str, *, observed: Any, expected: Any) -> bool:
        """Checks that the two are equal."""
        return self.that(subject, observed == expected, expected=expected, observed=observed)

    def at_most(self, subject: str, *, observed: float, limit: float, slack: float = 0.0) -> bool:
        """Checks that `observed` is not above `limit` by more than `slack`."""
        holds = observed <= limit + slack
        return self.that(subject, holds, expected=holds or f"at most {shown(limit)}", observed=observed)

    def at_least(self, subject: str, *, observed: float, limit: float, slack: float = 0.0) -> bool:
        """Checks that `observed` is not below `limit` by more than `slack`."""
        holds = observed >= limit - slack
        return self.that(subject, holds, expected=holds or f"at least {shown(limit)}", observed=observed)

    def at_each(
        self,
        subject: str,
        holds: Flags,
        *,
        expected: Any,
        observed: Any,
        among: Flags | None = None,
        place: Callable[[int], str] = "position {}".format,
    ) -> None:
        """One check for each position, or for each `among` them. The finding shows the first that fails, for which
        `expected` and `observed` may be arrays by position, or functions of it."""
        count = len(holds) if among is None else int(np.count_nonzero(among))
        if not count:
            return
        _ledger.get().checks[self.about[0].request.label] += count - 1
        holds = holds if among is None else holds | ~among
        if holds[index := int(holds.argmin())]:
            self.that(subject, True, expected=None, observed=None)
        else:
            there = replace(self, where=", ".join(filter(None, [place(index), self.where])))
            there.that(subject, False, expected=_at(index, expected), observed=_at(index, observed))

    def _check(self, subject: str, holds: bool, expected: Any, observed: Any, add: Callable[[Violation], None]) -> bool:
        ledger = _ledger.get()
        ledger.checks[self.about[0].request.label] += 1
        ledger.unsettled.add(self.about[0].exchange.id)
        if not holds:
            exchanges = tuple({each.exchange.id: each.exchange for each in self.about}.values())
            word, text = self.cause if isinstance(self.cause, LikelyCause) else (None, self.cause)
            add(Violation(subject, expected, observed, self._place(), exchanges, ledger.case, text, word))
        return holds

    def _place(self) -> str:
        first = self.about[0]
        parts = [first.request.label + ", streamed" * first.request.streams]
        if (line := line_of(first.exchange.headers)) is not None:
            parts.insert(0, f"line {line} of the prompts")
        if isinstance(first, Completion):
            parts += [f"choice {first.index}", f"token_ids {shown(first.token_ids)}"]
        return ", ".join(filter(None, [*parts, self.where]))


def _at(index: int, values: Any) -> Any:
    if isinstance(values, np.ndarray):
        return values[index].tolist()
    return values(index) if callable(values) else values


def expect(*about: Reply | Completion, where: str = "", cause: LikelyCause | str | None = None) -> Expectation:
    """Starts a check on these replies, whose requests a finding shows. `where` and the likely `cause` go into it too.

    Check only where the rule's condition is met: one check that holds makes the clause a pass, and a clause with no
    checks is `not-run`.
    """
    return Expectation(about, where, cause)


def note(text: str, once_for: str = "") -> None:
    """Tells the user something that is no fault of the server. It is no check, and the same text is shown once. So is
    the first of those that begin with `once_for`."""
    notes = _ledger.get().notes
    if text not in notes and not (once_for and any(each.startswith(once_for) for each in notes)):
        notes.append(text)


def not_applicable(reason: str, *, irrelevant: bool = False) -> None:
    """Something that is no fault keeps this case from being judged. It is the outcome if no other case is.

    The report lists the clause under "could not be checked", so the reason should say what would help. If the server
    simply lacks what the rule is about, say `irrelevant=True`: the clause then "does not concern this server".
    """
    ledger, reason = _ledger.get(), irrelevant_if(irrelevant, reason)
    if ledger.obstacle is None or not isinstance(reason, Irrelevant):  # One open question outweighs it.
        ledger.obstacle = reason


def left_unjudged(route: str) -> None:
    """The clause tried this route in vain. Unless another case judges it, a pass on the others is not enough."""
    _ledger.get().tried_routes.add(route)


def shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    if isinstance(value, list | tuple):
        text = f"[{', '.join(map(shown, value[:24]))}{', ...' if len(value) > 24 else ''}]"
    else:
        text = "null" if value is None else str(value)
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."
