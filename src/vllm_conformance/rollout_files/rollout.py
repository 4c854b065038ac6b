"""One saved rollout, in one form for every trainer."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from vllm_conformance.wire.table import Flags, Floats, Integers


@dataclass(frozen=True, eq=False)
class Rollout:
    file: str
    line: int
    """From 1. In a file without lines, the number of the sample."""
    prompt_ids: list[int]
    """Without padding, and never empty."""
    token_ids: list[int]
    """All that follows the prompt, tool tokens too, without padding."""
    logprobs: Floats
    """The engine's, as saved. There should be one for each of `token_ids`."""
    id: str | int | None = None
    loss_mask: Flags | None = None
    """One for each of `token_ids`. Where it is false, as on a tool's tokens, the logprobs mean nothing."""
    finish_reason: str | None = None
    """In vLLM's words."""
    sampling_params: dict[str, Any] | None = None
    trainer_logprobs: Floats | None = None
    """One for each of `token_ids`."""
    routed_experts: str | None = None
    """As vLLM sends it: a `.npy` file in base64."""
    trainer: str | None = None
    """Whose format it was read from, such as `vime`. `None` for our own."""

    @property
    def trained(self) -> Integers:
        """The places in `token_ids` that count."""
        return np.arange(len(self.token_ids)) if self.loss_mask is None else np.flatnonzero(self.loss_mask)


@dataclass(frozen=True)
class Damage:
    """A line or a sample that could not be read."""

    file: str
    line: int
    problem: str


@dataclass(frozen=True)
class Unstarted:
    """A sample or an episode that was aborted, or failed, before it had a token. It is only counted."""

    line: int


Found = Rollout | Damage | Unstarted
