"""Whether two computations of the same tokens agree, on a server that need not repeat bit for bit."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from vllm_conformance.contract.expect import expect
from vllm_conformance.contract.target import Target
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.wire.completion import MASKED, Completion, Reply

_STANDARD_ERRORS = 5
_FEWEST_TOKENS_FOR_BIAS = 10
_FEWEST_SEQUENCES_FOR_SPREAD = 3
_FEWEST_IN_A_KIND = 40
_LONG_PROMPT = 100
_PLAIN_DEPTH = 5.0
_MOST_DISCOUNT = 3.0

Diagnosis = Callable[[list[int]], str | None]
"""Gives the likely cause, from the indexes of the comparisons that failed."""


@dataclass(frozen=True)
class Comparison:
    """The differences in logprob along one sequence."""

    source: Reply | Completion
    other: Reply | Completion | None
    rows: list[list[float]]
    """At each position: one difference, those of several alternatives, or none."""
    repeats: int = 0
    """How many of the first positions follow a context that another comparison has: the same rounding again."""
    allowance: list[float] | None = None
    """At each position, how much rounding was seen to explain."""

    @property
    def sizes(self) -> list[float]:
        """Errors of opposite sign must not cancel, nor one large error vanish among twenty alternatives."""
        allowance = self.allowance or [0.0] * len(self.rows)
        rows = (
            ([abs(each) for each in row], allowed) for row, allowed in zip(self.rows, allowance, strict=True) if row
        )
        return [max(max(statistics.fmean(row), max(row) / 3) - allowed, 0.0) for row, allowed in rows]

    @property
    def signed(self) -> list[float]:
        return [statistics.fmean(row) for row in self.rows[self.repeats :] if row]

    @property
    def about(self) -> list[Reply | Completion]:
        return [self.source, self.other] if self.other else [self.source]


@dataclass(frozen=True)
class Ruling:
    share: float
    """Of the tolerance that was used up."""
    expected: str
    observed: str

    @property
    def holds(self) -> bool:
        return self.share <= 1

    def record(self, subject: str, comparison: Comparison, cause: str | None) -> bool:
        return expect(*comparison.about, cause=cause).that(
            subject, self.holds, expected=self.expected, observed=self.observed
        )


def weighed_difference(one: float, other: float) -> float:
    """Rounding moves a score in proportion to its distance from the best, so an unlikely token's counts for less."""
    return (one - other) / min(max(-max(one, other) / _PLAIN_DEPTH, 1.0), _MOST_DISCOUNT)


def rule_on_sequence(differences: Sequence[float], tolerance: Tolerance) -> Ruling | None:
    """By its mean or its worst token, whichever is nearer its limit. `None` for two tokens of an MoE."""
    sizes = [abs(each) for each in differences]
    counted = sizes if tolerance.single_tokens_count else sorted(sizes)[: -1 - math.ceil(len(sizes) / 8)]
    if not counted:
        return None
    token = tolerance.widening * tolerance.token
    mean, limit = statistics.fmean(counted), tolerance.widening * tolerance.sequence + token / len(counted)
    if tolerance.single_tokens_count and (share := max(sizes) / token) > mean / limit:
        return Ruling(share, f"within {token:.3g}", f"{max(sizes):.3g} off at position {sizes.index(max(sizes))}")
    return Ruling(mean / limit, f"within {limit:.3g} on average", f"{mean:.3g} off on average")


def rule_on_bias(sequences: Sequence[Sequence[float]], tolerance: Tolerance) -> Ruling | None:
    sequences = [each for each in sequences if each]
    pooled = np.concatenate([[], *sequences])
    if len(pooled) < _FEWEST_TOKENS_FOR_BIAS:
        return None
    bias, error = pooled.mean(), pooled.std(ddof=1) / math.sqrt(len(pooled))
    # Errors within one sequence can move together, so the spread between sequences counts too.
    if (count := len(sequences)) >= _FEWEST_SEQUENCES_FOR_SPREAD:
        residuals = np.array([sum(each) - bias * len(each) for each in sequences])
        error = max(error, math.sqrt(count / (count - 1) * (residuals**2).sum()) / len(pooled))
    limit = tolerance.widening * (tolerance.bias + _STANDARD_ERRORS * error)
    return Ruling(
        float(abs(bias) / limit), f"a signed bias within {limit:.3g}", f"{bias:+.3g} over {len(pooled)} tokens"
    )


def rule_on_mean(sizes: Sequence[float], tolerance: Tolerance) -> Ruling | None:
    if len(sizes) < _FEWEST_TOKENS_FOR_BIAS:
        return None
    mean = float(np.mean(sizes))
    error = float(np.std(sizes, ddof=1)) / math.sqrt(len(sizes))
    limit = tolerance.widening * (tolerance.mean + _STANDARD_ERRORS * error)
    return Ruling(mean / limit, f"a pooled mean within {limit:.3g}", f"{mean:.3g} off over {len(sizes)} tokens")


def expect_close(
    subject: str, comparisons: Sequence[Comparison], tolerance: Tolerance, diagnose: Diagnosis = lambda failing: None
) -> bool:
    """Judges each token where that is fair, each sequence, and then the signed and absolute means of the pools."""
    sizes = [each.sizes for each in comparisons]
    rulings = [rule_on_sequence(each, tolerance) for each in sizes]
    failing = [index for index, ruling in enumerate(rulings) if ruling and not ruling.holds]
    cause = diagnose(failing) if failing else None
    for comparison, ruling in zip(comparisons, rulings, strict=True):
        if ruling:
            ruling.record(subject, comparison, cause)
    if failing:
        return False
    for pool in _pools(comparisons):
        worst = comparisons[max(pool, key=lambda index: sum(sizes[index]))]
        bias = rule_on_bias([comparisons[index].signed for index in pool], tolerance)
        for ruling in filter(None, [bias, rule_on_mean([size for index in pool for size in sizes[index]], tolerance)]):
            if not ruling.record(subject, worst, None if ruling.holds else diagnose(pool)):
                return False
    return True


def _pools(comparisons: Sequence[Comparison]) -> Iterator[list[int]]:
    """All of them, then each large kind of request alone, where the rest cannot dilute a fault that only it has."""
    if everything := [index for index, each in enumerate(comparisons) if any(each.rows)]:
        yield everything
    kinds: dict[str, list[int]] = defaultdict(list)
    for index in everything:
        source = comparisons[index].source
        params = source.request.params
        has = {
            source.request.route: True,
            "seed": "seed" in params,
            "n": params.get("n", 1) > 1,
            "filter": params.get("top_k", 0) > 0 or params.get("top_p", 1) < 1 or params.get("min_p", 0) > 0,
            "greedy": params.get("temperature") == 0,
            "long prompt": len(source.prompt_ids) > _LONG_PROMPT,
        }
        for kind in filter(has.get, has):
            kinds[kind].append(index)
    for pool in kinds.values():
        if len(pool) < len(everything) and sum(len(comparisons[index].signed) for index in pool) >= _FEWEST_IN_A_KIND:
            yield pool


def expect_same_answers(subject: str, pairs: Sequence[tuple[Reply, Reply]], target: Target) -> None:
    """Checks that two greedy answers to one request have the same tokens and logprobs, within the server's noise.

    Ask for at least two alternatives in each. `subject` ends a finding's words, as "under load" does.
    """
    whole = [(baseline.only, other.only) for baseline, other in pairs if baseline.only and other.only]
    expect_same_greedy(f"greedy ids {subject}", whole, target)
    outputs = [(other, baseline, list(differences_until_parted(baseline, other))) for baseline, other in whole]
    compared = {
        "logprobs": [Comparison(other, baseline, [row[:1] for row in rows]) for other, baseline, rows in outputs],
        "alternatives": [Comparison(other, baseline, [row[1:] for row in rows]) for other, baseline, rows in outputs],
        "prompt logprobs": [prompt_comparison(other, baseline) for baseline, other in pairs],
    }
    for name, comparisons in compared.items():
        if not expect_close(f"{name} {subject}", comparisons, target.tolerance):
            return


def prompt_comparison(reply: Reply, other: Reply) -> Comparison:
    """Over the tokens that both prompts begin with; one must begin the other."""
    pairs = zip(reply.prompt_positions, other.prompt_positions, strict=False)
    return Comparison(
        reply, other, [[weighed_difference(first.own.logprob, second.own.logprob)] for first, second in pairs]
    )


def differences_until_parted(baseline: Completion, other: Completion) -> Iterator[list[float]]:
    """By order of value, which a swap of two near-equal tokens leaves alone."""
    for first, second in zip(baseline.positions, other.positions, strict=False):
        values = zip(first.best_first or [first.own.logprob], second.best_first or [second.own.logprob], strict=False)
        yield [weighed_difference(b, a) for a, b in values if min(a, b) > MASKED] or [0.0]
        if first.own.token_id != second.own.token_id:
            return


def expect_same_greedy(subject: str, pairs: Sequence[tuple[Completion, Completion]], target: Target) -> None:
    """The two may part ways only at a near-tie. The first of each pair has the logprobs."""
    groups: dict[str, list[tuple[Completion, Completion, str | None]]] = defaultdict(list)
    for scored, other in pairs:
        if scored.positions and len(scored.positions[0].alternatives) > 1 and other.token_ids:
            tie = target.tolerance.widening * target.tolerance.token
            groups[other.request.route].append((scored, other, _clear_split(scored, other, tie)))
    for group in groups.values():
        splits = sum(split is not None for _, _, split in group)
        decided = target.tolerance.single_tokens_count or (splits > 1 and 2 * splits > len(group))
        for scored, other, split in group:
            if split is None or decided:
                expect(other, scored, where=split or "").that(
                    subject, split is None, expected=scored.token_ids, observed=other.token_ids
                )


def _clear_split(scored: Completion, other: Completion, tie: float) -> str | None:
    for index, (position, token_id) in enumerate(zip(scored.positions, other.token_ids, strict=False)):
        if token_id == position.own.token_id:
            continue
        values, by_token = position.best_first, position.by_token
        at_best = values[1] if by_token is None else by_token.get(token_id, values[-1])
        gap = values[0] - at_best
        return f"they part at position {index}, where the scores are at least {gap:.3g} apart" if gap > tie else None
    return None
