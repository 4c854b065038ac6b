"""Teacher-forced passes over short sequences, in batches."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from vllm_conformance.reference.jobs import Job, Scores
from vllm_conformance.reference.reading import LOGIT_ROWS as LOGIT_ROWS
from vllm_conformance.reference.reading import Reader

BATCH_TOKENS = 1024
_MOST_PADDING = 1.15


def batches(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Indexes of sequences of like length that fit one batch."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        too_ragged = bool(batch) and lengths[index] > _MOST_PADDING * lengths[batch[0]] + 2
        if batch and (too_ragged or (len(batch) + 1) * lengths[index] > BATCH_TOKENS):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def input_device(model: Any) -> Any:
    """Offloaded weights have no device of their own, and their hooks fetch the input."""
    return "cpu" if model.device.type == "meta" else model.device


def decode(model: Any, sequences: Sequence[list[int]]) -> Any:
    """The decoder's output. Padding is on the right, where no causal position can see it."""
    width = max(map(len, sequences))
    input_ids = np.array([sequence + sequence[-1:] * (width - len(sequence)) for sequence in sequences], np.int64)
    return model.base_model(input_ids=torch.from_numpy(input_ids).to(input_device(model)), use_cache=False)


@torch.no_grad()
def score(model: Any, decoded: Any, index: int, job: Job) -> Scores:
    """`index` is the job's sequence in the decoded batch."""
    reader = Reader(model, [job], [index])
    reader.read(decoded)
    return reader.scores()[0]
