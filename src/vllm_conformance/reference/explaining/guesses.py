"""Explanations that say what each logprob would then be."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from vllm_conformance.checks.track import Floats, Mask
from vllm_conformance.reference.explaining.gaps import Gaps
from vllm_conformance.reference.scored import Scored
from vllm_conformance.reference.spectrum import Settings, band_edges
from vllm_conformance.results.causes import Cause
from vllm_conformance.wire.policy import Policy

_FEWEST_BEYOND, _SHARE_BEYOND = 3, 0.005
_SHIFTS = (1, -1, 2, -2, 3, -3)


@dataclass(frozen=True)
class Explanation:
    cause: Cause | None
    subject: str
    """The kind of fault. It names the finding in waivers, so it holds no figures."""
    text: str
    """A sentence, with neither capital nor full stop."""
    position: int | None = None
    """Where in this sequence's context it begins or ends, if it does not hold throughout."""
    fits: tuple[tuple[str, int, int], ...] = ()
    """Each stretch of this sequence: what it fits, and its first and last position."""


@dataclass(frozen=True)
class Guess:
    explanation: Explanation
    left_over: Callable[[Gaps], Floats]
    """The differences that would remain. NaN where it says nothing."""
    name: str = ""
    """If it may also hold for only a part of a sequence: what such a part is said to fit."""
    temperature: float | None = None
    """That of the logprobs, unless it is each request's own."""


MODE, OTHER_CHECKPOINT, SHIFT = "logprobs mode or temperature", "logprobs of another checkpoint", "shifted logprobs"


def shifts() -> Iterator[Guess]:
    def left_over(by: int, gaps: Gaps) -> Floats:
        reference = gaps.served - gaps.track.signed / gaps.scale
        places = np.arange(len(reference)) - gaps.bounds[gaps.owners] - by
        inside = (places >= 0) & (places < gaps.lengths[gaps.owners])
        return np.where(inside, (gaps.served - np.roll(reference, by)) * gaps.scale, np.nan)

    for by in _SHIFTS:
        amount = f"{'one position' if abs(by) == 1 else f'{abs(by)} positions'}, {'late' if by > 0 else 'early'}"
        owner = "an earlier" if by > 0 else "a later"
        text = f"the logprobs are shifted by {amount}: each belongs to {owner} token"
        yield Guess(Explanation("shifted", SHIFT, text), partial(left_over, by), f"a shift by {amount}")


def rivals(gaps: Gaps) -> Iterator[Guess]:
    def left_over(policy: Policy, gaps: Gaps) -> Floats:
        def of_rows(each: Scored) -> Floats:
            differences = np.full(len(each.rows), np.nan)
            if rival := each.rivals.get(policy):
                differences[rival.rows.filled] = rival.rows.firsts
            return differences

        return gaps.column(of_rows)

    for policy in dict.fromkeys(policy for each in gaps.sequences for policy in each.rivals):
        text = f"the logprobs come from other weights: they fit {policy.weights}"
        yield Guess(Explanation("other-weights", OTHER_CHECKPOINT, text), partial(left_over, policy), policy.weights)


def modes() -> Iterator[Guess]:
    """The other three of vLLM's four, at the settings that were asked for."""

    def raw(gaps: Gaps) -> Floats:
        return gaps.served - gaps.column(lambda each: each.scores.untempered)

    def tempered(gaps: Gaps) -> Floats:
        scale = np.array([min(each.job.temperature, 1) for each in gaps.sequences])[gaps.owners]
        return np.asarray((gaps.served - gaps.column(lambda each: each.scores.tempered)) * scale)

    def logits(processed: bool, gaps: Gaps) -> Floats:
        (tokens, spectrum), differences = gaps.surveyed, np.full(len(gaps.served), np.nan)
        if spectrum:
            temperature = np.array([each.job.temperature**processed for each in gaps.sequences])[gaps.owners[tokens]]
            differences[tokens] = (gaps.served[tokens] - spectrum.own / temperature) * np.minimum(temperature, 1)
        return differences

    def as_asked(gaps: Gaps) -> Floats:
        asked = [Settings.of(each.source.request.params) for each in gaps.sequences]
        differences = tempered(gaps)
        for settings in {each for each in asked if each != each.unfiltered}:
            theirs = np.array([each == settings for each in asked])[gaps.owners]
            differences[theirs] = after(settings, gaps)[theirs]
        return differences

    texts: dict[str, Callable[[Gaps], Floats]] = {
        "the request's temperature is not applied to the logprobs, nor are its filters: they are raw_logprobs": raw,
        "the request's temperature is applied to the logprobs, like its filters: they are processed_logprobs": as_asked,
        "the request's temperature is applied to the logprobs, but its filters are not": tempered,
        "these are no logprobs, but raw_logits": partial(logits, False),
        "these are no logprobs, but processed_logits": partial(logits, True),
    }
    for text, left_over in texts.items():
        yield Guess(Explanation("logprobs-mode", MODE, text), left_over, temperature=1.0 if left_over is raw else None)


def told(guess: Guess, gaps: Gaps, members: Mask) -> Explanation:
    """Logprobs that lack a filter are those of another mode only if the tokens show that the filter was applied."""
    tokens, spectrum = gaps.surveyed
    asked = [Settings.of(each.source.request.params) for each in gaps.sequences]
    filtered = Counter(each for each, counts in zip(asked, members, strict=True) if counts and each != each.unfiltered)
    if not (guess.explanation.subject == MODE and spectrum and filtered):
        return guess.explanation
    ((settings, _),) = filtered.most_common(1)
    if guess.temperature not in (None, settings.temperature):  # It may have widened the nucleus.
        return guess.explanation
    theirs = spectrum[(members & np.array([each == settings for each in asked]))[gaps.owners[tokens]]]
    survives = theirs.kept(settings.loosened(1).loosened(1)) > 0
    beyond = int((theirs.rank > band_edges(theirs.vocabulary)[survives.sum(1)]).sum())
    if beyond < max(_FEWEST_BEYOND, _SHARE_BEYOND * len(theirs)):
        return guess.explanation
    text = f"a filter of the stated {settings} was not applied: the logprobs lack it, and tokens come from beyond it"
    return Explanation("ignored-filter", "ignored filter", text)


def after(settings: Settings, gaps: Gaps) -> Floats:
    """What would remain if the logprobs came after these settings."""
    (tokens, spectrum), differences = gaps.surveyed, np.full(len(gaps.served), np.nan)
    if spectrum:
        served = gaps.served[tokens]
        differences[tokens] = (served - spectrum.logprobs_near(served, settings)) * min(settings.temperature, 1)
    return differences


def sampler(found: Settings, asked: Settings) -> Guess:
    cuts = zip(Settings._fields[1:], found[1:], asked[1:], Settings()[1:], strict=True)
    unasked = " and ".join(f"{name} {value:g}" for name, value, stated, off in cuts if value not in (stated, off))
    if unasked:
        text = (
            f"a hidden {unasked} was applied. The logprobs are processed ones, and fit {found} where {asked} was stated"
        )
        return Guess(Explanation("hidden-filter", "hidden filter", text), partial(after, found))
    text = f"the logprobs are processed ones, and fit {found} where {asked} was stated"
    return Guess(Explanation("logprobs-mode", MODE, text), partial(after, found), temperature=found.temperature)


def zeros() -> Guess:
    def left_over(gaps: Gaps) -> Floats:
        # After a filter that leaves one token, 0 is that token's true logprob.
        (tokens, spectrum), unlikely = gaps.surveyed, np.zeros(len(gaps.served), bool)
        unlikely[tokens] = spectrum.rank > 2 if spectrum else False
        is_filler = (gaps.served == 0) & (gaps.sums(unlikely & (gaps.served == 0)) > 0)[gaps.owners]
        return np.where(is_filler, 0.0, gaps.track.signed)

    text = (
        "unlikely tokens have a logprob of exactly 0, which is a placeholder: the engine's were not saved, or the loss "
        "mask does not leave out a tool's or a template's tokens"
    )
    return Guess(Explanation("placeholder", "placeholders for logprobs", text), left_over)


def offset(amount: float) -> Guess:
    def left_over(gaps: Gaps) -> Floats:
        return np.asarray(gaps.track.signed - amount * gaps.scale)

    return Guess(
        Explanation("offset", "constant offset", f"a constant offset of {amount:+.2f} is in every logprob"), left_over
    )
