"""Teacher-forced scoring, in batches, with full-vocabulary logits for only a few rows at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from vllm_conformance.reference.jobs import Job, Scores
from vllm_conformance.reference.tail import place_draws
from vllm_conformance.wire.completion import MASKED

BATCH_TOKENS = 1024
LOGIT_ROWS = 32


def batches(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Indexes of sequences of like length that fit one batch."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        too_ragged = bool(batch) and lengths[index] > 1.3 * lengths[batch[0]] + 2
        if batch and (too_ragged or (len(batch) + 1) * lengths[index] > BATCH_TOKENS):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def decode(model: Any, sequences: Sequence[list[int]]) -> Any:
    """The decoder's output. Padding is on the right, where no causal position can see it."""
    width = max(map(len, sequences))
    input_ids = torch.tensor([sequence + sequence[-1:] * (width - len(sequence)) for sequence in sequences])
    return model.base_model(input_ids=input_ids.to(model.device), use_cache=False)


def score(model: Any, decoded: Any, index: int, job: Job) -> Scores:
    """`index` is the job's sequence in the decoded batch."""
    scores = Scores([], [], [], [])
    for start in range(0, len(job.ids), LOGIT_ROWS):
        ids = job.ids[start : start + LOGIT_ROWS]
        first = job.first_row + start
        logits = _logits(model, decoded, decoded.last_hidden_state[index : index + 1, first : first + len(ids)])
        for row, wanted in enumerate(ids):
            own = logits[row]
            values = own if job.sampler is None else _processed(own, job, start + row)
            values = (values if job.logits else values.log_softmax(0)).clamp(min=MASKED)
            scores.values.append(values[wanted].tolist())
            scores.best.append(float(values.max()))
            scores.untempered.append(float(own[wanted[0]] - own.logsumexp(0)))
            scores.tempered.append(float((own / job.temperature).log_softmax(0)[wanted[0]]))
    for start in range(0, len(job.drawn), LOGIT_ROWS):
        places, tokens = torch.tensor(job.drawn[start : start + LOGIT_ROWS]).T
        logits = _logits(model, decoded, decoded.last_hidden_state[index : index + 1, job.first_row + places])
        scores.drawn.extend(place_draws(logits / job.temperature, torch.arange(len(tokens)), tokens).tolist())
    return scores


def _logits(model: Any, decoded: Any, hidden: Tensor) -> Tensor:
    """Runs the model's own head on these states, since some models scale or cap what their `lm_head` gives."""
    with patch.object(model.base_model, "forward", lambda *_, **__: replace(decoded, last_hidden_state=hidden)):
        logits: Tensor = model(input_ids=torch.zeros((1, 1), dtype=torch.long, device=model.device)).logits
    return logits[0].float().cpu()


def _processed(logits: Tensor, job: Job, generated: int) -> Tensor:
    """What vLLM's sampler does to the logits before its filters."""
    assert job.sampler is not None
    params, logits = job.sampler, logits.clone()
    prompt_length = job.first_row + 1
    if allowed := params.get("allowed_token_ids"):
        logits = torch.full_like(logits, -torch.inf).index_copy(0, torch.tensor(allowed), logits[allowed])
    for token_id, bias in params.get("logit_bias", {}).items():
        logits[int(token_id)] += bias
    if generated < params.get("min_tokens", 0):
        logits[params["stop_token_ids"]] = -torch.inf
    seen, penalty = sorted(set(job.tokens[: prompt_length + generated])), params["repetition_penalty"]
    logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    output = torch.tensor(job.tokens[prompt_length : prompt_length + generated], dtype=torch.long)
    counts = output.bincount(minlength=len(logits))
    logits -= params["frequency_penalty"] * counts + params["presence_penalty"] * (counts > 0)
    return logits / job.temperature
