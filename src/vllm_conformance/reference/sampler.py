"""What vLLM's sampler does to the logits before the temperature and the filters."""

import numpy as np
import torch
from torch import Tensor

from vllm_conformance.reference.jobs import Job


class Sampler:
    """For one job, whose rows it must be given in order: it keeps count of the tokens so far."""

    def __init__(self, job: Job) -> None:
        assert job.sampler is not None
        self._params, self._penalises = job.sampler, job.is_penalised
        # Penalties touch only the tokens of this sequence.
        self._columns, occurrences = np.unique(job.tokens, return_inverse=True)
        self._in_prompt = np.bincount(occurrences[: job.first_row + 1], minlength=len(self._columns)) > 0
        self._output = occurrences[job.first_row + 1 :]
        self._counts = np.zeros(len(self._columns), np.float32)
        self._generated = 0

    def edit(self, logits: Tensor) -> Tensor:
        """The next rows, which may be changed in place."""
        params = self._params
        if allowed := params.get("allowed_token_ids"):
            kept, logits = logits[:, allowed], torch.full_like(logits, -torch.inf)
            logits[:, allowed] = kept
        if biases := params.get("logit_bias"):
            logits[:, list(map(int, biases))] += logits.new_tensor(list(biases.values()))
        if (too_early := (params.get("min_tokens") or 0) - self._generated) > 0:
            logits[:too_early, params["stop_token_ids"]] = -torch.inf
        if self._penalises:
            logits[:, self._columns] = self._penalised(logits[:, self._columns])
        self._generated += len(logits)
        return logits

    def _penalised(self, logits: Tensor) -> Tensor:
        came = self._output[self._generated :][: len(logits)]
        steps = np.zeros((len(logits) + 1, len(self._columns)), np.float32)
        steps[0], steps[np.arange(len(came)) + 1, came] = self._counts, 1
        running = steps.cumsum(0)
        self._counts = running[-1].copy()
        counts = torch.from_numpy(running[:-1]).to(logits.device)
        seen = (counts > 0) | torch.from_numpy(self._in_prompt).to(logits.device)
        repetition, frequency, presence = (
            self._params[f"{name}_penalty"] for name in ("repetition", "frequency", "presence")
        )
        logits = torch.where(seen, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
        penalised: Tensor = logits - (frequency * counts + presence * (counts > 0))
        return penalised
