"""The mismatch figures that RL frameworks watch, beside their published thresholds. Only --max-kl judges one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vllm_conformance.checks.rows import Rows
from vllm_conformance.checks.track import Floats, Integers, Track
from vllm_conformance.reference.scored import Scored
from vllm_conformance.results.figures import THRESHOLDS, listed
from vllm_conformance.wire.completion import Completion

MOST_POINTS = 600
WORST_POINTS = 100
MOST_BINS = 32
LARGEST_GAP, _LARGEST_EXPONENT = 1e4, 50
"""They keep a gross fault's figures finite."""


def figures(scored: Sequence[Scored]) -> dict[str, Any]:
    """Over the tokens that a trainer would see: those that the model chose, with no bias or mask."""
    rollouts = _rollouts(scored)
    checks = [(len(each.job.tokens), each.scores.router) for each in scored if each.scores.router]
    thresholds = {name: listed(each) for name, each in THRESHOLDS.items()}
    found: dict[str, Any] = {"rollouts": _mismatch(rollouts, replayed=False), "thresholds": thresholds}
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
    return float(k3(np.copysign(tokens.sizes, -tokens.signed)).mean())


def k3(d: Floats) -> Floats:
    """Here and below, d is the trainer's logprob minus the engine's."""
    bounded = d.clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)
    return np.asarray(np.expm1(bounded) - bounded)


def exp_abs(d: Floats) -> Floats:
    return np.asarray(np.exp(np.abs(d).clip(max=_LARGEST_EXPONENT)))


def probability_gaps(served: Floats, d: Floats) -> Floats:
    return np.asarray(np.abs(np.exp((served + d).clip(max=0)) - np.exp(served.clip(max=0))))


def worth_plotting(sizes: Floats) -> Integers:
    """The indexes of the largest, which thinning must not hide, and evenly of the rest."""
    worst, rest = np.split(np.argsort(-sizes, kind="stable"), [WORST_POINTS])
    return np.concatenate([worst, rest[:: len(rest) // (MOST_POINTS - WORST_POINTS) + 1]])


class ByPosition:
    """|d| by a token's place in its sequence, in bins."""

    def __init__(self, last_position: int) -> None:
        self._width = last_position // MOST_BINS + 1
        self._tokens, self._sums, self._largest = np.zeros((3, MOST_BINS))

    def add(self, positions: Integers, d: Floats) -> None:
        """NaN is left out."""
        known = ~np.isnan(d)
        sizes, bins = np.abs(d[known]).clip(max=LARGEST_GAP), positions[known] // self._width
        self._tokens += np.bincount(bins, minlength=MOST_BINS)
        self._sums += np.bincount(bins, sizes, MOST_BINS)
        np.maximum.at(self._largest, bins, sizes)

    @property
    def mean(self) -> float | None:
        return round(float(self._sums.sum() / self._tokens.sum()), 6) if self._tokens.any() else None

    def bins(self) -> list[dict[str, float]]:
        columns = zip(self._tokens.tolist(), self._sums.tolist(), self._largest.tolist(), strict=True)
        return [
            {"first": nth * self._width, "last": (nth + 1) * self._width - 1, "tokens": int(tokens)}
            | {"mean": round(total / tokens, 6), "largest": round(largest, 6)}
            for nth, (tokens, total, largest) in enumerate(columns)
            if tokens
        ]


def _rollouts(scored: Sequence[Scored]) -> list[Scored]:
    return [each for each in scored if isinstance(each.source, Completion) and not each.source.request.favoured_ids]


def _pairs(rollouts: Sequence[Scored], replayed: bool) -> NDArray[np.float64]:
    """Two rows: the server's logprobs, and the reference's minus those."""
    compared = [each for each in rollouts if (each.scores.replayed if replayed else each.scores.values)]
    served = Rows.joined([Rows.of(each.job.served) for each in compared])
    differences = Rows.joined([Rows.of(each.of_tokens(replayed).rows) for each in compared])
    return np.stack([served.firsts[differences.filled], -differences.flat])


def _sample(rollouts: Sequence[Scored]) -> list[list[float]]:
    """[server, reference] for some tokens."""
    served, d = _pairs(rollouts, replayed=False)
    pairs = np.column_stack([served, served + d])[worth_plotting(np.abs(d))]
    return list(pairs.clip(-LARGEST_GAP, LARGEST_GAP).round(3).tolist())


def _by_position(scored: Sequence[Scored]) -> list[dict[str, float]]:
    """Prompts count too: they are what reaches the far positions."""
    tokens = Track.joined([each.of_tokens().track for each in scored])
    errors = ByPosition(int(tokens.positions.max(initial=0)))
    errors.add(tokens.positions, tokens.signed)
    return errors.bins()


def _mismatch(rollouts: Sequence[Scored], replayed: bool) -> dict[str, float] | None:
    served, d = _pairs(rollouts, replayed).clip(-LARGEST_GAP, LARGEST_GAP)
    if not len(d):
        return None
    values = {
        "mean_abs_diff": np.abs(d).mean(),
        "p99_abs_diff": np.quantile(np.abs(d), 0.99),
        "max_abs_diff": np.abs(d).max(),
        "mean_exp_abs_diff": exp_abs(d).mean(),
        "kl_k3": k3(d).mean(),
        "signed_bias": d.mean(),
        "mean_abs_probability_diff": probability_gaps(served, d).mean(),
    }
    return {"tokens": len(d)} | {name: round(float(value), 6) for name, value in values.items()}
