"""The draws of some rollouts side by side, and which of them are independent evidence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from vllm_conformance.auditing.draws.chances import Drawn, Flaws, Table, Tempered
from vllm_conformance.checks.track import Floats, Integers, Mask
from vllm_conformance.reference.spectrum import Settings, Spectrum

_FEWEST_TOKENS = 4
"""In a shorter rollout, a reward that keeps only the right answers looks just like a filter."""
_LOWEST = -1e4
_IMPROBABLE = -3.0
_NEARLY_ALL = 0.9
_TOO_OFTEN = 25.0
"""In log likelihood: how much more often than the model allows a token must come, to count as forced."""


@dataclass(slots=True)
class Sample:
    """One rollout's draws."""

    nth: int
    stated: Settings
    """Its temperature is 0 if it is greedy."""
    states_temperature: bool
    output: Integers
    """Every token after the prompt."""
    prompt: int
    """A hash of it."""
    places: Integers
    """Of the draws, in `output`."""
    spectrum: Spectrum
    gaps: Floats
    """How far each draw's logprob is from the reference's."""
    trained: int
    """How many tokens the draws were picked from."""

    def __post_init__(self) -> None:
        # A window's worth waits in memory. Beside the best logit, half the precision is enough.
        levels = (self.spectrum.levels - self.spectrum.levels[:, :1]).clip(min=_LOWEST).astype(np.float16)
        self.spectrum = replace(self.spectrum, levels=levels, own=self.spectrum.own - self.spectrum.levels[:, 0])


@dataclass(frozen=True, eq=False)
class Window:
    drawn: Drawn
    owners: Integers
    """For each draw, the index of its rollout."""
    counts: Mask
    """For each draw, whether it is evidence. The others only say which rollouts share a fault."""
    clumping: float
    """How many draws are worth one independent draw. Rollouts that share a seed favour the same tokens."""
    nths: Integers
    """This and those below have an entry for each rollout."""
    stated: Table
    states_temperature: Mask

    @staticmethod
    def of(samples: Sequence[Sample]) -> "Window":
        spectrum = Spectrum.joined([each.spectrum for each in samples])
        drawn = Drawn(np.ascontiguousarray(spectrum.levels.T, np.float32), spectrum.rank, spectrum.vocabulary)
        del spectrum
        owners = np.repeat(np.arange(len(samples)), [len(each.places) for each in samples])
        stated = np.array([each.stated for each in samples], np.float32).T
        trained = np.array([each.trained for each in samples])

        lengths = np.array([len(each.output) for each in samples])
        output, starts = np.concatenate([each.output for each in samples]), lengths.cumsum() - lengths
        places = np.concatenate([each.places for each in samples])
        at = starts[owners] + places
        tokens, previous = output[at], np.where(places > 0, output[at - 1], -1)
        # A context that recurs may come with the same seed, so only its first draw counts.
        steps = _scrambled((output << 32) + np.arange(len(output)) - starts.repeat(lengths))
        before = steps.cumsum() - steps
        contexts = np.array([each.prompt for each in samples])[owners] + before[at] - before[starts][owners]
        counts = np.zeros(len(at), bool)
        counts[np.unique(contexts, return_index=True)[1]] = True
        counts &= ((trained >= _FEWEST_TOKENS) | (stated[0] == 0))[owners]

        plain = np.array(Settings(), np.float32)[:, None]
        chances = Tempered(drawn, stated[0, owners].clip(min=1), Flaws(0.0, 0.0)).log_chances(plain)
        surprises = np.where(drawn.rank > 1, -chances, 0.0)
        # A shared seed also puts one token at one place, but in fewer rollouts than a template does.
        free = ~_forced(places, tokens, surprises, counts, _NEARLY_ALL)
        rare = counts & free & (chances < _IMPROBABLE)
        for situations in np.zeros_like(places), previous + 1, lengths[owners] - places:
            free &= ~_forced(situations, tokens, surprises, counts)
        window = Window(
            drawn,
            owners,
            counts,
            min(_clumping(places[rare], tokens[rare]), len(samples)),
            np.array([each.nth for each in samples]),
            stated,
            np.array([each.states_temperature for each in samples]),
        )
        return window.with_draws(free)

    def __len__(self) -> int:
        return len(self.nths)

    def with_draws(self, these: Mask) -> "Window":
        """The rollouts keep their indexes."""
        if these.all():
            return self
        return replace(self, drawn=self.drawn[these], owners=self.owners[these], counts=self.counts[these])

    def evidence_of(self, rollouts: Mask) -> "Window":
        return self.with_draws(rollouts[self.owners] & self.counts)

    def for_draws(self, settings: Table) -> Table:
        return settings.take(self.owners, axis=1)

    def sums(self, values: NDArray[np.floating] | Mask) -> Floats:
        """For each rollout."""
        return np.asarray(np.bincount(self.owners, values, len(self)), float)

    def evidence(self, gains: Floats) -> Floats:
        """For each rollout, the log likelihood ratio of its independent draws."""
        return self.sums(gains * self.counts) / self.clumping

    @cached_property
    def sizes(self) -> Floats:
        """How many of each rollout's draws count."""
        return self.sums(self.counts)


def _scrambled(values: Integers) -> Integers:
    values = values * 0x5851F42D4C957F2D
    return np.asarray((values ^ (values >> 29)) * 0x2545F4914F6CDD1D)


def _forced(situations: Integers, tokens: Integers, surprises: Floats, counts: Mask, least: float = 0.0) -> Mask:
    """Tokens that come in one situation far more often than the model would pick them there, as a template's do."""
    pairs, pair = np.unique((situations << 32) + tokens, return_inverse=True)
    times = np.bincount(pair, counts, len(pairs)).clip(min=1)
    frequency = times / np.bincount(situations, counts)[pairs >> 32].clip(min=1)
    excess = np.bincount(pair, surprises * counts, len(pairs)) + times * (np.log(frequency) + _IMPROBABLE)
    return np.asarray(((times >= max(4, counts.sum() / 1000)) & (excess > _TOO_OFTEN) & (frequency > least))[pair])


def _clumping(places: Integers, tokens: Integers) -> float:
    """How many rollouts draw an improbable token at one place, beyond the number that draw it one place later.

    It is squared, since the rarest tokens come in the largest clumps, and those may be missing altogether.
    """
    pairs, times = np.unique((tokens << 32) + places, return_counts=True)
    by_chance = (times[:-1] * times[1:])[np.diff(pairs) == 1].sum()
    return float(1 + max((times * (times - 1)).sum() - by_chance, 0) / max(len(tokens), 1)) ** 2
