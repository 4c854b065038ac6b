"""Whether two computations of the same tokens agree, on a server that need not repeat bit for bit."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from vllm_conformance.checks.closeness import Comparison, expect_close
from vllm_conformance.contract.expect import expect
from vllm_conformance.contract.target import Target
from vllm_conformance.wire.completion import MASKED, Completion, Position, Reply

_PLAIN_DEPTH = 5.0
_MOST_DISCOUNT = 3.0
"""Below a logprob of -5, a difference is divided by a fifth of the depth: by 2 at -10, and never by more than 3.
benchmarks/rounding_by_depth.py measures how rounding grows with depth."""


def weighed_difference(one: float, other: float) -> float:
    """Rounding moves a score in proportion to its distance from the best, so an unlikely token's counts for less."""
    return (one - other) / min(max(-max(one, other) / _PLAIN_DEPTH, 1.0), _MOST_DISCOUNT)


def mass_difference(one: Position, other: Position) -> list[float]:
    """The difference in the log of the best tokens' total probability. Noise mostly moves probability among these
    tokens and leaves the total alone, so a steady error of 0.03 shows here within a few dozen tokens."""
    # The last place may hold a sampled token from anywhere in the vocabulary.
    count = min(len(one.alternatives), len(other.alternatives)) - 1
    if count < 2:
        return []
    return [float(np.logaddexp.reduce(one.best_first[:count]) - np.logaddexp.reduce(other.best_first[:count]))]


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
        "probability mass": [
            Comparison(other, baseline, list(map(mass_difference, other.positions, baseline.positions[: len(rows)])))
            for other, baseline, rows in outputs
        ],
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
    """At each position, for the listed tokens, best first."""
    for first, second in zip(baseline.positions, other.positions, strict=False):
        yield [weighed_difference(b, a) for a, b in _side_by_side(first, second) if min(a, b) > MASKED] or [0.0]
        if first.own.token_id != second.own.token_id:
            return


def _side_by_side(first: Position, second: Position) -> Iterable[tuple[float, float]]:
    """By id, or by order of value where the ids cannot be trusted."""
    ours, theirs = first.by_token, second.by_token
    # Generate lists a sampled token beside the best, where chat puts it in the place of the last.
    if not (ours and theirs and min(len(ours), len(theirs)) > 1 and abs(len(ours) - len(theirs)) <= 1):
        return zip(first.best_first or [first.own.logprob], second.best_first or [second.own.logprob], strict=False)

    def score(token_id: int, listed: dict[int, float], other: dict[int, float]) -> float:
        # A token that a list lacks scores no more than the last of that list's best, which the sampled one may follow.
        return listed[token_id] if token_id in listed else min(other[token_id], sorted(listed.values())[1])

    pairs = [(score(token_id, ours, theirs), score(token_id, theirs, ours)) for token_id in ours | theirs]
    return sorted(pairs, key=sum, reverse=True)


def expect_same_greedy(subject: str, pairs: Sequence[tuple[Completion, Completion]], target: Target) -> None:
    """The two may part ways only at a near-tie. The first of each pair has the logprobs."""
    tie = target.tolerance.widening * target.tolerance.token
    groups: dict[str, list[tuple[Completion, Completion, float, str]]] = defaultdict(list)
    for scored, other in pairs:
        # A server that refuses greedy requests got seeded samples, which noise can part at any gap.
        if target.has("greedy") and scored.positions and len(scored.positions[0].alternatives) > 1 and other.token_ids:
            groups[other.request.route].append((scored, other, *_split(scored, other)))
    for group in groups.values():
        # In an MoE any one output may part at a clear gap, so there it counts only if several do, and most.
        splits = sum(gap > tie for _, _, gap, _ in group)
        decided = target.tolerance.single_tokens_count or (splits > 1 and 2 * splits > len(group))
        for scored, other, gap, where in group:
            if gap <= tie or decided:
                expect(other, scored, where=where).within(
                    subject, "token", gap / tie, expected=scored.token_ids, observed=other.token_ids
                )


def _split(scored: Completion, other: Completion) -> tuple[float, str]:
    """How clear the choice was where the two part, and where that is."""
    for index, (position, token_id) in enumerate(zip(scored.positions, other.token_ids, strict=False)):
        if token_id == position.own.token_id:
            continue
        values, by_token = position.best_first, position.by_token
        gap = values[0] - (values[1] if by_token is None else by_token.get(token_id, values[-1]))
        return gap, f"they part at position {index}, where the scores are at least {gap:.3g} apart"
    return 0.0, ""
