"""How many of a position's best tokens a request's filters keep, within what a list of them can tell."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

_FLOAT32_MASS = 1e-4


@dataclass(frozen=True)
class Head:
    """The best scores after the temperature. They must not depend on which token was drawn."""

    scores: Sequence[float]
    """Best first."""
    slack: float
    """Two scores this close may be in either order."""
    least_rest: float = 0.0
    most_rest: float = math.inf
    """The mass of all other tokens, in units of the best one's."""

    @classmethod
    def of(cls, best_first: Sequence[float], temperature: float, slack: float, normalised: bool) -> Self:
        """From scores before the temperature. If they are logprobs, what they leave over bounds the rest."""
        scores = [value / temperature for value in best_first]
        if not normalised:
            return cls(scores, slack / temperature)
        left = 1 - sum(math.exp(min(value, 0)) for value in best_first)
        # A temperature moves each of the others further than it moves the last one listed.
        factor = math.exp(min(scores[-1] - best_first[-1] - scores[0], 50))
        least = max(left - _FLOAT32_MASS, 0) * factor if temperature >= 1 else 0.0
        most = (max(left, 0) + _FLOAT32_MASS) * factor if temperature <= 1 else math.inf
        return cls(scores, slack / temperature, least, most)

    @cached_property
    def masses(self) -> list[float]:
        """Of the best 0, 1, 2 and so on, in units of the best one's."""
        return [0.0, *accumulate(math.exp(value - self.scores[0]) for value in self.scores)]

    def kept(self, params: Mapping[str, Any]) -> tuple[int, int]:
        """The filters keep at least so many of these tokens, however ties and rounding fall, and at most so many.

        They act in vLLM's order: `min_p`, `top_k`, then `top_p` on the mass that is left.
        """
        size, masses, slack = len(self.scores), self.masses, self.slack
        least = most = size
        least_mass, most_mass = masses[size] + self.least_rest, masses[size] + self.most_rest
        if min_p := params.get("min_p"):
            edge = self.scores[0] + math.log(min_p)
            least, most = self._above(edge + slack), self._from(edge - slack)
            least_mass = masses[least]
        if (top_k := params.get("top_k", 0)) > 0:
            least_mass = masses[min(least, top_k)]
            # Tokens beyond the list may tie with its last.
            least = min(least, self._above(self.scores[min(top_k, size - 1)] + slack))
            most = min(most, self._from(self.scores[min(top_k, size) - 1] - slack))
        if (top_p := params.get("top_p", 1)) < 1:
            most_mass = masses[most] if most < size else most_mass
            short, beyond = top_p * least_mass * math.exp(-slack), top_p * most_mass * math.exp(slack)
            crossing = bisect_left(masses, short, hi=size)
            least = min(least, self._above(self.scores[min(crossing, size - 1)] + slack))
            most = min(most, self._from(self.scores[bisect_right(masses, beyond, hi=size) - 1] - slack))
        return least, most

    def _above(self, score: float) -> int:
        return bisect_left(self.scores, -score, key=lambda value: -value)

    def _from(self, score: float) -> int:
        return bisect_right(self.scores, -score, key=lambda value: -value)
