"""Feeds a scenario its cases: the fixed one, then drawn ones until its tokens are spent, then smaller failing ones."""

import itertools
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings
from hypothesis.strategies import DrawFn, SearchStrategy, composite

from vllm_conformance.contract.expect import Ledger
from vllm_conformance.runner.budget import Budget
from vllm_conformance.runner.confirmation import Confirmation
from vllm_conformance.wire.cases import AnyCase
from vllm_conformance.wire.server import Server

SHRINK_TOKENS = 200
SHRINK_CASES = 6
SHRINK_SECONDS = 3
CASES_TO_MEET_THE_CONDITION = 3
_IDLE_ROUNDS = 20

# Hypothesis starts every round with the simplest case, which is sent only once. Short rounds keep the drawn cases
# varied: a long one opens with many near-minimal examples, and a quick run can afford only a few.
_ROUND = settings(
    max_examples=2,
    database=None,
    deadline=None,
    derandomize=False,
    phases=(Phase.generate, Phase.shrink),
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
    verbosity=Verbosity.quiet,
)


class _Failed(Exception):
    pass


class _Finished(BaseException):
    """Not an `Exception`, so that Hypothesis lets it through and does not try to shrink it."""


class _Drawn:
    """Hypothesis would print a failing case, which takes seconds if it holds long prompts."""

    def __init__(self, case: AnyCase) -> None:
        self.case = case


@dataclass
class Scenario:
    body: Callable[[AnyCase], object]
    server: Server
    ledger: Ledger
    tokens: int
    must_check: bool
    budget: Budget
    before_case: Callable[[AnyCase], None] = lambda case: None
    _failed: dict[int, bool] = field(default_factory=dict)
    _shrinking_since: tuple[int, int, float] | None = None
    _error: Exception | None = None

    @cached_property
    def _confirmation(self) -> Confirmation:
        return Confirmation(self.ledger)

    def rerun(self, stored: Iterable[AnyCase]) -> None:
        """Cases from earlier runs. They are not shrunk again, and leave the budget for drawn ones whole."""
        for case in stored:
            self._try(case)
            # Other stored cases say nothing about this one, which may be here because it failed before.
            while self._confirmation.pending and not self.server.killed:
                self._try(case)
            if self.server.killed or self.budget.spent:
                break
        self._confirmation.close()
        self.server.tokens_spent = 0

    def run(self, cases: SearchStrategy[AnyCase], run_seed: str) -> None:
        if self.server.killed:
            return
        idle_rounds = 0
        with suppress(_Failed, _Finished):
            for round_number in itertools.count():
                cases_before = len(self._failed)
                self._round(cases, f"{run_seed}/{round_number}")
                idle_rounds = idle_rounds + 1 if len(self._failed) == cases_before else 0
                if idle_rounds == _IDLE_ROUNDS:
                    break
        self._confirmation.close()
        if self._error:
            raise self._error

    def _round(self, cases: SearchStrategy[AnyCase], round_seed: str) -> None:
        @composite
        def cases_while_wanted(draw: DrawFn) -> _Drawn:
            try:
                return _Drawn(draw(cases))
            finally:
                # Hypothesis can spend a minute on smaller cases that are all invalid, and so never reach `try_case`.
                if self._shrinking_since and not self._wants_more():
                    raise _Finished

        @seed(round_seed)
        @_ROUND
        @given(drawn=cases_while_wanted())
        def try_case(drawn: _Drawn) -> None:
            # A case keeps its first result, so a fault that does not recur is still a failure, never a flake.
            key = hash(repr(drawn.case))
            if key not in self._failed:
                self._failed[key] = self._fails(drawn.case)
            if not self._wants_more():
                raise _Finished
            if self._failed[key]:
                raise _Failed

        try_case()

    def _fails(self, case: AnyCase) -> bool:
        if self._failed and not self._wants_more():
            raise _Finished
        failures_before = self.ledger.failures
        try:
            self._try(case)
        except Exception as error:
            self._error = error
            raise _Finished from error
        failed = self.ledger.failures > failures_before
        if failed and self._shrinking_since is None:
            self._shrinking_since = (len(self._failed), self.server.tokens_spent, time.monotonic())
            if self.server.purpose == "check":
                self.server.purpose = "shrink"
        return failed

    def _try(self, case: AnyCase) -> None:
        self.ledger.case = case
        self.ledger.settle()
        self.before_case(case)
        with self._confirmation.case():
            self.body(case)

    def _wants_more(self) -> bool:
        if self._confirmation.pending and not self.server.killed:
            return True
        if self.server.killed or self.budget.spent:
            return False
        if self._shrinking_since:
            cases, tokens, began = self._shrinking_since
            return (
                len(self._failed) - cases <= SHRINK_CASES
                and self.server.tokens_spent - tokens < SHRINK_TOKENS
                and time.monotonic() - began < SHRINK_SECONDS
            )
        if self.must_check and not self.ledger.condition_met:
            return len(self._failed) < CASES_TO_MEET_THE_CONDITION
        if self.budget.share_ends is not None:
            return self.server.tokens_spent > 0 and time.time() < self.budget.share_ends
        return 0 < self.server.tokens_spent < self.tokens
