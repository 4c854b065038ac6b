"""Says which sequences are at fault, and why."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from vllm_conformance.checks.track import Floats, Mask
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.reference.explaining import guesses
from vllm_conformance.reference.explaining.gaps import WIDER, Gaps, shares
from vllm_conformance.reference.explaining.guesses import Explanation, Guess
from vllm_conformance.reference.explaining.parts import in_parts
from vllm_conformance.reference.explaining.settings_fit import best_settings, is_promising
from vllm_conformance.reference.explaining.shapes import Shape, looks_penalised, shapes
from vllm_conformance.reference.scored import Scored
from vllm_conformance.reference.spectrum import Settings

_SURE = 0.9
_CONVINCING = 25.0
"""The log likelihood ratio that a guess must reach over all its sequences."""
_ENOUGH_FOR_ONE_THAT_FAILS = 10.0
_LEAVES_AT_MOST = 0.8
"""Of the gap."""
_SAME = 1e-3
_TOKENS_TO_FIT = 600
_MOST_FITS = 6
_FEWEST_TOKENS = 4
_MOST_REMEMBERED = 8

LATE = "gap that begins at some position"
OTHER_WEIGHTS = Explanation(
    "other-weights",
    "gap at all positions",
    "the logprobs are off at all positions and no setting or shift explains it, which points to other weights, or "
    "another revision or quantisation of them",
)
NO_CHECKPOINT = Explanation(
    None,
    OTHER_WEIGHTS.subject,
    "nothing fits: the logprobs are off at all positions under every checkpoint given, and no setting or shift "
    "explains it",
)
_PENALTY = Explanation(
    "hidden-penalty",
    "hidden penalty",
    "a penalty that was not stated is in the logprobs: only tokens that came before have lost probability",
)
_BY_SHAPE = {
    Shape.LATE: Explanation("late-positions", LATE, "the logprobs are right at first, and off from some position on"),
    Shape.STRETCH: Explanation(
        "late-positions", LATE, "the logprobs are off in one stretch, and right before and after it"
    ),
    Shape.EARLY: Explanation(
        "other-weights",
        "gap that ends at some position",
        "the logprobs are off at first and right from some position on, as when the rollout began under other weights",
    ),
    Shape.SCATTERED: Explanation(
        None, "gap at single tokens", "nothing fits: some scattered tokens are far off, and the others are right"
    ),
}


@dataclass(frozen=True)
class Blame:
    explanation: Explanation
    left_over: float | None = None
    """The mean difference that the explanation leaves, if it says what the logprobs would be."""


class Explainer:
    """It remembers the settings that it has found, so that a long file's batches get the same words."""

    def __init__(self, due: str = "the model") -> None:
        """`due` names the weights that should have generated the tokens."""
        self._due = due
        self._found: list[Guess] = []

    def blame(self, sequences: Sequence[Scored], tolerance: Tolerance) -> dict[int, Blame]:
        """By index. Each sequence must have a token that was compared.

        A guess that fits is named even where noise could excuse the gap, since noise would not have that pattern."""
        if not sequences:
            return {}
        gaps, blamed = Gaps(sequences, tolerance).without_needless_wobble(), dict[int, Blame]()
        everyone = np.ones(len(gaps), bool)
        failing, rivals = gaps.failing(everyone), list(guesses.rivals(gaps))
        only_rounds = not failing.any() and gaps.hold_together(gaps.errors, gaps.rounding)
        if only_rounds and not rivals and not gaps.failing_pool(everyone).any():
            return {}

        def others() -> Mask:
            return ~np.isin(np.arange(len(gaps)), list(blamed))

        piecewise = {guess: guess.left_over(gaps) for guess in (*rivals, *guesses.shifts())}
        calm = gaps.calm(piecewise.values())
        for index in np.flatnonzero(everyone if rivals else failing).tolist():
            if explanation := in_parts(gaps, index, piecewise, self._due, calm):
                blamed[index] = Blame(explanation)
        whole = piecewise | {
            guess: guess.left_over(gaps) for guess in (*guesses.modes(), guesses.zeros(), *self._found)
        }
        blamed |= _best_of(whole, gaps, others(), failing)
        # A penalty raises the other tokens as a filter does, so a filter would fit it in part.
        penalised = looks_penalised(gaps, np.flatnonzero(others()).tolist())
        for suspects in () if penalised else _suspects(gaps, failing, others):
            used, found = _fit_and_try(gaps, suspects, others(), failing)
            # The suspects were picked for their large gaps, which pulls the fit their way.
            if found.keys() - set(np.flatnonzero(suspects).tolist()):
                again = _fit_and_try(gaps, np.isin(np.arange(len(gaps)), list(found)), others(), failing)
                used, found = again if again[1] else (used, found)
            blamed |= found
            self._found = [*self._found, *used][-_MOST_REMEMBERED:]
        unexplained = list(shapes(gaps, others()))
        penalised = penalised or looks_penalised(gaps, [index for index, *_ in unexplained])
        for index, shape, position in unexplained:
            explanation = _BY_SHAPE.get(shape, NO_CHECKPOINT if rivals else OTHER_WEIGHTS)
            blamed[index] = Blame(_PENALTY if penalised else replace(explanation, position=position))
        return blamed


def _fit_and_try(gaps: Gaps, suspects: Mask, among: Mask, failing: Mask) -> tuple[list[Guess], dict[int, Blame]]:
    fitted = {guess: guess.left_over(gaps) for guess in _fitted(gaps, suspects, any(suspects & failing))}
    found = _best_of(fitted, gaps, among & ~_merely_wider(fitted, gaps, among), failing)
    used = {each.explanation for each in found.values()}
    return [guess for guess in fitted if guess.explanation in used], found


def _merely_wider(fitted: dict[Guess, Floats], gaps: Gaps, among: Mask) -> Mask:
    """Those whose differences are likelier to be just large than to follow one of the guesses. Among many sequences
    from other weights, some settings bring a few of them nearer by chance."""
    wider = np.zeros(len(gaps), bool)
    if not among.any():
        return wider
    stated = gaps.cost(gaps.track.signed)
    gains = np.stack([stated - gaps.cost(gaps.track.signed, each) for each in WIDER])
    best = np.argmax([gaps.sums(each) for each in gains], axis=0)
    unguessed = gains[best[gaps.owners], np.arange(len(stated))]
    guessed = (np.where(np.isnan(each), unguessed, stated - gaps.cost(each)) for each in fitted.values())
    table = np.column_stack([gaps.sums(unguessed), np.zeros(len(gaps)), *map(gaps.sums, guessed)])
    wider[among] = shares(table[among])[:, 0] > 0.5
    return wider


def _best_of(left_over: dict[Guess, Floats], gaps: Gaps, among: Mask, failing: Mask) -> dict[int, Blame]:
    """Each sequence goes to the guess that fits it best, if that guess convinces over all that go to it."""
    if not (left_over and among.any()):
        return {}
    calm = gaps.calm(left_over.values())
    stated, evidence = gaps.cost(gaps.track.signed, calm), [np.zeros(len(gaps))]
    for nth, differences in enumerate(left_over.values()):
        is_another = gaps.sums(np.abs(differences - gaps.track.signed) > _SAME) > 0
        # Of guesses that say the same, the first is the simplest.
        is_new = [gaps.sums(np.abs(differences - earlier) > _SAME) > 0 for earlier in list(left_over.values())[:nth]]
        known = [gaps.sums(~np.isnan(earlier)) > 0 for earlier in list(left_over.values())[:nth]]
        is_another &= np.all([new | ~seen for new, seen in zip(is_new, known, strict=True)], axis=0)
        gains = gaps.sums(stated - gaps.cost(differences, calm))
        evidence.append(np.where(is_another & gaps.fit(differences), gains, -np.inf))
    table = np.column_stack(evidence)
    found = np.zeros_like(table)
    found[among] = shares(table[among])
    picks, blamed = np.where(among & (found[:, 0] < 1 - _SURE), found[:, 1:].argmax(1) + 1, 0), dict[int, Blame]()
    for column, (guess, differences) in enumerate(left_over.items(), 1):
        members = picks == column
        if _convinces(guess, differences, gaps, members, table[members, column].sum(), failing):
            means = gaps.sums(np.abs(differences)) / gaps.sums(~np.isnan(differences)).clip(min=1)
            explanation = guesses.told(guess, gaps, members)
            blamed |= {index: Blame(explanation, means[index]) for index in np.flatnonzero(members).tolist()}
    return blamed


def _convinces(guess: Guess, differences: Floats, gaps: Gaps, members: Mask, evidence: float, failing: Mask) -> bool:
    tokens = members[gaps.owners] & ~np.isnan(differences)
    before, after = gaps.track.signed[tokens], differences[tokens]
    fails = (members & failing).any()
    if tokens.sum() < _FEWEST_TOKENS or evidence < (_ENOUGH_FOR_ONE_THAT_FAILS if fails else _CONVINCING):
        return False
    if not gaps.hold_together(gaps.beyond_wobble(differences)[tokens], gaps.tolerance):
        return False
    # On a few tokens the pooled limits are very wide, and the certain tokens of a loop fit any guess.
    if np.median(np.abs(after[gaps.weights[tokens] > 0])) > gaps.tolerance.sequence:
        return False
    if guess.explanation.subject == guesses.OTHER_CHECKPOINT:  # Nothing was fitted, so it only has to be nearer.
        return True
    beyond_rounding = fails or not gaps.hold_together(gaps.errors[tokens], gaps.rounding)
    # A router's near-tie moves a token by much under any account, so large differences count little.
    was, left = (np.sqrt(np.abs(each)).mean() ** 2 for each in (before, after))
    return beyond_rounding and bool(left < _LEAVES_AT_MOST * was)


def _suspects(gaps: Gaps, failing: Mask, others: Callable[[], Mask]) -> Iterator[Mask]:
    """Those to fit settings to: all that fail, the rest's worst quarter, all the rest, then the worst one by one."""
    if (failing & others()).any():
        yield failing & others()
    worst_first, tried = np.argsort(-gaps.sums(gaps.cost(gaps.track.signed)) / gaps.sums(gaps.weights)), 0
    for share in (0.25, 1.0):
        rest = worst_first[(~failing & others())[worst_first]]
        suspects = np.isin(np.arange(len(gaps)), rest[: math.ceil(share * len(rest))])
        if not gaps.hold_together(gaps.errors[suspects[gaps.owners]], gaps.rounding):
            yield suspects
    for index in worst_first[failing[worst_first]] if failing.sum() > 1 else ():
        if others()[index] and tried < _MOST_FITS:
            yield np.arange(len(gaps)) == index
            tried += others()[index]


def _fitted(gaps: Gaps, suspects: Mask, fails: bool) -> Iterator[Guess]:
    theirs = suspects[gaps.owners]
    if not fails and gaps.are_raised_by_noise(theirs):
        return
    yield guesses.offset(round(float(np.median((gaps.track.signed / gaps.scale)[theirs])), 2))
    tokens, spectrum = gaps.surveyed
    asked = [Settings.of(each.source.request.params) for each in gaps.sequences]
    usual = _commonest(asked[index] for index in np.flatnonzero(suspects))
    rows = np.flatnonzero((theirs & np.array([each == usual for each in asked])[gaps.owners])[tokens])
    if not (spectrum and len(rows)):
        return
    rows = rows[:: -(-len(rows) // _TOKENS_TO_FIT)]
    at, sample = tokens[rows], spectrum[rows]

    def cost(settings: Settings) -> float:
        differences = (gaps.served[at] - sample.logprobs(settings)) * gaps.scale[at]
        return float(gaps.cost(differences, at=at).sum())

    if (fails or is_promising(cost, usual)) and (found := best_settings(cost, usual)) != usual:
        yield guesses.sampler(found, usual)


def _commonest(settings: Iterable[Settings]) -> Settings:
    return Counter(settings).most_common(1)[0][0]
