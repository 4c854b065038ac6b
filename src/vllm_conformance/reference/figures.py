"""The mismatch figures that RL frameworks watch, beside their published thresholds. Only --max-kl judges one."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vllm_conformance.reference.scored import Scored
from vllm_conformance.wire.completion import Completion

THRESHOLDS = {
    "mean_abs_diff": "SkyRL 0.05, vime 0.1",
    "mean_exp_abs_diff": "NeMo-RL 1.05",
    "kl_k3": "prime-rl 0.0005, NeMo-RL 0.001",
    "mean_abs_probability_diff": "verl 0.005 to 0.01",
}

MOST_POINTS = 600
WORST_POINTS = 100
MOST_BINS = 32


def figures(scored: Sequence[Scored]) -> dict[str, Any]:
    """Over the tokens that a trainer would see: those that the model chose, with no bias or mask."""
    rollouts = _rollouts(scored)
    checks = [(len(each.job.tokens), each.scores.router) for each in scored if each.scores.router]
    found: dict[str, Any] = {"rollouts": _mismatch(rollouts, replayed=False), "thresholds": THRESHOLDS}
    found |= {"logprob_pairs": _sample(rollouts), "error_by_position": _by_position(scored)}
    if checks:
        found["rollouts_replayed"] = _mismatch(rollouts, replayed=True)
        overlaps = np.average([check.overlap_by_layer for _, check in checks], 0, [rows for rows, _ in checks])
        found["largest_router_shortfall"] = round(max(check.worst[2] for _, check in checks), 3)
        found["routing_overlap_by_layer"] = dict(
            zip(map(str, checks[0][1].layers), overlaps.round(4).tolist(), strict=True)
        )
    return found


def unexplained_kl(scored: Sequence[Scored]) -> float:
    """`kl_k3`, less the reference's own wobble. It grows exponentially, so one token on an edge would decide it."""
    unexplained = []
    for tokens in (each.of_tokens() for each in _rollouts(scored)):
        unexplained += np.copysign(tokens.sizes, [-row[0] for row in tokens.rows if row]).tolist()
    return _kl(np.array(unexplained))


def _kl(d: NDArray[np.float64]) -> float:
    bounded = d.clip(-50, 50)
    return float((np.expm1(bounded) - bounded).mean())


def _rollouts(scored: Sequence[Scored]) -> list[Scored]:
    return [each for each in scored if isinstance(each.source, Completion) and not each.source.request.favoured_ids]


def _pairs(rollouts: Sequence[Scored], replayed: bool) -> list[tuple[float, float]]:
    return [
        (position.own.logprob, -row[0])
        for each in rollouts
        for position, row in zip(each.positions, each.differences(replayed), strict=False)
        if row
    ]


def _sample(rollouts: Sequence[Scored]) -> list[list[float]]:
    """[server, reference] for the tokens that differ most, which thinning must not hide, and evenly of the rest."""
    pairs = sorted(_pairs(rollouts, replayed=False), key=lambda pair: -abs(pair[1]))
    worst, rest = pairs[:WORST_POINTS], pairs[WORST_POINTS:]
    kept = worst + rest[:: len(rest) // (MOST_POINTS - WORST_POINTS) + 1]
    return [np.clip([served, served + d], -1e4, 1e4).round(3).tolist() for served, d in kept]


def _by_position(scored: Sequence[Scored]) -> list[dict[str, float]]:
    """|d| by a token's place in its sequence. Prompts count too: they are what reaches the far positions."""
    errors = [
        (place, min(abs(row[0]), 1e4))
        for each in scored
        for place, row in enumerate(each.differences(), each.job.first_row + 1)
        if row
    ]
    width = max((place for place, _ in errors), default=0) // MOST_BINS + 1
    bins: dict[int, list[float]] = defaultdict(list)
    for place, error in errors:
        bins[place - place % width].append(error)
    return [
        {"first": first, "last": first + width - 1, "tokens": len(found)}
        | {"mean": round(sum(found) / len(found), 6), "largest": round(max(found), 6)}
        for first, found in sorted(bins.items())
    ]


def _mismatch(rollouts: Sequence[Scored], replayed: bool) -> dict[str, float] | None:
    pairs = _pairs(rollouts, replayed)
    if not pairs:
        return None
    # d is the trainer's logprob minus the server's. The clip keeps a gross fault's exponentials finite.
    served, d = np.array(pairs).clip(-1e4, 1e4).T
    bounded = d.clip(-50, 50)
    values = {
        "mean_abs_diff": np.abs(d).mean(),
        "p99_abs_diff": np.quantile(np.abs(d), 0.99),
        "max_abs_diff": np.abs(d).max(),
        "mean_exp_abs_diff": np.exp(np.abs(bounded)).mean(),
        "kl_k3": _kl(d),
        "signed_bias": d.mean(),
        "mean_abs_probability_diff": np.abs(np.exp(served.clip(max=0)) * np.expm1(bounded)).mean(),
    }
    return {"tokens": len(pairs)} | {name: round(float(value), 6) for name, value in values.items()}
