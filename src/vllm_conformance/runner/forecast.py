"""How long the remaining clauses will take. They differ a hundredfold, so counting them would mislead."""

import time
from collections.abc import Sequence

from vllm_conformance.contract.clause import Clause, Phase
from vllm_conformance.contract.target import Target
from vllm_conformance.families.own_traffic import CLAUSE as OWN_TRAFFIC
from vllm_conformance.options import PROFILES, RunOptions
from vllm_conformance.runner.budget import Budget

_FIXED_CASE = 20
"""In tokens. A scenario sends its fixed case, whatever its share."""
_COST_OF_A_TOKEN = {Phase.DISRUPTIVE: 4.0, Phase.INVALID: 0.2}
"""Measured on a CPU, against the quiet phase. Pauses and reloads are waited for, and a refusal generates nothing."""
_ENOUGH_FOR_A_PACE = 0.1


class Forecast:
    """It leaves out the reference pass and restarts, which are steps of their own."""

    def __init__(
        self, planned: Sequence[Clause], target: Target, options: RunOptions, budget: Budget, workers: int
    ) -> None:
        scenarios = [each for each in planned if each.cases and each.applies_to(target)]
        lanes = 1 if target.masks_alone else max(workers, 1)
        rollouts = [each.id for each in scenarios if each.family == "rollout" and each.id != OWN_TRAFFIC]
        # The probe has sized the rollouts to take a known time.
        self._seconds = {name: target.depth.seconds / len(rollouts) for name in rollouts}
        self._tokens = {
            each.id: (_FIXED_CASE + each.tokens * PROFILES[options.profile])
            * (1 / lanes if each.phase == Phase.PARALLEL else _COST_OF_A_TOKEN.get(each.phase, 1))
            for each in scenarios
            if each.id not in rollouts
        }
        self._budget = budget
        self._all_tokens = sum(self._tokens.values())
        self._last: float | None = None
        self._paced_tokens = self._paced_seconds = self._share = 0.0

    def note(self, clause: Clause, seconds: float) -> None:
        """It has ended, this long after the clauses began. The first one's time is mostly the workers' start."""
        if clause.id in self._tokens or clause.id in self._seconds:
            self._seconds.pop(clause.id, None)
            if (tokens := self._tokens.pop(clause.id, 0)) and self._last is not None:
                self._paced_tokens += tokens
                self._paced_seconds += seconds - self._last
            self._last = seconds

    def left(self) -> float | None:
        """None until there is something to go by."""
        in_the_budget = self._budget.ends - time.time() if self._budget.ends and not self._budget.spent else None
        if self._budget.shares and any(name in self._budget.shares for name in self._tokens):
            return in_the_budget  # A nightly run fills it.
        if self._tokens and self._paced_tokens < _ENOUGH_FOR_A_PACE * self._all_tokens:
            return None
        pace = self._paced_seconds / self._paced_tokens if self._paced_tokens else 0.0
        left = pace * sum(self._tokens.values()) + sum(self._seconds.values())
        return left if in_the_budget is None else min(left, in_the_budget)

    def share(self, seconds: float) -> float:
        """Of the time. It never goes back."""
        if (left := self.left()) is not None and seconds + left:
            self._share = max(self._share, seconds / (seconds + left))
        return self._share
