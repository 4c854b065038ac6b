"""Sorts the vocabulary: where drawn tokens lie in their distributions, and what filters would remove."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vllm_conformance.reference.jobs import LADDERS
from vllm_conformance.reference.spectrum import Spectrum, band_edges


def place_draws(logits: Tensor, tokens: NDArray[np.int64]) -> Tensor:
    """A row of `Scores.drawn` for each row of tempered logits, and the token that was drawn from it."""
    count, size = logits.shape
    ascending = logits.softmax(1)
    own = ascending[np.arange(count), tokens][:, None]
    ascending = _sorted(ascending)
    # Summed from the least likely token on, a thin tail keeps its precision.
    tail = ascending.cumsum(1)
    whole, best = tail[:, -1:], ascending[:, -1:]
    top_k, top_p, min_p = (torch.tensor(ladder, device=logits.device) for ladder in LADDERS.values())
    removed = [
        (size - top_k).expand(count, -1),
        torch.searchsorted(tail, whole * (1 - top_p), right=True),
        torch.searchsorted(ascending, best * min_p),
    ]
    last_removed = torch.cat(removed, 1) - 1
    masses = tail.gather(1, last_removed.clamp(min=0)) * (last_removed >= 0)
    no_likelier = torch.searchsorted(ascending, own, right=True)
    return torch.cat([size - no_likelier + 1, own, whole - tail.gather(1, no_likelier - 1), own / best, masses], 1)


def spectrum_of(logits: Tensor, tokens: NDArray[np.int64]) -> Spectrum:
    """It spoils the logits."""
    count, size = logits.shape
    own, edges = logits[np.arange(count), tokens], band_edges(size)
    ascending = _sorted(logits)
    levels = ascending[:, size - 1 - (edges[:-1] + edges[1:] - 1) // 2]
    rank = size + 1 - torch.searchsorted(ascending, own[:, None], right=True)[:, 0]
    return Spectrum(levels.cpu().numpy(), own.cpu().numpy(), rank.cpu().numpy(), size)


def _sorted(rows: Tensor) -> Tensor:
    """Perhaps in place."""
    if not rows.is_cpu:
        return rows.sort().values
    rows.numpy().sort()  # numpy's is many times as fast.
    return rows
