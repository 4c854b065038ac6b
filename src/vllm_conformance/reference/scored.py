"""Sets the reference's scores beside the server's."""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from vllm_conformance.checks.closeness import Comparison
from vllm_conformance.checks.rows import Rows
from vllm_conformance.checks.track import Floats
from vllm_conformance.contract.tolerance import MOST_NOISE
from vllm_conformance.reference.jobs import Job, Scores
from vllm_conformance.reference.questions import Asked as Asked
from vllm_conformance.reference.questions import questions as questions
from vllm_conformance.wire.completion import Completion, Position, Reply
from vllm_conformance.wire.policy import Policy, Span

LONGEST_SEQUENCE = sys.maxsize
"""Release 0.1.0 had a limit, and this name for it."""

_NOISE_WEIGHT = 0.85
"""The limits leave room for other kernels' rounding. Noise needs less, since it was measured on the server itself."""


@dataclass(frozen=True)
class Scored:
    source: Completion | Reply
    positions: Sequence[Position]
    job: Job
    scores: Scores
    repeats: int = 0
    noise: float = 0.0
    """The server's, between two passes."""
    span: Span = field(default_factory=Span)
    """What should have generated it."""
    moment: int = 0
    """It goes up whenever the server is given other weights."""
    rivals: Mapping[Policy, "Scored"] = field(default_factory=dict)
    """The same tokens under the run's other checkpoints or adapters."""

    def comparison(self, rows: Sequence[Sequence[float]], replayed: bool = False) -> Comparison:
        wobble = self.scores.replayed_wobble if replayed else self.scores.wobble
        allowance = wobble and [each * self.scale for each in wobble]
        return Comparison(self.source, None, rows, self.repeats, allowance, places=self.job.places)

    def head(self, rows: int) -> "Scored":
        """Its first positions, without the replay and the rivals."""
        if rows >= len(self.job.ids):
            return self
        asked = Asked(self.source, self.positions, self.job).up_to(self.job.first_row + int(self.job.offsets[rows]))
        job, old = asked.job, self.scores
        scores = Scores(old.values[:rows], old.best[:rows], old.untempered[:rows], old.tempered[:rows])
        scores = replace(
            scores,
            wobble=old.wobble and old.wobble[:rows],
            rounded=old.rounded and old.rounded[:rows],
            spectrum=old.spectrum and old.spectrum[: len(job.surveyed)],
        )
        return replace(self, positions=asked.positions, job=job, scores=scores, rivals={})

    def of_tokens(self, replayed: bool = False) -> Comparison:
        return self._replayed_tokens if replayed else self._tokens

    def of_alternatives(self) -> Comparison:
        return replace(self.comparison(self.rows.tails()), healthy=self._healthy.tails())

    def differences(self, replayed: bool = False) -> list[list[float]]:
        """Server minus reference, at each position: first the token that came, then its alternatives."""
        return list(self._replayed_rows if replayed else self.rows)

    @cached_property
    def rows(self) -> Rows:
        """`differences()` in one array."""
        return self.minus(self.job.served, self.scores.values)

    @cached_property
    def rounding_sizes(self) -> Floats:
        """What rounding alone does to the tokens that came."""
        sizes = np.abs(self.minus(self.scores.rounded or [], self.scores.values).firsts)
        return np.asarray(sizes[np.isfinite(sizes)])

    @cached_property
    def _replayed_rows(self) -> Rows:
        return self.minus(self.job.served, self.scores.replayed)

    @cached_property
    def _healthy(self) -> Rows:
        return self.minus(self._with_noise(self.scores.rounded), self.scores.values)

    @cached_property
    def _tokens(self) -> Comparison:
        return replace(self.comparison(self.rows.heads()), healthy=self._healthy.heads())

    @cached_property
    def _replayed_tokens(self) -> Comparison:
        healthy = self.minus(self._with_noise(self.scores.replayed_rounded), self.scores.replayed)
        return replace(self.comparison(self._replayed_rows.heads(), replayed=True), healthy=healthy.heads())

    @property
    def scale(self) -> float:
        """A low temperature magnifies rounding along with everything else."""
        return min(1.0, self.job.temperature) if self.job.sampler else 1.0

    def _with_noise(self, rounded: Sequence[list[float]] | None) -> Rows:
        """The scores of a server that is transformers in this one's precision, with this one's noise."""
        rows = Rows.of(rounded or [])
        if not (rows and self.noise):
            return rows
        spread = _NOISE_WEIGHT * min(self.noise, MOST_NOISE) / math.sqrt(2) / self.scale
        # A token that holds nearly all the mass hardly moves.
        exposure = 1.0 if self.job.logits else np.minimum(math.sqrt(2) * -np.expm1(rows.flat.clip(max=0)), 1.0)
        draws = np.random.default_rng(abs(hash((*self.job.tokens, self.job.first_row, self.job.ids[-1][0]))))
        return rows.holding(rows.flat + spread * exposure * draws.standard_normal(len(rows.flat)))

    def minus(self, scores: Sequence[list[float]], references: Sequence[list[float]] | None) -> Rows:
        if not (scores and references):
            return Rows.of([])
        served, reference = Rows.of(scores), Rows.of(references)
        differences = served.flat - reference.flat
        if not self.job.compares_shares:
            return served.holding(differences * self.scale)
        # Noise decides where a filter cuts, and so how much the survivors are scaled up: compare their shares.
        with np.errstate(invalid="ignore"):  # float16 can overflow
            shift = served.spread(served.reduced(np.logaddexp) - reference.reduced(np.logaddexp))
        return served.holding((differences - shift) * self.scale).only(served.lengths > 1)


def with_scores(asked: Iterable[Asked], scores: Iterable[Scores], noise: float = 0.0) -> Iterator[Scored]:
    seen: set[int] = set()
    for each, found in zip(asked, scores, strict=True):
        job = replace(each.job, surveyed=found.surveyed) if found.surveyed else each.job
        context, repeats = hash((type(each.source), *job.tokens[: job.first_row + 1])), 0
        for token in Rows.of(job.ids, int).firsts.tolist():
            context = hash((context, token))
            repeats += context in seen
            seen.add(context)
        yield Scored(each.source, each.positions, job, found, repeats, noise)
