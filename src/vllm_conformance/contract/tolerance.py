"""How far two computations of one logprob may lie apart on a healthy server."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

# Floor and ceiling in nats, for bfloat16: one step of a logit between 16 and 32 is already 0.125.
_DENSE = {"token": (0.5, 1.5), "sequence": (0.12, 0.3), "mean": (0.06, 0.12), "bias": (0.02, 0.05)}
_MOE = {"token": (0.5, 1.5), "sequence": (0.2, 0.45), "mean": (0.12, 0.2), "bias": (0.02, 0.08)}
# Against transformers, by its dtype. There the server's own rounding shows in full, even where it repeats exactly.
_REFERENCE_DENSE = {"token": (1.0, 2.0), "sequence": (0.15, 0.3), "mean": (0.1, 0.15), "bias": (0.015, 0.05)}
_REFERENCE_MOE = {"token": (1.0, 2.0), "sequence": (0.25, 0.45), "mean": (0.15, 0.25), "bias": (0.03, 0.08)}
_REFERENCE_SCALE = {"float32": 1.0, "bfloat16": 1.5}
_TIMES_NOISE = {"token": 10.0, "sequence": 3.0, "mean": 1.5, "bias": 0.5}
_FLOOR_SCALE = {"float16": 0.5, "float32": 0.25}
_CASES_AT_FULL_STRENGTH = 2
_WIDENING_A_DECADE = 0.5
_ROUNDING = 1e-3
_MAX_SLACK = 0.5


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
    """Over many sequences. Its low ceiling keeps a fault that looks like noise from excusing itself."""
    bias: float
    """For the signed mean."""
    slack: float
    """For values inside one reply."""
    single_tokens_count: bool
    """False when the model is or may be MoE: a near-tie in a router can move one token's scores by any amount."""
    widening: float = 1.0
    """What the limits of a comparison are multiplied by."""

    def for_case(self, nth: int) -> Self:
        """A night makes thousands of comparisons, and at fixed limits some would fail by chance. A fault that is small
        and steady shows in the first cases, and one that is rare and gross in any."""
        return replace(self, widening=1 + _WIDENING_A_DECADE * math.log10(max(nth / _CASES_AT_FULL_STRENGTH, 1)))

    @classmethod
    def from_noise(cls, noise: float, dtype: str | None, moe: bool | None, overrides: Mapping[str, float]) -> Self:
        dense = moe is False
        return cls._clamped(noise, dense, _DENSE if dense else _MOE, _FLOOR_SCALE.get(dtype or "", 1.0), overrides, "")

    @classmethod
    def for_reference(cls, noise: float, reference_dtype: str, moe: bool, overrides: Mapping[str, float]) -> Self:
        ranges = _REFERENCE_MOE if moe else _REFERENCE_DENSE
        return cls._clamped(noise, not moe, ranges, _REFERENCE_SCALE[reference_dtype], overrides, "reference_")

    @classmethod
    def _clamped(
        cls,
        noise: float,
        dense: bool,
        ranges: Mapping[str, tuple[float, float]],
        floor_scale: float,
        overrides: Mapping[str, float],
        prefix: str,
    ) -> Self:
        limits = {
            name: overrides.get(prefix + name, min(max(_TIMES_NOISE[name] * noise, floor_scale * floor), ceiling))
            for name, (floor, ceiling) in ranges.items()
        }
        return cls(noise=noise, slack=min(_ROUNDING + 8 * noise, _MAX_SLACK), single_tokens_count=dense, **limits)
