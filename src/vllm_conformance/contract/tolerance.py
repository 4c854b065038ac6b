"""How far two computations of one logprob may lie apart on a healthy server.

There are two sets of limits. A scenario compares two of the server's own answers before there is a reference, so its
limits come from the server's measured noise (`from_noise`). The reference knows what rounding does to the very tokens
that it compares, so its limits are tighter (`fitted`). An entry in models.yaml can replace any limit of either set.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

SLACK = 1e-3
"""A token is drawn from the logits that its logprobs report, so inside a reply there is only float32's rounding."""

MOST_NOISE = 0.1
"""The reference excuses no more noise than this, so that a fault which looks like noise cannot excuse itself."""

# The floor and ceiling of each limit for a server against itself, in nats, for bfloat16. The floor is needed because
# decoding and prefill can differ even where repeats do not: one step of a logit between 16 and 32 is already 0.125.
# The ceiling keeps a fault that looks like noise from excusing itself. They rest on CPU figures, unverified on a GPU.
_DENSE = {"token": (0.5, 1.5), "sequence": (0.12, 0.3), "mean": (0.06, 0.12), "bias": (0.02, 0.05)}
_MOE = {"token": (0.5, 1.5), "sequence": (0.2, 0.45), "mean": (0.12, 0.2), "bias": (0.02, 0.08)}
_FLOOR_SCALE = {"float16": 0.5, "float32": 0.25}

_REFERENCE_FLOORS = {"token": 0.1, "sequence": 0.02, "mean": 0.005, "bias": 0.003}
_FAR_TAIL = 10
"""The limit for one token also follows the tenth largest healthy difference."""
_TYPICAL_ROUNDING = {"float32": 0.06, "bfloat16": 0.09}


@dataclass(frozen=True)
class Tolerance:
    """How far, in nats, two computations of the same logprobs may lie apart on this server."""

    noise: float
    """Root mean square difference between repeats of one request, alone and in a batch."""
    token: float
    """For one token."""
    sequence: float
    """For the mean over one sequence."""
    mean: float
    """Over many sequences."""
    bias: float
    """For the signed mean."""
    slack: float
    """For values inside one reply. Noise does not change it."""
    single_tokens_count: bool
    """False when the model is or may be MoE: a near-tie in a router can move one token's scores by any amount."""
    widening: float = 1.0
    """What the limits of a comparison are multiplied by. It is above 1 for a quantised server."""
    given: tuple[str, ...] = ()
    """The limits that the model's entry has set."""

    def for_case(self, nth: int) -> Self:
        """Wider limits for the `nth` case of a loop of your own. A run confirms its suspects instead."""
        return replace(self, widening=self.widening * (1 + math.log10(max(nth / 2, 1)) / 2))

    def fitted(self, explained: Sequence[float] | NDArray[np.float64]) -> Self:
        """The limits for some tokens, from the sizes of the differences that rounding and noise make in those."""
        if not len(explained):
            return self
        ordered = np.sort(explained)  # np.quantile takes several times as long on a short sequence.
        mean, tail = (
            float(ordered.mean()),
            float(np.interp(0.99 * (len(ordered) - 1), np.arange(len(ordered)), ordered)),
        )
        # The more tokens there are, the larger the worst difference gets. The tenth worst grows with it.
        far_tail = float(ordered[-_FAR_TAIL]) if len(ordered) > _FAR_TAIL else 0.0
        limits = {"token": max(5 * tail, 3 * far_tail), "sequence": 3 * mean, "mean": 1.5 * mean, "bias": mean / 4}
        return self._with({name: max(limit, _REFERENCE_FLOORS[name]) for name, limit in limits.items()})

    def allowing(self, noise: float) -> Self:
        """For a server against itself, where it was seen to have more noise. The ceilings still hold."""
        wider = self.from_noise(noise, "float32", not self.single_tokens_count, {})
        return self._with({name: max(getattr(self, name), getattr(wider, name)) for name in _DENSE})

    @classmethod
    def from_noise(cls, noise: float, dtype: str | None, moe: bool | None, overrides: Mapping[str, float]) -> Self:
        """For a server against itself. An unknown dtype counts as bfloat16."""
        ranges, scale = _DENSE if moe is False else _MOE, _FLOOR_SCALE.get(dtype or "", 1.0)
        # Noise alone averages to zero. But a token that it lifts is picked more often, a bias of about its square.
        measured = {"token": 10 * noise, "sequence": 3 * noise, "mean": 1.5 * noise, "bias": 2 * noise**2}
        limits = {name: min(max(measured[name], scale * floor), ceiling) for name, (floor, ceiling) in ranges.items()}
        return cls._given(noise, moe, overrides, "")._with(limits)

    @classmethod
    def for_reference(cls, noise: float, reference_dtype: str, moe: bool, overrides: Mapping[str, float]) -> Self:
        """For a typical model in bfloat16, until it is `fitted` to the one at hand."""
        return cls._given(noise, moe, overrides, "reference_").fitted([_TYPICAL_ROUNDING[reference_dtype]])

    @classmethod
    def _given(cls, noise: float, moe: bool | None, overrides: Mapping[str, float], prefix: str) -> Self:
        given = tuple(name for name in _DENSE if prefix + name in overrides)
        token, sequence, mean, bias = (overrides.get(prefix + name, 0.0) for name in _DENSE)
        return cls(noise, token, sequence, mean, bias, SLACK, single_tokens_count=moe is False, given=given)

    def _with(self, limits: Mapping[str, float]) -> Self:
        token, sequence, mean, bias = (getattr(self, name) if name in self.given else limits[name] for name in _DENSE)
        return replace(self, token=token, sequence=sequence, mean=mean, bias=bias)
