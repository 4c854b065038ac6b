"""A spectrum stands for the whole vocabulary, so it is held to a plain sampler that has all of it."""

import numpy as np
import pytest
import torch

from vllm_conformance.reference.spectrum import Settings
from vllm_conformance.reference.tail import spectrum_of


def processed(logits, settings):
    logits = logits / settings.temperature
    logits[logits.softmax(1) < settings.min_p * logits.softmax(1).amax(1, keepdim=True)] = -torch.inf
    if settings.top_k:
        logits[logits < logits.topk(settings.top_k).values[:, -1:]] = -torch.inf
    ordered, ids = logits.sort()
    removed = ordered.softmax(1).cumsum(1) <= 1 - settings.top_p
    return logits.masked_fill(removed.scatter(1, ids, removed), -torch.inf).log_softmax(1)


@pytest.mark.parametrize(
    "settings",
    [
        Settings(),
        Settings(1.5),
        Settings(0.6, 20, 0.95),
        Settings(top_k=1000),
        Settings(top_p=0.9),
        Settings(min_p=0.05),
    ],
    ids=str,
)
def test_it_gives_the_logprobs_of_any_settings(settings):
    logits = 3 * torch.randn(40, 50_000, generator=torch.Generator().manual_seed(0))
    expected = processed(logits.double(), settings)
    tokens = expected.exp().multinomial(1, generator=torch.Generator().manual_seed(0))

    spectrum = spectrum_of(logits.clone(), tokens[:, 0].numpy())

    assert np.allclose(spectrum.logprobs(settings), expected.gather(1, tokens)[:, 0], atol=0.005)
    assert spectrum.rank.tolist() == (logits >= logits.gather(1, tokens)).sum(1).tolist()
