"""The model's whole distribution at some positions, in few enough numbers to try any sampler's settings on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from vllm_conformance.checks.filters import LOWEST_TEMPERATURE

_SINGLE_RANKS = 128
_GROWTH = 1.06
_NOISE_AT_A_CUT = 0.2
"""In logits. So far may rounding and noise move the place where a filter cuts."""

Numbers = NDArray[np.floating[Any]]


class Settings(NamedTuple):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @classmethod
    def of(cls, params: Mapping[str, Any]) -> Self:
        """A greedy request's logprobs are neither tempered nor filtered."""
        if (temperature := params.get("temperature")) == 0:
            return cls()
        cuts = max(params.get("top_k") or 0, 0), params.get("top_p") or 1.0, params.get("min_p") or 0.0
        return cls(max(temperature or 1.0, LOWEST_TEMPERATURE), *cuts)

    @property
    def unfiltered(self) -> "Settings":
        return Settings(self.temperature)

    def loosened(self, by: int) -> "Settings":
        """As noise might, for `by` 1; for -1, tightened. Ties at the k-th token are kept, so `top_k` never tightens."""
        top_p = self.top_p + by * _NOISE_AT_A_CUT * self.top_p * (1 - self.top_p)
        min_p = min(self.min_p * (1 - by * _NOISE_AT_A_CUT), 1.0)
        return Settings(self.temperature, self.top_k and self.top_k + (by > 0), top_p, min_p)

    def __str__(self) -> str:
        filters = (
            f"{name} {value:g}" for name, value, off in zip(self._fields, self, Settings(), strict=True) if value != off
        )
        return ", ".join(dict.fromkeys([f"temperature {self.temperature:g}", *filters]))


@cache
def band_edges(vocabulary: int) -> NDArray[np.int64]:
    """Band i holds the tokens from rank `edges[i]` to before `edges[i + 1]`, where 0 is the best."""
    edges = list(range(min(_SINGLE_RANKS, vocabulary) + 1))
    while edges[-1] < vocabulary:
        edges.append(min(int(edges[-1] * _GROWTH), vocabulary))
    return np.array(edges)


@dataclass(frozen=True, eq=False)
class Spectrum:
    """Each array has an entry for each position."""

    levels: Numbers
    """For each band of ranks, the logit of its middle token."""
    own: Numbers
    """The logit of the token that came."""
    rank: NDArray[np.int64]
    """Of that token; 1 is the best."""
    vocabulary: int

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        levels, own, rank = (
            np.concatenate([getattr(each, column.name) for each in parts]) for column in fields(cls)[:3]
        )
        return cls(levels, own, rank, parts[0].vocabulary)

    def __len__(self) -> int:
        return len(self.own)

    def __getitem__(self, positions: Any) -> Self:
        return type(self)(self.levels[positions], self.own[positions], self.rank[positions], self.vocabulary)

    def kept(self, settings: Settings) -> Numbers:
        """The weight that survives in each band, where the best token weighs 1. vLLM applies the temperature, then
        `min_p`, `top_k` and `top_p`."""
        edges = band_edges(self.vocabulary)
        each = np.exp(((self.levels - self.levels[:, :1]) / np.float32(settings.temperature)).clip(min=-80))
        counts = np.diff(edges.clip(max=settings.top_k or self.vocabulary)).astype(np.float32)
        weights: Numbers = each * counts * (each >= settings.min_p) if settings.min_p else each * counts
        if settings.top_p < 1:
            running = weights.cumsum(1)
            room = settings.top_p * running[:, -1:] - (running - weights)
            weights = np.minimum(weights, room + each) * (room > 0)
        return weights

    def logprobs(self, settings: Settings) -> Numbers:
        """Of the tokens that came, after the settings. A token that a filter would remove is scaled like the others."""
        tempered = (self.own - self.levels[:, 0]) / settings.temperature
        return np.asarray(tempered - np.log(self.kept(settings).sum(1)), np.float64)

    def logprobs_near(self, served: Numbers, settings: Settings) -> Numbers:
        """Noise decides whether the token at a filter's edge survives, so this takes the cut that fits best."""
        if settings == settings.unfiltered:
            return self.logprobs(settings)
        found = np.stack([self.logprobs(each) for each in (settings, settings.loosened(1), settings.loosened(-1))])
        return np.asarray(found[np.abs(found - served).argmin(0), np.arange(len(self))])
