"""Measures what the server's precision can explain: the same sequences again, in that precision."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from vllm_conformance.reference.jobs import QUANTISED, Job, Scores
from vllm_conformance.reference.passes import plain_scores
from vllm_conformance.reference.wobble import rounding_noise

_ROUNDS_ANEW = 2**-9
"""Noise in every layer that moves a bfloat16 pass about as far as other bfloat16 kernels do."""


def is_estimated(model: Any, precision: str) -> bool:
    """Weights that a device map has offloaded are loaded anew for each pass, so they cannot be lowered."""
    offloaded = any(parameter.is_meta for parameter in model.parameters())
    return model.dtype != torch.float32 or precision in QUANTISED or offloaded


def with_rounding(model: Any, jobs: list[Job], scores: list[Scores], precision: str) -> list[Scores]:
    """This comes last, since it lowers the precision of the model's weights in place."""
    noise: AbstractContextManager[None] = nullcontext()
    if precision in QUANTISED:  # The norms and the residual stream keep their precision.
        noise = rounding_noise(model, QUANTISED[precision], also=("Experts",))
    elif is_estimated(model, precision):
        noise = rounding_noise(model, _ROUNDS_ANEW)
    else:
        # Buffers keep float32, as when transformers loads in that dtype: rotary frequencies need it.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(getattr(torch, precision))
    torch.manual_seed(0)
    with noise:
        again = plain_scores(model, [job if job.ids else replace(job, routing=None, drawn=()) for job in jobs])
    return [
        replace(first, rounded=second.values, replayed_rounded=second.replayed)
        for first, second in zip(scores, again, strict=True)
    ]
