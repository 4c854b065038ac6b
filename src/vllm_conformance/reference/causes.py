"""Names the cause of a live finding: the explanation that covers its sequences, checked against the rest of the run.

The explanations are those of an audit. A cause never changes an outcome, or the key that a waiver matches.
"""

import heapq
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np

from vllm_conformance.checks.track import Track
from vllm_conformance.contract.expect import LikelyCause
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.reference import hints
from vllm_conformance.reference.explaining.explainer import OTHER_WEIGHTS, Blame, Explainer
from vllm_conformance.reference.scored import Scored
from vllm_conformance.reference.spectrum import Settings
from vllm_conformance.results.causes import Cause

MOST_TOKENS, MOST_SEQUENCES = 50_000, 200
"""Of those that fail, and again of the others. A cause shows in a sample, and a night has millions of tokens."""
_A_GOOD_PART, _NEARLY_ALL = 1 / 3, 0.9
"""Of the gap. Many live sequences are too short to show a shift or a setting, but any of them can show an offset."""
_VAGUE = ("offset", "late-positions", "other-weights")
"""Many faults look like these in one short sequence, so the run as a whole has to bear them out."""
_FEW, _MOST_KINDS = 64, 3
_SLIGHT = 0.08

MISROUTED = LikelyCause("routing", "routed_experts does not list the experts that served these tokens")


def likely_cause(failing: Sequence[Scored], everything: Sequence[Scored]) -> str | None:
    """`diagnose` as text, under the limits of a typical dense model."""
    found = diagnose(failing, everything, Tolerance.for_reference(0.0, "float32", False, {}))
    return found and found.text


def diagnose(failing: Sequence[Scored], everything: Sequence[Scored], tolerance: Tolerance) -> LikelyCause | None:
    """By the tokens that came. `failing` are among `everything`, the worst first. `None` if those show no fault."""
    worst, others = _first(failing), _first(random.Random(0).sample(everything, len(everything)))
    verdicts = _Verdicts([{id(each): each for each in (*worst, *others)}.values()], tolerance)
    if not verdicts.total:  # A slight gap may show only in all of the tokens.
        return hints.late_positions(failing, everything, tolerance)
    if verdicts.share("shifted") >= _A_GOOD_PART:
        return verdicts.told("shifted")
    slope = hints.slope(worst)
    # The alternatives measure a slight factor far better than a temperature fitted to the tokens that came. In a
    # processed mode, greedy requests make a large one look slight.
    if slope is None or abs(slope - 1) > _SLIGHT or any(each.job.sampler for each in worst):
        for each in (_Verdicts(_surveyed(failing, tolerance), tolerance), verdicts):
            if words := [word for word in each.words if word not in _VAGUE and each.share(word) >= _A_GOOD_PART]:
                return each.told(max(words, key=each.share))
    if hinted := hints.late_positions(failing, everything, tolerance) or hints.scale(slope):
        return hinted
    if verdicts.share("offset", alike=True) >= _NEARLY_ALL:
        return verdicts.told("offset")
    if verdicts.share("late-positions") > 1 / 2:
        return verdicts.told("late-positions")
    # All requests share the weights, so a gap in only some of them has another cause.
    if hints.most_are_off(others):
        encoding = hints.position_encoding(worst, everything, tolerance)
        return encoding or LikelyCause(OTHER_WEIGHTS.cause, OTHER_WEIGHTS.text)
    return LikelyCause(None, "nothing fits: only some sequences are off, and no setting or shift explains them")


def diagnose_alternatives(failing: Sequence[Scored], everything: Sequence[Scored], tolerance: Tolerance) -> LikelyCause:
    return diagnose(failing, everything, tolerance) or hints.alternatives([each.head(_FEW) for each in failing[:_FEW]])


def _first(sequences: Sequence[Scored]) -> list[Scored]:
    """The last one may end beyond `MOST_TOKENS`, since a fault may lie anywhere in it."""
    compared = list(islice((each for each in sequences if len(each.rows.filled)), MOST_SEQUENCES))
    return compared[: 1 + int(np.cumsum([len(each.rows) for each in compared]).searchsorted(MOST_TOKENS))]


def _surveyed(failing: Sequence[Scored], tolerance: Tolerance) -> list[list[Scored]]:
    """Settings can be tried only where the whole distribution is known, and each kind of request may have others."""
    alike: dict[Settings, list[Scored]] = defaultdict(list)
    for each in (each for each in failing if each.scores.spectrum):
        alike[Settings.of(each.source.request.params)].append(each.head(len(each.job.surveyed)))
    return heapq.nlargest(_MOST_KINDS, alike.values(), key=lambda kind: sum(_gap(each, tolerance) for each in kind))


def _gap(scored: Scored, tolerance: Tolerance) -> float:
    """A filler such as -9999 must not outweigh all the rest."""
    return float(np.fmin(scored.of_tokens().track.sizes, tolerance.token).sum())


class _Verdicts:
    """What the explainer says of some groups of sequences, weighed by the gap in each sequence."""

    def __init__(self, groups: Iterable[Iterable[Scored]], tolerance: Tolerance) -> None:
        self._members: dict[tuple[Cause | None, str], list[tuple[Scored, Blame]]] = defaultdict(list)
        self._gaps: dict[tuple[Cause | None, str], float] = defaultdict(float)
        for group in groups:
            sequences = [each for each in group if len(each.rows.filled)]
            for index, blame in Explainer().blame(sequences, tolerance).items():
                key = blame.explanation.cause, blame.explanation.text
                self._members[key].append((sequences[index], blame))
                self._gaps[key] += _gap(sequences[index], tolerance)
        self.total = sum(self._gaps.values())
        self.words = [word for word, _ in self._gaps if word]

    def share(self, word: Cause, alike: bool = False) -> float:
        """With `alike`, only of the commonest explanation that has this word."""
        gaps = [gap for (cause, _), gap in self._gaps.items() if cause == word]
        return (max(gaps) if alike else sum(gaps)) / self.total if any(gaps) else 0.0

    def told(self, word: Cause) -> LikelyCause:
        keys = sorted((key for key in self._gaps if key[0] == word), key=self._gaps.__getitem__, reverse=True)
        return LikelyCause(word, self._story(keys[0]) + "; other requests differ in other such ways" * (len(keys) > 1))

    def _story(self, key: tuple[Cause | None, str]) -> str:
        tracks, blames = zip(*((each.of_tokens().track, blame) for each, blame in self._members[key]), strict=True)
        lengths, evidence = list(map(len, tracks)), ""
        if places := [each.explanation.position for each in blames if each.explanation.position]:
            evidence = f", the earliest at position {min(places):,} of the context"
        elif all(each.left_over is not None for each in blames):
            before = np.abs(Track.joined(tracks).signed).mean()
            after = np.average([each.left_over for each in blames], weights=lengths)
            evidence = f", whose mean gap then falls from {before:.2g} to {after:.2g}"
        return f"{key[1]} ({sum(lengths):,} tokens{evidence})"
