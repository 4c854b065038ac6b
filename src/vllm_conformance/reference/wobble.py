"""Measures how far rounding alone can move one sequence's scores.

On odd input, such as one word repeated or a run of special tokens, a model can sit on an edge where a rounding error
grows to several nats. A sequence that disagrees is therefore run again with rounding-sized noise in every layer, and
each of its positions is allowed what the reference itself then moves.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_conformance.checks.closeness import rule_on_sequence, rule_on_stretches
from vllm_conformance.checks.rows import Rows
from vllm_conformance.checks.track import Track
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.reference.jobs import GROSS_SHORTFALL, Job, RouterCheck

_RELATIVE_NOISE = 2**-8
_NOISE_OFFSETS = 2**18
_WORTH_A_LOOK = 0.5
_MEAN_WEIGHT = 4  # A sequence is judged by its mean too, against a lower limit.
_SHORT, _LONG = 200, 1100
"""In tokens. A short sequence is run again eight times and any other twice, a long one only if it is about to fail."""
_SPARE_TOKENS, _SPARE_SHARE = 4000, 0.1
"""What may be spent on sequences that are in no danger of failing. On an MoE most have a token that disagrees."""
_NEAR_THE_LIMIT = 0.8
_TOKENS_AN_OUTLIER = 512
_MOST_UNEXPLAINED = 2

Values = Sequence[Sequence[float]]


class Suspect:
    """One sequence's disagreement with the server, and what its replicas explain of it."""

    def __init__(
        self, job: Job, values: Values, rounded: Values, router: RouterCheck | None = None, moe: bool = False
    ) -> None:
        """`moe` says that the experts were the reference's own, so that no single token is judged."""
        self.job, self.router = job, router
        self._values, self._rounded, self._moe = values, rounded, moe
        self.wobble = np.zeros(len(values))

    def add(self, replicas: Sequence[Values]) -> None:
        self.wobble = np.array(spread(self._values, replicas))

    @property
    def disagreement(self) -> float:
        return max(disagreement(self.job, self._values), self.router.worst[2] if self.router else 0.0)

    @property
    def share_of_limits(self) -> float:
        """By the rules that will judge it. Among thousands of tokens some always differ much, and they allow that."""
        shares = [0.0]
        if check := self.router:
            shares += [check.worst[2] / GROSS_SHORTFALL, max(check.unfair_by_row) / (1 + len(check.layers) / 10)]
        served, healthy = (differences(self.job, each, self._values) for each in (self.job.served, self._rounded))
        for part in (Rows.heads, Rows.tails):
            track = Track.of(part(served), 0, allowance=self.wobble.tolist(), healthy=part(healthy))
            if len(track):
                # The limits that will judge it are wider by the server's noise, for which these floors stand.
                limits = Tolerance.for_reference(0.0, "float32", self._moe, {}).fitted(track.healthy_sizes)
                token, mean = max(limits.token, _WORTH_A_LOOK), max(limits.sequence, _WORTH_A_LOOK / _MEAN_WEIGHT)
                limits = replace(limits, token=token, sequence=mean)
                outliers_above = float(np.sort(track.sizes)[-1 - len(track) // _TOKENS_AN_OUTLIER])
                rulings = rule_on_sequence(track.sizes, limits, outliers_above), rule_on_stretches(track, limits)
                shares += [each.share for each in rulings if each]
        return max(shares)


def measure(suspects: Sequence[Suspect], shake: Callable[[Suspect], None]) -> Iterator[int]:
    """Has `shake` add replicas to those that are worth it, and yields their indexes."""
    jobs = [each.job for each in suspects]
    spare = max(_SPARE_TOKENS, _SPARE_SHARE * sum(len(job.tokens) for job in jobs if job.ids))
    for index in worth_measuring(jobs, [each.disagreement for each in suspects]):
        spare -= replicas(jobs[index]) * len(jobs[index].tokens)
        if spare >= 0 or suspects[index].share_of_limits > _NEAR_THE_LIMIT:
            shake(suspects[index])
            yield index
    # A long sequence costs much, so only those near a limit are run again. Once two stay over it, the server is at
    # fault and more passes would change nothing.
    long = {index: each.share_of_limits for index, each in enumerate(suspects) if len(each.job.tokens) > _LONG}
    unexplained = 0
    for index in sorted(long, key=lambda each: -long[each])[: 4 + len(long) // 4]:
        if long[index] <= _NEAR_THE_LIMIT or unexplained == _MOST_UNEXPLAINED:
            return
        shake(suspects[index])
        unexplained += suspects[index].share_of_limits > 1
        yield index


def replicas(job: Job) -> int:
    return 8 if len(job.tokens) <= _SHORT else 2


def disagreement(job: Job, values: Values) -> float:
    if not values:
        return 0.0
    sizes = np.abs(differences(job, job.served, values).flat)
    return max(float(sizes.max()), _MEAN_WEIGHT * float(sizes.mean()))


def differences(job: Job, scores: Values, values: Values) -> Rows:
    rows = Rows.of(values)
    if not rows:
        return rows
    rows = rows.holding(Rows.of(scores).flat - rows.flat)
    # Filters rescale processed scores, which only shifts them.
    return rows.holding(rows.flat - rows.spread(rows.means)) if job.is_filtered and not job.applies_filters else rows


def worth_measuring(jobs: Sequence[Job], disagreements: Sequence[float]) -> list[int]:
    """Of the short ones. Edges are rare, so only the worst few: on a faulty server more would only take time."""
    suspects = [
        index for index, job in enumerate(jobs) if disagreements[index] > _WORTH_A_LOOK and len(job.tokens) <= _LONG
    ]
    return sorted(suspects, key=lambda index: -disagreements[index])[: 16 + len(jobs) // 25]


def spread(values: Values, shaken: Sequence[Values]) -> list[float]:
    """For each position, the most that any of its scores moved."""
    rows = Rows.of(values)
    moved = np.abs([Rows.of(replica).flat - rows.flat for replica in shaken]).max(0)
    return list(rows.holding(moved).reduced(np.maximum).tolist())


@contextmanager
def rounding_noise(
    model: Any, size: float = _RELATIVE_NOISE, also: tuple[str, ...] = ("Norm", "DecoderLayer")
) -> Iterator[None]:
    """On the output of each linear module, and `also` of those whose type's name ends so."""

    drawn: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def shake(module: Any, inputs: Any, output: Any) -> Tensor | None:
        if not isinstance(output, Tensor):
            return None
        # Drawing anew for every layer would take longer than the layers. Any stretch of one draw is as good.
        kind, count = (output.device, output.dtype), output.numel()
        if len(drawn.get(kind, ())) < count + _NOISE_OFFSETS:
            drawn[kind] = (size * torch.randn(2 * count + _NOISE_OFFSETS, device=output.device)).to(output.dtype)
        first = int(torch.randint(len(drawn[kind]) - count, ()))
        return torch.addcmul(output, output, drawn[kind][first : first + count].view(output.shape))

    with ExitStack() as hooks:
        for module in model.base_model.modules():
            if isinstance(module, torch.nn.Linear) or type(module).__name__.endswith(also):
                hooks.enter_context(module.register_forward_hook(shake))
        yield
