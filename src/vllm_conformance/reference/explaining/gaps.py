"""The tokens of many sequences as columns, and how well some differences fit a healthy server."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from vllm_conformance.checks.closeness import pooled_rulings, rule_on_bias, rule_on_mean, sequence_rulings
from vllm_conformance.checks.rows import Rows
from vllm_conformance.checks.track import Floats, Integers, Mask, Track
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.reference.scored import Scored
from vllm_conformance.reference.spectrum import Settings, Spectrum, band_edges

WIDER = (2.0, 4.0, 10.0, 30.0)
"""How many times a healthy difference the faulty ones may be."""
_A_RUN = 20.0
"""In log likelihood. It takes five tokens that are each off by thirty times the usual, or many that are off by less."""
_HUGE, _STEADY = 3, 10
_LEAST_EXPOSURE = 0.05
_CALMEST = 0.3
_FEWEST_FOR_TYPICAL = 6
_LEAST_SPREAD = 0.004
_NARROW = 0.25
"""The mass of a token and all that are likelier. For free draws its median is a half or more."""
_TRUST = 0.6
"""The errors of one sequence are not independent, so each token counts for less than a whole piece of evidence."""


class Gaps:
    """Each column has an entry for each token that came and was compared."""

    def __init__(self, sequences: Sequence[Scored], tolerance: Tolerance) -> None:
        self.sequences = sequences
        self.comparisons = [each.of_tokens() for each in sequences]
        self.track = Track.joined([each.track for each in self.comparisons])
        self.tolerance = tolerance.fitted(self.track.healthy_sizes)
        self.lengths = np.array([len(each.track) for each in self.comparisons], np.int64)
        self.bounds = np.concatenate([[0], self.lengths.cumsum()])
        self.owners = np.repeat(np.arange(len(sequences)), self.lengths)

    def __len__(self) -> int:
        return len(self.sequences)

    def column(self, of_rows: Callable[[Scored], Sequence[float] | Floats]) -> Floats:
        """From one number for each of a job's rows."""
        return np.concatenate([np.asarray(of_rows(each), float)[each.rows.filled] for each in self.sequences])

    def of(self, index: int) -> slice:
        return slice(self.bounds[index], self.bounds[index + 1])

    def sums(self, values: Floats | Mask) -> Floats:
        """For each sequence. NaN counts as 0."""
        return np.bincount(self.owners, np.nan_to_num(np.asarray(values, float)), len(self)).astype(float)

    @cached_property
    def served(self) -> Floats:
        return self.column(lambda each: Rows.of(each.job.served).firsts)

    @cached_property
    def scale(self) -> Floats:
        """What a difference is multiplied by, since a low temperature magnifies rounding."""
        return np.array([each.scale for each in self.sequences])[self.owners]

    @cached_property
    def errors(self) -> Floats:
        """Served minus reference, less what the reference's own wobble explains."""
        return np.copysign(self.track.sizes, self.track.signed)

    @cached_property
    def wobble(self) -> Floats:
        """How far rounding noise moved the reference itself; NaN where that was not measured."""
        return self.column(lambda each: each.scores.wobble or np.full(len(each.rows), np.nan)) * self.scale

    def without_needless_wobble(self) -> "Gaps":
        """Wobble excuses the rare sequence that sits on an edge. Where the typical one is off, it would only hide the
        gap, and in a small file every sequence has been given it."""
        if len(self) < _FEWEST_FOR_TYPICAL or np.isnan(self.wobble).all():
            return self
        sizes = np.minimum(np.abs(self.track.signed), self.tolerance.token)
        if np.median(self.sums(sizes) / self.lengths) <= self.tolerance.mean:
            return self
        plain = [replace(each, scores=replace(each.scores, wobble=None)) for each in self.sequences]
        return Gaps(plain, self.tolerance)

    def beyond_wobble(self, differences: Floats) -> Floats:
        return np.asarray(np.copysign((np.abs(differences) - np.nan_to_num(self.wobble)).clip(min=0), differences))

    @cached_property
    def exposure(self) -> Floats:
        """A token that holds nearly all the mass hardly moves."""
        as_logits = np.array([each.job.logits for each in self.sequences])[self.owners] | (self.served > 0)
        return np.where(as_logits, 1.0, (math.sqrt(2) * -np.expm1(self.served.clip(max=0))).clip(_LEAST_EXPOSURE, 1))

    @cached_property
    def spread(self) -> Floats:
        """The size of a healthy difference. A sequence on which rounding does more than on the others gets its own."""
        exposed = self.sums(self.exposure * ~np.isnan(self.track.explained))
        healthy = self.sums(self.track.explained)
        usual = max(healthy.sum() / max(exposed.sum(), 1), _LEAST_SPREAD)
        return np.asarray(np.maximum(healthy / exposed.clip(min=1), usual)[self.owners] * self.exposure)

    @cached_property
    def weights(self) -> Floats:
        """An output that loops meets the same rounding again, so a pair of tokens counts once in a sequence."""
        ids = self.column(lambda each: Rows.of(each.job.ids, int).firsts).astype(np.int64)
        _, firsts = np.unique((self.owners << 42) + (np.roll(ids, 1) << 21) + ids, return_index=True)
        return np.asarray(_TRUST * np.bincount(firsts, minlength=len(ids)))

    def cost(self, differences: Floats, wider: float = 1.0, at: Integers | slice = slice(None)) -> Floats:
        """Minus their log likelihood on a healthy server, or on one whose errors are `wider`. The tails are heavy
        (Student's t with three degrees of freedom), so that a few outliers decide nothing."""
        costs = 2 * np.log1p((differences / (wider * self.spread[at])) ** 2 / 3) + math.log(wider)
        return np.asarray(self.weights[at] * costs)

    def calm(self, left_over: Iterable[Floats]) -> float:
        """The share of `spread` that these sequences need, each under the account that suits it best. It is less than
        1 on a server with less noise than is excused, where a smaller difference tells two accounts apart."""
        ratios = [
            np.where((room := self.sums(self.spread * ~np.isnan(each))) > 0, self.sums(np.abs(each)), np.inf)
            / room.clip(1e-9)
            for each in (self.track.signed, *left_over)
        ]
        return float(np.clip(np.quantile(np.min(ratios, axis=0), 0.75), _CALMEST, 1))

    def fit(self, differences: Floats) -> Mask:
        """For each sequence, whether they stay within its limit. NaN is unknown, and one that is all NaN does not."""
        counts, limits = self.sums(~np.isnan(differences)), self.tolerance
        total = self.sums(np.minimum(np.abs(self.beyond_wobble(differences)), limits.token))
        return (counts > 0) & (total <= limits.sequence * counts + limits.token * np.minimum(counts / 4, 1))

    def hold_together(self, differences: Floats, limits: Tolerance) -> bool:
        """Whether the mean and the bias of these differences, pooled, are within the limits."""
        sizes = np.minimum(np.abs(differences), self.tolerance.token)
        rulings = rule_on_mean(sizes, limits), rule_on_bias([np.copysign(sizes, differences).tolist()], limits)
        return all(each.holds for each in rulings if each)

    def failing(self, among: Mask) -> Mask:
        """By the rules for one sequence, or for a fault too brief for those."""
        indexes, failing = np.flatnonzero(among), np.zeros(len(self), bool)
        rulings = sequence_rulings([self.comparisons[index] for index in indexes], self.tolerance)
        failing[[indexes[place] for place, ruling in rulings.items() if not ruling.holds]] = True
        return failing | (among & self._briefly_off)

    @cached_property
    def gains(self) -> Floats:
        """A row for each of `WIDER`: the log of how much likelier each token is if it is off by so much."""
        healthy = self.cost(self.errors)
        return np.stack([healthy - self.cost(self.errors, wider) for wider in WIDER])

    @cached_property
    def _briefly_off(self) -> Mask:
        """The limits for a sequence leave room for a few outliers. They are none if they come in a run, or if one is
        huge where the reference was seen to be steady."""
        off, limits, gains = np.zeros(len(self), bool), self.tolerance, self.gains[1:]
        for index in np.flatnonzero(self.sums(gains.max(0).clip(min=0)) > _A_RUN).tolist():
            sums = np.pad(gains[:, self.of(index)].cumsum(1), ((0, 0), (1, 0)))
            rises = sums - np.minimum.accumulate(sums, 1)
            row, end = np.unravel_index(rises.argmax(), rises.shape)
            run = self.track.sizes[self.of(index)][sums[row, : end + 1].argmin() : end]
            off[index] = rises.max() > _A_RUN and np.minimum(run, limits.token).mean() > limits.sequence
        if limits.single_tokens_count:
            off |= self.sums(self.track.sizes > np.maximum(_HUGE * limits.token, _STEADY * self.wobble)) > 0
        return off

    def failing_pool(self, among: Mask) -> Mask:
        """The members of the pool that is furthest over its limit; none if all hold."""
        indexes = np.flatnonzero(among)
        rulings = pooled_rulings([self.comparisons[index] for index in indexes], self.tolerance)
        for ruling, places in sorted((each for each in rulings if not each[0].holds), key=lambda each: -each[0].share):
            pool = np.isin(np.arange(len(self)), indexes[places])
            if not (ruling.limit == "bias" and self.are_raised_by_noise(pool[self.owners])):
                return pool
        return np.zeros(len(self), bool)

    def are_raised_by_noise(self, these: Mask) -> bool:
        """Of some tokens. Where logits lie close together, greedy decoding or a narrow filter takes those that noise
        has raised. Their logprobs are then a little too high, as they would be after a wide filter."""
        tokens, spectrum = self.surveyed
        if not (spectrum and len(own := spectrum[these[tokens]])):
            return False
        weights, bias = own.kept(Settings()), self.track.signed[these].mean()
        mass = (weights * (band_edges(own.vocabulary)[1:] <= own.rank[:, None])).sum(1) / weights.sum(1)
        return bool(0 < bias < self.tolerance.sequence and np.median(mass) < _NARROW)

    @cached_property
    def rounding(self) -> Tolerance:
        """The limits for a server that has no noise."""
        return self.tolerance.fitted(np.concatenate([each.rounding_sizes for each in self.sequences]))

    @cached_property
    def surveyed(self) -> tuple[Integers, Spectrum | None]:
        """The tokens whose whole distribution is known, and that. Penalties and biases are not in it."""
        tokens, parts = [np.empty(0, np.int64)], []
        for first, each in zip(self.bounds, self.sequences, strict=False):
            if (spectrum := each.scores.spectrum) and not each.job.is_edited:
                rows = np.array(each.job.surveyed)
                compared = np.isin(rows, each.rows.filled)
                tokens.append(first + each.rows.filled.searchsorted(rows[compared]))
                parts.append(spectrum[compared])
        return np.concatenate(tokens), Spectrum.joined(parts) if parts else None


def shares(evidence: Floats) -> Floats:
    """`evidence` has a row for each sequence, with its log likelihood under each of some accounts. This gives each
    account's probability for each sequence, where an account that many sequences need is likelier for the others."""
    likelihoods = np.exp(evidence - evidence.max(1, keepdims=True))
    found: Floats = likelihoods / likelihoods.sum(1, keepdims=True)
    for _ in range(30):
        found = likelihoods * (found.sum(0) - found + 0.5).clip(min=1e-9)  # A sequence is no witness for itself.
        found /= found.sum(1, keepdims=True)
    return found
