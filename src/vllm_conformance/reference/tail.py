"""Places drawn tokens in their distributions, and weighs what each filter of the ladders would remove."""

import numpy as np
import torch
from torch import Tensor

from vllm_conformance.reference.jobs import LADDERS


def place_draws(logits: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
    """A row of `Scores.drawn` for each of the tokens, which was drawn from that row of the tempered logits."""
    size = logits.shape[1]
    probabilities = logits.softmax(1)
    ascending = _sorted(probabilities)
    # The mass of the n least likely tokens, for each n. Summed from that end, a thin tail keeps its precision.
    tail = torch.nn.functional.pad(ascending.cumsum(1), (1, 0))
    whole, best = tail[:, -1:], ascending[:, -1:]
    top_k, top_p, min_p = (torch.tensor(ladder, device=logits.device) for ladder in LADDERS.values())
    removed = [
        (size - top_k).clamp(min=0).expand(len(logits), -1),
        torch.searchsorted(tail, whole * (1 - top_p), right=True) - 1,
        torch.searchsorted(ascending, best * min_p),
    ]
    own = probabilities[rows, tokens]
    no_likelier = _count_up_to(ascending, rows, own)
    likelier = whole[rows, 0] - tail[rows, no_likelier]
    places = torch.stack([size - no_likelier + 1, own, likelier, own / best[rows, 0]], 1)
    return torch.cat([places, tail.gather(1, torch.cat(removed, 1))[rows]], 1)


def _sorted(values: Tensor) -> Tensor:
    """On a CPU, numpy sorts some twenty times as fast."""
    return torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values


def _count_up_to(ascending: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """A binary search in each value's own row. Hundreds may share a row, which must not be copied for each."""
    count, size = torch.zeros_like(rows), ascending.shape[1]
    for bit in reversed(range(size.bit_length())):
        more = (count + 2**bit).clamp(max=size)
        count = torch.where(ascending[rows, more - 1] <= values, more, count)
    return count
