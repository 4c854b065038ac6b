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

REPLICAS = 8
_RELATIVE_NOISE = 2**-8
_WORTH_A_LOOK = 0.5


def disagrees(job: Job, values: Sequence[Sequence[float]]) -> bool:
    for served, reference in zip(job.served, values, strict=True):
        differences = torch.tensor(served) - torch.tensor(reference)
        # Filters rescale processed scores, which only shifts them.
        if (differences - differences.mean() if job.sampler else differences).abs().max() > _WORTH_A_LOOK:
            return True
    return False


def most_to_measure(jobs: int) -> int:
    """Edges are rare. If more sequences than this disagree, the server is wrong, and measuring would only take time."""
    return 16 + jobs // 8


def spread(values: Sequence[Sequence[float]], replicas: Sequence[Sequence[Sequence[float]]]) -> list[float]:
    """For each position, the most that any of its scores moved."""
    return [
        max(abs(moved - value) for replica in replicas for moved, value in zip(replica[index], row, strict=True))
        for index, row in enumerate(values)
    ]


@contextmanager
def rounding_noise(model: Any) -> Iterator[None]:
    def shake(module: Any, inputs: Any, output: Any) -> Tensor | None:
        return output * (1 + _RELATIVE_NOISE * torch.randn_like(output)) if isinstance(output, Tensor) else None

    with ExitStack() as hooks:
        for module in model.base_model.modules():
            if isinstance(module, torch.nn.Linear) or type(module).__name__.endswith(("Norm", "DecoderLayer")):
                hooks.enter_context(module.register_forward_hook(shake))
        yield
