"""The statistics that say whether differences between two computations of the same logprobs are only noise."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, pairwise

import numpy as np

from vllm_conformance.contract.expect import expect
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.wire.completion import Completion, Reply

_STANDARD_ERRORS = 5
_FEWEST_TOKENS_FOR_BIAS = 10
_FEWEST_SEQUENCES_FOR_SPREAD = 3
_FEWEST_IN_A_POOL = 40
_LONG_PROMPT = 100
_POSITION_BANDS = (0, 16, 64, 256, 1024, 4096, 16384, 2**31)

Diagnosis = Callable[[list[int]], str | None]
"""Gives the likely cause, from the indexes of the comparisons that failed."""


def _size(row: Sequence[float]) -> float:
    """Errors of opposite sign must not cancel, nor one large error vanish among twenty alternatives."""
    sizes = [abs(each) for each in row]
    return max(sum(sizes) / len(sizes), max(sizes) / 3)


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
    healthy: list[list[float]] | None = None
    """The rows of a server that only rounds and has noise. The limits are fitted to them."""

    @cached_property
    def sizes(self) -> list[float]:
        allowance = self.allowance or [0.0] * len(self.rows)
        return [max(_size(row) - allowed, 0.0) for row, allowed in zip(self.rows, allowance, strict=True) if row]

    @cached_property
    def explained(self) -> list[float]:
        return list(filter(math.isfinite, (_size(row) for row in self.healthy or () if row)))  # float16 can overflow

    @property
    def signed(self) -> list[float]:
        return [statistics.fmean(row) for row in self.rows[self.repeats :] if row]

    @property
    def about(self) -> list[Reply | Completion]:
        return [self.source, self.other] if self.other else [self.source]

    def between(self, first: int, end: int) -> "Comparison":
        """The part at these positions of the context."""
        start = len(self.source.prompt_ids) if isinstance(self.source, Completion) else 1
        part = slice(max(first - start, 0), max(end - start, 0))
        return replace(
            self,
            rows=self.rows[part],
            repeats=max(self.repeats - part.start, 0),
            allowance=self.allowance and self.allowance[part],
            healthy=self.healthy and self.healthy[part],
        )


@dataclass(frozen=True)
class Ruling:
    share: float
    """Of the tolerance that was used up."""
    expected: str
    observed: str
    limit: str = "token"
    """Which of the tolerance's four."""

    @property
    def holds(self) -> bool:
        return self.share <= 1

    def record(self, subject: str, comparison: Comparison, cause: str | None) -> bool:
        return expect(*comparison.about, cause=cause).within(
            subject, self.limit, self.share, expected=self.expected, observed=self.observed
        )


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
    return Ruling(mean / limit, f"within {limit:.3g} on average", f"{mean:.3g} off on average", "sequence")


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
    observed = f"{bias:+.3g} over {len(pooled)} tokens"
    return Ruling(float(abs(bias) / limit), f"a signed bias within {limit:.3g}", observed, "bias")


def rule_on_mean(sizes: Sequence[float], tolerance: Tolerance, distinct: int | None = None) -> Ruling | None:
    """`distinct` counts the contexts, since one that recurs is rounded in the same way again."""
    distinct = len(sizes) if distinct is None else distinct
    if distinct < _FEWEST_TOKENS_FOR_BIAS:
        return None
    mean, error = float(np.mean(sizes)), float(np.std(sizes, ddof=1)) / math.sqrt(distinct)
    limit = tolerance.widening * (tolerance.mean + _STANDARD_ERRORS * error)
    observed = f"{mean:.3g} off over {len(sizes)} tokens"
    return Ruling(mean / limit, f"a pooled mean within {limit:.3g}", observed, "mean")


def sequence_rulings(comparisons: Sequence[Comparison], tolerance: Tolerance) -> dict[int, Ruling]:
    """By index. A sequence on which rounding does more than on the others gets its own limits."""
    whole = tolerance.fitted([size for each in comparisons for size in each.explained])
    rulings = {}
    for index, each in enumerate(comparisons):
        own = whole.fitted(each.explained)
        wider = replace(whole, token=max(whole.token, own.token), sequence=max(whole.sequence, own.sequence))
        if ruling := rule_on_sequence(each.sizes, wider):
            rulings[index] = ruling
    return rulings


def pooled_rulings(comparisons: Sequence[Comparison], tolerance: Tolerance) -> Iterator[tuple[Ruling, list[int]]]:
    """On the signed and the absolute mean of each pool, with the indexes of its members, the worst first."""
    for name, pool in _pools(comparisons):
        fitted = tolerance.fitted([size for each in pool.values() for size in each.explained])
        signed, sizes = [each.signed for each in pool.values()], [size for each in pool.values() for size in each.sizes]
        worst_first = sorted(pool, key=lambda index: -sum(pool[index].sizes))
        for ruling in filter(None, [rule_on_bias(signed, fitted), rule_on_mean(sizes, fitted, sum(map(len, signed)))]):
            yield replace(ruling, observed=ruling.observed + name), worst_first


def expect_close(
    subject: str, comparisons: Sequence[Comparison], tolerance: Tolerance, diagnose: Diagnosis = lambda failing: None
) -> bool:
    """Judges each token where that is fair, each sequence, and then the signed and absolute means of the pools."""
    rulings, pooled = sequence_rulings(comparisons, tolerance), list(pooled_rulings(comparisons, tolerance))
    failing = [index for index, ruling in rulings.items() if not ruling.holds]
    # A pool shows the pattern of a small fault better than the few sequences that it tips over their limit.
    suspects = filter(None, [*islice((members for ruling, members in pooled if not ruling.holds), 1), failing])
    cause = next(filter(None, map(diagnose, suspects)), None)
    held = [ruling.record(subject, comparisons[index], cause) for index, ruling in rulings.items()]
    return all(held) and all(ruling.record(subject, comparisons[members[0]], cause) for ruling, members in pooled)


def _pools(comparisons: Sequence[Comparison]) -> Iterator[tuple[str, dict[int, Comparison]]]:
    """All of them, then each kind of request and each stretch of the context, so that the rest dilutes no fault."""
    everything = {index: each for index, each in enumerate(comparisons) if any(each.rows)}
    pools: dict[str, dict[int, Comparison]] = defaultdict(dict)
    for index, comparison in everything.items():
        for kind in _kinds(comparison.source):
            pools[f" of {kind}"][index] = comparison
        for first, end in pairwise(_POSITION_BANDS):
            if any((part := comparison.between(first, end)).rows):
                pools[f" from position {first} of the context"][index] = part
    if everything:
        yield "", everything
    for name, pool in pools.items():
        if _FEWEST_IN_A_POOL <= _distinct(pool) < _distinct(everything):
            yield name, pool


def _distinct(pool: dict[int, Comparison]) -> int:
    return sum(len(each.signed) for each in pool.values())


def _kinds(source: Reply | Completion) -> Iterator[str]:
    params = source.request.params
    kinds = {
        source.request.route: True,
        "seeded requests": "seed" in params,
        "requests with n above 1": params.get("n", 1) > 1,
        "filtered requests": params.get("top_k", 0) > 0 or params.get("top_p", 1) < 1 or params.get("min_p", 0) > 0,
        "greedy requests": params.get("temperature") == 0,
        "requests with long prompts": len(source.prompt_ids) > _LONG_PROMPT,
    }
    return filter(kinds.__getitem__, kinds)
