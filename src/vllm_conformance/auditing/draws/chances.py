"""The chance that a sampler draws each token, where noise moves the logits and the edge of a filter."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_conformance.checks.track import Floats, Integers, Mask
from vllm_conformance.reference.spectrum import Numbers, Settings, band_edges

Table = NDArray[np.float32]
"""A row for each field of `Settings`, and a column for each draw or rollout."""

Edge = tuple[tuple[float, float], ...]
"""Where a cut may fall, in multiples of the noise below its place in the reference, and how often."""

SHARP: Edge = ((0.0, 1.0),)
BLURRED: Edge = ((-1.2, 0.27), (0.0, 0.35), (1.2, 0.3), (2.6, 0.08))
CLEARLY = 4.0
"""A token that lies so many times the noise beyond a cut did not get there by rounding."""

_LEAK = 0.005
"""The share of draws that may pass any filter, since a near-tie in a router can move the logits by any amount."""
_GUMBEL = math.pi / math.sqrt(6)
"""A draw adds noise of this size, times the temperature, to each logit. Other noise passes for more temperature."""
_MASS_MOVES = 0.35
"""How far noise moves the log odds of the mass before a token, beside how far it moves a logit."""
_OFF = np.array(Settings(), np.float32)[:, None]


class Flaws(NamedTuple):
    """How a healthy engine departs from the reference."""

    noise: float
    """On each logit."""
    strays: float = 0.002
    """The share of tokens that the model did not choose at all."""


@dataclass(frozen=True, eq=False)
class Drawn:
    """Tokens, each with the distribution that it should have come from."""

    levels: Numbers
    """A row for each band of ranks and a column for each token: the logit, less the best token's."""
    rank: Integers
    vocabulary: int

    def __len__(self) -> int:
        return len(self.rank)

    def __getitem__(self, these: Integers | Mask) -> "Drawn":
        return Drawn(np.ascontiguousarray(self.levels[:, these]), self.rank[these], self.vocabulary)

    @cached_property
    def band(self) -> Integers:
        return band_edges(self.vocabulary).searchsorted(self.rank) - 1

    @cached_property
    def own(self) -> Numbers:
        return self.at(self.levels, self.band)

    @cached_property
    def as_stray(self) -> Floats:
        """A forced token's chance falls slowly with its rank. One that stands in for a banned best token is near it."""
        forced = 1 / (self.rank * (math.log(self.vocabulary) + np.euler_gamma))
        return np.asarray((forced + (self.rank > 1) / (self.rank * (self.rank - 1.0)).clip(min=1)) / 2)

    @cached_property
    def _columns(self) -> Integers:
        return np.arange(len(self))

    def at(self, rows: Numbers, band: Integers) -> Numbers:
        return rows.take(band * len(self) + self._columns)


class Tempered:
    """Draws at some temperatures, on which any filters are then quick to try."""

    def __init__(self, drawn: Drawn, temperature: Numbers, flaws: Flaws) -> None:
        self._drawn, self._flaws = drawn, flaws
        edges = band_edges(drawn.vocabulary)
        self._sizes, self._middles = np.diff(edges).astype(np.float32)[:, None], (edges[:-1] + edges[1:] - 1) / 2
        self._temperature = np.hypot(temperature, np.float32(flaws.noise / _GUMBEL))
        weights = drawn.levels * (1 / self._temperature)
        np.exp(np.maximum(weights, -60, out=weights), out=weights)
        self._own = drawn.at(weights, drawn.band)
        weights *= self._sizes
        for band in range(1, len(weights)):  # Several times as fast as `cumsum`.
            weights[band] += weights[band - 1]
        self._running = weights

    @cached_property
    def _likelier(self) -> Numbers:
        """The mass before each band's middle token, which stands for the band."""
        likelier, wide = np.zeros_like(self._running), int((self._sizes == 1).argmin()) or len(self._sizes)
        likelier[1:] = self._running[:-1]
        likelier[wide:] += (self._running[wide:] - likelier[wide:]) * (0.5 - 0.5 / self._sizes[wide:])
        return likelier

    def log_chances(self, settings: Table, edge: Edge = BLURRED) -> Floats:
        drawn, strays = self._drawn, self._flaws.strays
        free = filtered = 1 / self._running[-1]
        if (settings[1:] != _OFF[1:]).any():
            kept = ((self.kept(settings, below), share) for below, share in edge)
            filtered = sum(share * (drawn.band < bands) / self.mass(bands) for bands, share in kept)
        return np.asarray(
            np.log(self._own * ((1 - _LEAK - strays) * filtered + _LEAK * free) + strays * drawn.as_stray)
        )

    def mass(self, bands: Integers) -> Numbers:
        """Of each draw's best so many bands, where its best token weighs 1."""
        return self._drawn.at(self._running, bands - 1)

    def kept(self, settings: Table, below: float = 0.0) -> Integers:
        """How many bands survive. vLLM applies `min_p`, then `top_k`, then `top_p`."""
        _, top_k, top_p, min_p = settings
        levels, shift = self._drawn.levels, np.float32(below * self._flaws.noise)
        bands = every = np.full(len(self._drawn), len(levels))
        if min_p.any():
            bands = _count(levels >= self._temperature * np.log(min_p.clip(min=1e-38)) - shift).clip(min=1)
            every = bands = np.where(min_p > 0, bands, every)
        if top_k.any():
            bands = np.where(top_k > 0, np.minimum(bands, self._middles.searchsorted(top_k)), bands)
        if (top_p < 1).any():
            odds = (1 - top_p) * np.exp((-_MASS_MOVES * shift / self._temperature).clip(-5, 5))
            nucleus = _count(self._likelier < top_p / (top_p + odds) * self.mass(bands))
            bands = np.where(top_p < 1, np.minimum(bands, nucleus), bands)
        if not shift or bands is every:
            return bands
        # Tokens near the last survivor may change places with it, or tie with it.
        level = self._drawn.at(levels, (bands - (shift > 0)).clip(max=len(levels) - 1))
        moved = _count(levels >= level - shift).clip(1, every)
        return np.where(bands < every, moved, bands)


class Sampling:
    """The same draws under any settings. A fit comes back to a temperature many times, so the last few are kept."""

    def __init__(self, drawn: Drawn, flaws: Flaws, remembered: int = 1) -> None:
        self.drawn, self.flaws, self._remembered = drawn, flaws, remembered
        self._tempered: dict[bytes, Tempered] = {}

    def under(self, settings: Table) -> Tempered:
        # `top_k` 1 is greedy at any temperature.
        temperature = np.where(settings[1] == 1, np.float32(0), settings[0])
        if (found := self._tempered.pop(key := temperature.tobytes(), None)) is None:
            if len(self._tempered) >= self._remembered:
                del self._tempered[next(iter(self._tempered))]
            found = Tempered(self.drawn, temperature, self.flaws)
        self._tempered[key] = found
        return found

    def log_chances(self, settings: Table, edge: Edge = BLURRED) -> Floats:
        unless_greedy = settings.copy()
        unless_greedy[1:, (settings[1] == 1) | (settings[0] == 0)] = _OFF[1:]
        return self.under(settings).log_chances(unless_greedy, edge)


Change = dict[str, Any]
"""Some fields of `Settings`."""


def changed(settings: Table, change: Change) -> Table:
    settings = settings.copy()
    for name, value in change.items():
        settings[Settings._fields.index(name)] = value
    return settings


def _count(flags: Mask) -> Integers:
    return np.asarray(flags.view(np.uint8).sum(0, dtype=np.uint16), np.int64)
