"""Measures how far rounding alone can move one sequence's scores.

On odd input, such as one word repeated or a run of special tokens, a model can sit on an edge where a rounding error
grows to several nats. A sequence that disagrees is therefore run again with rounding-sized noise in every layer, and
each of its positions is allowed what the reference itself then moves.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from vllm_conformance.reference.jobs import Job

_RELATIVE_NOISE = 2**-8
_WORTH_A_LOOK = 0.5
_MEAN_WEIGHT = 4  # A sequence is judged by its mean too, against a lower limit.
_SHORT, _LONGEST = 200, 1100


def replicas(job: Job) -> int:
    return 8 if len(job.tokens) <= _SHORT else 2


def disagreement(job: Job, values: Sequence[Sequence[float]]) -> float:
    rows = (torch.tensor(served) - torch.tensor(row) for served, row in zip(job.served, values, strict=True))
    # Filters rescale processed scores, which only shifts them.
    sizes = [(row - row.mean() if job.sampler else row).abs() for row in rows]
    if not sizes:
        return 0.0
    return max(float(torch.cat(sizes).max()), _MEAN_WEIGHT * float(torch.cat(sizes).mean()))


def worth_measuring(jobs: Sequence[Job], disagreements: Sequence[float]) -> list[int]:
    """Edges are rare, so only the worst few: on a server that is wrong everywhere, more would only take time."""
    suspects = [
        index for index, job in enumerate(jobs) if disagreements[index] > _WORTH_A_LOOK and len(job.tokens) <= _LONGEST
    ]
    return sorted(suspects, key=lambda index: -disagreements[index])[: 16 + len(jobs) // 25]


def spread(values: Sequence[Sequence[float]], shaken: Sequence[Sequence[Sequence[float]]]) -> list[float]:
    """For each position, the most that any of its scores moved."""
    return [
        max(abs(moved - value) for replica in shaken for moved, value in zip(replica[index], row, strict=True))
        for index, row in enumerate(values)
    ]


@contextmanager
def rounding_noise(
    model: Any, size: float = _RELATIVE_NOISE, also: tuple[str, ...] = ("Norm", "DecoderLayer")
) -> Iterator[None]:
    """On the output of each linear module, and `also` of those whose type's name ends so."""

    def shake(module: Any, inputs: Any, output: Any) -> Tensor | None:
        if not isinstance(output, Tensor):
            return None
        return (output * (1 + size * torch.randn_like(output, dtype=torch.float32))).to(output.dtype)

    with ExitStack() as hooks:
        for module in model.base_model.modules():
            if isinstance(module, torch.nn.Linear) or type(module).__name__.endswith(also):
                hooks.enter_context(module.register_forward_hook(shake))
        yield
