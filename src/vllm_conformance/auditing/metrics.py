"""The mismatch metrics that trainers log, under their own names. None of them bears on the verdict."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from vllm_conformance.auditing.inspection import Audited
from vllm_conformance.checks.rows import Rows
from vllm_conformance.checks.track import Floats
from vllm_conformance.reference.figures import LARGEST_GAP, exp_abs, k3, probability_gaps

_ABS, _BY_ROLLOUT, _LARGEST = "mean |d|", "mean |d| of each rollout, then their mean", "largest |d|"
_K3, _REVERSE_K3 = "mean of exp(d) - d - 1", "mean of exp(-d) + d - 1"
_PROBABILITIES, _MINUS, _EXP = "mean absolute difference of the probabilities", "mean of -d", "mean of exp(|d|)"


class _Metric(NamedTuple):
    name: str
    formula: str
    limit: float | None = None


_METRICS = {
    ("vime", "slime"): [_Metric("train_rollout_logprob_abs_diff", _BY_ROLLOUT, 0.1)],
    ("verl",): [
        _Metric("training/rollout_probs_diff_mean", _PROBABILITIES, 0.01),
        _Metric("rollout_corr/kl", _MINUS),
        _Metric("rollout_corr/k3_kl", _K3),
    ],
    ("prime-rl",): [_Metric("mismatch_kl", _K3, 0.015)],
    ("NeMo-RL",): [
        _Metric("token_mult_prob_error", _EXP, 1.05),
        _Metric("gen_kl_error", _K3, 0.001),
        _Metric("policy_kl_error", _REVERSE_K3, 0.001),
    ],
    ("SkyRL",): [
        _Metric("policy/rollout_train_logprobs_abs_diff_mean", _ABS),
        _Metric("policy/rollout_train_logprobs_abs_diff_max", _LARGEST),
    ],
    ("TRL",): [
        _Metric("sampling/sampling_logp_difference/mean", _ABS),
        _Metric("sampling/sampling_logp_difference/max", _LARGEST),
    ],
}


class _Sums:
    def __init__(self) -> None:
        self.counts = Counter[str]()
        self._over_tokens: dict[str, float] = defaultdict(float)
        self._over_rollouts = self._largest = 0.0

    def add(self, pairs: Sequence[tuple[Floats, Floats]]) -> None:
        """For each rollout, the engine's logprobs and the trainer's."""
        engine, trainer = (np.concatenate(side) for side in zip(*pairs, strict=True))
        owners = np.repeat(np.arange(len(pairs)), [len(each) for each, _ in pairs])
        finite = np.isfinite(engine) & np.isfinite(trainer)
        engine, trainer = (each[finite].clip(-LARGEST_GAP, LARGEST_GAP) for each in (engine, trainer))
        d, lengths = trainer - engine, np.bincount(owners[finite])
        self.counts.update(rollouts=int((lengths > 0).sum()), tokens=len(d), not_finite=int((~finite).sum()))
        terms = {_ABS: np.abs(d), _MINUS: -d, _K3: k3(d), _REVERSE_K3: k3(-d), _EXP: exp_abs(d)}
        for formula, values in (terms | {_PROBABILITIES: probability_gaps(engine, d)}).items():
            self._over_tokens[formula] += float(values.sum())
        self._over_rollouts += float((np.bincount(owners[finite], np.abs(d)) / lengths.clip(min=1)).sum())
        self._largest = max(self._largest, float(np.abs(d).max(initial=0)))

    def values(self) -> dict[str, float]:
        means = {formula: total / self.counts["tokens"] for formula, total in self._over_tokens.items()}
        return means | {_BY_ROLLOUT: self._over_rollouts / self.counts["rollouts"], _LARGEST: self._largest}


class Metrics:
    """d is the trainer's logprob minus the engine's, on trained tokens. The reference stands in for a trainer whose
    logprobs were not saved."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str | None, str], _Sums] = defaultdict(_Sums)

    def see(self, members: Sequence[Audited]) -> None:
        pairs = defaultdict(list)
        for member in members:
            rollout, scored = member.rollout, member.engine
            if (own := rollout.trainer_logprobs) is not None:
                if len(own) == len(rollout.logprobs) == len(rollout.token_ids):
                    pairs[rollout.trainer, "trainer"].append((rollout.logprobs[rollout.trained], own[rollout.trained]))
            elif scored and member.is_compared and not scored.job.logits:
                served, reference = (Rows.of(each).firsts for each in (scored.job.served, scored.scores.values))
                pairs[rollout.trainer, "reference"].append((served, reference))
        for key, found in pairs.items():
            self._sums[key].add(found)

    def conclude(self) -> list[dict[str, Any]]:
        return [
            {"against": against, **sums.counts, "values": list(_named(trainer, sums.values()))}
            for (trainer, against), sums in self._sums.items()
            if sums.counts["tokens"]
        ]


def _named(trainer: str | None, values: dict[str, float]) -> Iterator[dict[str, Any]]:
    """A file that does not tell its trainer gets them all."""
    for names in [each for each in _METRICS if trainer in each] or _METRICS:
        for metric in _METRICS[names]:
            value = values[metric.formula]
            over = metric.limit is not None and value > metric.limit
            yield {"trainer": ", ".join(names), **metric._asdict(), "value": float(f"{value:.6g}"), "over_limit": over}
