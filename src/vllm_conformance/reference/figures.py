"""The mismatch figures that RL frameworks watch, beside their published thresholds. Only --max-kl judges one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vllm_conformance.checks.rows import Rows
from vllm_conformance.checks.track import Track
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
    tokens = Track.joined([each.of_tokens().track for each in _rollouts(scored)])
    return _kl(np.copysign(tokens.sizes, -tokens.signed))


def _kl(d: NDArray[np.float64]) -> float:
    bounded = d.clip(-50, 50)
    return float((np.expm1(bounded) - bounded).mean())


def _rollouts(scored: Sequence[Scored]) -> list[Scored]:
    return [each for each in scored if isinstance(each.source, Completion) and not each.source.request.favoured_ids]


def _pairs(rollouts: Sequence[Scored], replayed: bool) -> NDArray[np.float64]:
    """Two rows: the server's logprobs, and the reference's minus those."""
    compared = [each for each in rollouts if (each.scores.replayed if replayed else each.scores.values)]
    served = Rows.joined([Rows.of(each.job.served) for each in compared])
    differences = Rows.joined([Rows.of(each.of_tokens(replayed).rows) for each in compared])
    return np.stack([served.firsts[differences.filled], -differences.flat])


def _sample(rollouts: Sequence[Scored]) -> list[list[float]]:
    """[server, reference] for the tokens that differ most, which thinning must not hide, and evenly of the rest."""
    served, d = _pairs(rollouts, replayed=False)
    worst, rest = np.split(np.argsort(-np.abs(d), kind="stable"), [WORST_POINTS])
    kept = np.concatenate([worst, rest[:: len(rest) // (MOST_POINTS - WORST_POINTS) + 1]])
    return list(np.column_stack([served, served + d])[kept].clip(-1e4, 1e4).round(3).tolist())


def _by_position(scored: Sequence[Scored]) -> list[dict[str, float]]:
    """|d| by a token's place in its sequence. Prompts count too: they are what reaches the far positions."""
    tokens = Track.joined([each.of_tokens().track for each in scored])
    width = int(tokens.positions.max(initial=0)) // MOST_BINS + 1
    errors, bins = np.abs(tokens.signed).clip(max=1e4), tokens.positions // width
    return [
        {"first": nth * width, "last": (nth + 1) * width - 1, "tokens": len(found)}
        | {"mean": round(float(found.mean()), 6), "largest": round(float(found.max()), 6)}
        for nth in range(MOST_BINS)
        if len(found := errors[bins == nth])
    ]


def _mismatch(rollouts: Sequence[Scored], replayed: bool) -> dict[str, float] | None:
    # d is the trainer's logprob minus the server's. The clip keeps a gross fault's exponentials finite.
    served, d = _pairs(rollouts, replayed).clip(-1e4, 1e4)
    if not len(d):
        return None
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
    return {"tokens": len(d)} | {name: round(float(value), 6) for name, value in values.items()}
