"""The options of an audit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_conformance.contract.target import LogprobsMode, Precision
from vllm_conformance.contract.tolerance import MOST_NOISE
from vllm_conformance.errors import ConformanceError
from vllm_conformance.reference.launch import DEVICES, DTYPES, is_device

MODES = {
    str(mode): mode
    for mode in (LogprobsMode(processed, logits) for logits in (False, True) for processed in (False, True))
}
PRECISIONS = {
    **{dtype: Precision(dtype) for dtype in ("bfloat16", "float16", "float32")},
    "8-bit": Precision(quantised="8-bit weights or cache", bits=8),
    "4-bit": Precision(quantised="4-bit weights", bits=4),
}
USUAL_NOISE = 0.07
"""There is no server whose noise could be measured, so this much is excused. It is a little more than a noisy GPU's."""


@dataclass(frozen=True)
class AuditOptions:
    models: Sequence[str]
    """The first should have generated the rollouts. The others are tried where it does not fit."""
    models_file: Path | None = None
    sampling: dict[str, Any] | None = None
    logprobs_mode: str | None = None
    precision: str = "bfloat16"
    noise: float = USUAL_NOISE
    budget: float | None = None
    """In minutes."""
    seed: int = 0
    reference: str = "auto"
    reference_dtype: str = "auto"
    max_kl: float | None = None
    waivers: Path | None = None
    baseline: Path | None = None
    out: Path | None = None
    command: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        """They may come from the Python API, which no parser has checked."""
        problems = {
            "A model is needed, and none of them may be empty.": not (self.models and all(map(str.strip, self.models))),
            f"The logprobs mode must be one of {', '.join(MODES)}.": self.logprobs_mode not in (None, *MODES),
            f"The precision must be one of {', '.join(PRECISIONS)}.": self.precision not in PRECISIONS,
            f"The noise must be from 0 to {MOST_NOISE}.": not 0 <= self.noise <= MOST_NOISE,
            "The budget must be a positive number of minutes.": self.budget is not None and not 0 < self.budget < 1e99,
            "The largest KL must be a positive number.": self.max_kl is not None and not 0 < self.max_kl < math.inf,
            f"The reference's dtype must be one of {', '.join(DTYPES)}.": self.reference_dtype not in DTYPES,
            f"The reference must be one of {DEVICES}.": not is_device(self.reference),
            "An audit compares the rollouts with transformers, so --reference cannot be off.": self.reference == "off",
        }
        for problem in filter(problems.__getitem__, problems):
            raise ConformanceError(problem)
