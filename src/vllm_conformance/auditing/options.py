"""The options of an audit."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_conformance.contract.target import LogprobsMode, Precision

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
