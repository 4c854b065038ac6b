"""Whether two computations of the same tokens agree, on a server that need not repeat bit for bit."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_conformance.harness.expect import expect
from vllm_conformance.target import Target
from vllm_conformance.tolerance import Tolerance
from vllm_conformance.wire.completion import Completion, Reply

_STANDARD_ERRORS = 5
_FEWEST_FOR_BIAS = 3


@dataclass(frozen=True)
class Comparison:
    """The differences in logprob along one sequence."""

    completion: Completion
    other: Reply | Completion | None
    differences: list[float]


def expect_close(subject: str, comparisons: Sequence[Comparison], tolerance: Tolerance) -> bool:
    """Judges each token where that is fair, each sequence, and the signed mean of them all."""
    comparisons = [each for each in comparisons if each.differences]
    close = [_expect_sequence_close(subject, each, tolerance) for each in comparisons]
    return all(close) and (len(comparisons) < _FEWEST_FOR_BIAS or _expect_unbiased(subject, comparisons, tolerance))


def _about(comparison: Comparison) -> list[Reply | Completion]:
    return [comparison.completion, *([comparison.other] if comparison.other else [])]


def _expect_sequence_close(subject: str, comparison: Comparison, tolerance: Tolerance) -> bool:
    sizes = sorted(map(abs, comparison.differences))
    if tolerance.single_tokens_count and sizes[-1] > tolerance.token:
        worst = [abs(each) for each in comparison.differences].index(sizes[-1])
        holds, expected, observed = False, f"within {tolerance.token:.3g}", f"{sizes[-1]:.3g} off at position {worst}"
    else:
        counted = sizes if tolerance.single_tokens_count else sizes[: -math.ceil(len(sizes) / 8)]
        if not counted:
            return True
        mean, limit = statistics.fmean(counted), tolerance.sequence + tolerance.token / len(counted)
        holds, expected, observed = mean <= limit, f"within {limit:.3g} on average", f"{mean:.3g} off on average"
    return expect(*_about(comparison)).that(subject, holds, expected=expected, observed=observed)


def _expect_unbiased(subject: str, comparisons: Sequence[Comparison], tolerance: Tolerance) -> bool:
    pooled = [difference for each in comparisons for difference in each.differences]
    means = [statistics.fmean(each.differences) for each in comparisons]
    bias = statistics.fmean(pooled)
    # Errors within one sequence can move together, so the spread between sequences counts too.
    error = max(statistics.stdev(pooled) / math.sqrt(len(pooled)), statistics.stdev(means) / math.sqrt(len(means)))
    limit = tolerance.bias + _STANDARD_ERRORS * error
    worst = max(comparisons, key=lambda each: bias * statistics.fmean(each.differences))
    return expect(*_about(worst), where=f"pooled over {len(pooled)} tokens").that(
        subject, abs(bias) <= limit, expected=f"a signed bias within {limit:.3g}", observed=f"{bias:+.3g}"
    )


def expect_same_greedy(subject: str, pairs: Sequence[tuple[Completion, Completion]], target: Target) -> None:
    """The two may part ways only at a near-tie. The first of each pair has the logprobs."""
    groups: dict[str, list[tuple[Completion, Completion, str | None]]] = defaultdict(list)
    for scored, other in pairs:
        if scored.positions and len(scored.positions[0].alternatives) > 1 and other.token_ids:
            groups[other.request.route].append((scored, other, _clear_split(scored, other, target.tolerance.token)))
    for group in groups.values():
        splits = sum(split is not None for _, _, split in group)
        counts = target.tolerance.single_tokens_count or target.tolerance.repeats_exactly
        decided = counts or (splits > 1 and 2 * splits > len(group))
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
