"""Gathers the rollouts that share an explanation into one fault, with its evidence."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median_low

import numpy as np

from vllm_conformance.auditing.inspection import Fault
from vllm_conformance.reference.explaining.explainer import LATE, NO_CHECKPOINT, OTHER_WEIGHTS, Blame
from vllm_conformance.reference.explaining.guesses import Explanation
from vllm_conformance.reference.scored import Scored

_MOST_VARIANTS = 3
_UNSEEN_TOKENS = 8
"""So few right tokens at the start of an output do not show."""
_FEWEST_ON_A_SIDE = 3
_LATE_START = Explanation(
    "late-positions", LATE, "the whole output is off, and begins after the last position at which others are right"
)


@dataclass(frozen=True, slots=True)
class Blamed:
    nth: int
    explanation: Explanation
    tokens: int
    gap: float
    healthy: float
    """The gap that rounding and noise explain."""
    left_over: float | None
    prompt_length: int

    @staticmethod
    def of(nth: int, scored: Scored, blame: Blame) -> "Blamed":
        track = scored.of_tokens().track
        gap, healthy = float(np.abs(track.signed).clip(max=1e4).mean()), float(np.nan_to_num(track.explained).mean())
        left_over = None if blame.left_over is None else float(blame.left_over)
        return Blamed(nth, blame.explanation, len(track), gap, healthy, left_over, scored.job.first_row + 1)


def with_late_starters(blamed: list[Blamed], healthy_ends: Counter[int]) -> list[Blamed]:
    """A gap that begins at some position of the context covers the whole of an output that begins after it.
    `healthy_ends` counts the last positions of the rollouts that are not at fault."""
    whole = [each for each in blamed if each.explanation in (OTHER_WEIGHTS, NO_CHECKPOINT)]
    onsets = [each.explanation.position or 0 for each in blamed if each.explanation.cause == "late-positions"]
    if not whole:
        return blamed
    start = min(each.prompt_length for each in whole)
    if onsets:
        begin_late = start + _UNSEEN_TOKENS >= median_low(onsets)
    else:
        begin_late = min(len(whole), healthy_ends.total()) >= _FEWEST_ON_A_SIDE and max(healthy_ends) < start
    late = {each.nth for each in whole if begin_late}
    return [replace(each, explanation=_LATE_START) if each.nth in late else each for each in blamed]


def faults_of(blamed: Sequence[Blamed]) -> Iterator[Fault]:
    for subject, members in _grouped(blamed, lambda each: each.explanation.subject).items():
        yield fault_of(subject, members)


def fault_of(subject: str, members: Sequence[Blamed]) -> Fault:
    variants = sorted(_grouped(members, lambda each: each.explanation.text).values(), key=len, reverse=True)
    told = [_story(each) for each in variants[:_MOST_VARIANTS]]
    if len(variants) > 1:
        told = [f"in {len(each):,}, {story}" for each, story in zip(variants, told, strict=False)]
    if rest := sum(map(len, variants[_MOST_VARIANTS:])):
        told.append(f"{rest:,} differ in other such ways")
    return Fault(
        subject,
        variants[0][0].explanation.cause,
        "; ".join(told),
        expected=f"a mean gap near {_mean(members, lambda each: each.healthy):.2g}, from rounding and noise",
        observed=f"{_mean(members, lambda each: each.gap):.2g} over {sum(each.tokens for each in members):,} tokens",
        rollouts=[each.nth for each in sorted(members, key=lambda each: -each.gap)],
    )


def _story(members: Sequence[Blamed]) -> str:
    evidence = []
    if changing := [(each.explanation.position, each.prompt_length) for each in members if each.explanation.position]:
        in_context, in_output = [at for at, _ in changing], [at - prompt for at, prompt in changing]
        context, output = (
            f"position {median_low(in_context):,} of the context",
            f"token {median_low(in_output):,} of the output",
        )
        if len(changing) == 1 or _scatter(in_context) == _scatter(in_output):
            evidence.append(
                f"at {context}, which is {output}" if _scatter(in_context) < 8 else f"typically at {context}"
            )
        else:
            steadier = context if _scatter(in_context) < _scatter(in_output) else output
            evidence.append(f"{'typically ' * (min(_scatter(in_context), _scatter(in_output)) >= 8)}at {steadier}")
        evidence[0] = f"the change is {evidence[0]}"
    if members[0].left_over is not None:
        before, after = _mean(members, lambda each: each.gap), _mean(members, lambda each: each.left_over or 0.0)
        evidence.append(f"that takes the mean gap from {before:.2g} to {after:.2g}")
    return members[0].explanation.text + "".join(f" ({each})" for each in evidence)


def _scatter(values: Sequence[int]) -> float:
    return float(np.median(np.abs(np.array(values) - np.median(values))))


def _mean(members: Sequence[Blamed], value: Callable[[Blamed], float]) -> float:
    return float(np.average([value(each) for each in members], weights=[each.tokens for each in members]))


def _grouped(members: Sequence[Blamed], key: Callable[[Blamed], str]) -> dict[str, list[Blamed]]:
    groups = defaultdict(list)
    for each in members:
        groups[key(each)].append(each)
    return groups
