"""Runs the decoder over a sequence of any length, a chunk at a time. Only the cache grows with the length.

The result is that of one plain pass, also with sliding windows, recurrent layers and routing replay. A model that fails
a small trial of this takes each sequence whole, with no bound on its memory. Chunks have not been run on a GPU.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from vllm_conformance.reference.attention import unmasked_attention
from vllm_conformance.reference.forward import BATCH_TOKENS, decode, input_device

CHUNK_TOKENS = 2048
_MOST_CELLS = 2**26
"""Of a chunk's mask or, where attention builds its scores, of those."""
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # They differ by release and by model.
_TRIAL_CHUNK = 8


class Decoder:
    def __init__(self, model: Any, longest: int) -> None:
        self.model = model
        config = model.config.get_text_config()
        self._score_matrices = 1 if config._attn_implementation == "sdpa" else getattr(config, "num_attention_heads", 1)
        self._stretching = [each for each in model.modules() if _stretches(each)]
        self._unstretched = min((_trained_length(each) for each in self._stretching), default=longest)
        self._tokens: Sequence[int] = ()
        self._cache: dict[str, Any] = {}
        self.continues = longest <= BATCH_TOKENS // 2 or self._continues_rightly()
        """If not, each sequence takes one pass, whatever its length."""

    def is_stretched(self, length: int) -> bool:
        """Whether the positions of a sequence this long are encoded by its length, so that it can share no pass."""
        return length > self._unstretched

    def goes_alone(self, length: int) -> bool:
        return length > BATCH_TOKENS // 2 or self.is_stretched(length)

    def forget(self) -> None:
        self._tokens, self._cache = (), {}

    def chunks(self, sequences: Sequence[list[int]], needed_from: int = 0) -> Iterator[tuple[int, Any]]:
        """Each chunk's first position and output. Before `needed_from`, the last sequence's cache serves if it can."""
        tokens = sequences[0]
        with self._encoding_positions(max(map(len, sequences))):
            if len(sequences) > 1 or not (self.continues and self.goes_alone(len(tokens))):
                yield 0, decode(self.model, sequences)
                return
            start = self._keep_shared(tokens, needed_from)
            while start < len(tokens):
                size = min(CHUNK_TOKENS, max(_MOST_CELLS // (self._score_matrices * (start + CHUNK_TOKENS)), 1))
                yield start, self._continue(tokens[start : start + size])
                start += size
        self._tokens = () if self.is_stretched(len(tokens)) else tokens

    def _continue(self, tokens: list[int]) -> Any:
        input_ids = torch.tensor([tokens], device=input_device(self.model))
        with unmasked_attention():
            decoded = self.model.base_model(input_ids=input_ids, use_cache=True, **self._cache)
        self._cache = {name: decoded[name] for name in decoded if name in _CACHE_NAMES}
        return decoded

    def _keep_shared(self, tokens: list[int], most: int) -> int:
        """Cuts the cache back to the tokens that both sequences begin with. A window or a state cannot be cut."""
        most = 0 if self.is_stretched(len(tokens)) else min(most, len(self._tokens))
        shared = int(np.append(np.not_equal(tokens[:most], self._tokens[:most]), True).argmax())
        cache: Any = next(iter(self._cache.values()), None)
        if not shared or {type(layer) for layer in getattr(cache, "layers", ())} != {DynamicLayer}:
            self.forget()
            return 0
        if excess := len(self._tokens) - shared:
            cache.crop(-excess)
        self._tokens = ()
        return shared

    def _continues_rightly(self) -> bool:
        """Some recurrent layers use their cache only for single tokens, and silently start afresh otherwise."""
        tokens = list(range(100, 100 + 3 * _TRIAL_CHUNK))
        whole = decode(self.model, [tokens]).last_hidden_state[0].float()
        try:
            parts = [self._continue(tokens[start:][:_TRIAL_CHUNK]) for start in range(0, len(tokens), _TRIAL_CHUNK)]
        except Exception:  # Or they fail, each in its own way.
            return False
        finally:
            self.forget()
        errors = (torch.cat([each.last_hidden_state[0] for each in parts]) - whole).norm(dim=1) / whole.norm(dim=1)
        if self.model.dtype == torch.float32:
            return bool(errors.max() < 1e-3)
        return bool(errors[_TRIAL_CHUNK:].median() < 0.05)  # Rounding may change a token's experts.

    @contextmanager
    def _encoding_positions(self, length: int) -> Iterator[None]:
        with ExitStack() as patches:
            for rotary in self._stretching:
                patches.enter_context(patch.object(rotary, "forward", partial(_as_part_of, length, rotary.forward)))
            yield


def _stretches(module: Any) -> bool:
    """Dynamic NTK and LongRoPE pick their frequencies by the last position that they are shown."""
    return any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope"))


def _trained_length(rotary: Any) -> int:
    parameters = rotary.config.rope_parameters
    by_layer_type = [each for each in (parameters, *parameters.values()) if isinstance(each, dict)]
    lengths = (each.get("original_max_position_embeddings") for each in by_layer_type)
    return int(min([rotary.config.max_position_embeddings, *filter(None, lengths)]))


def _as_part_of(length: int, forward: Any, states: Tensor, position_ids: Tensor, *more: Any, **named: Any) -> Any:
    """The rotary embedding that a fresh model would give these positions in one pass over the whole sequence."""
    first = torch.zeros_like(position_ids[..., :1])
    forward(states, first, *more, **named)  # It keeps a longer sequence's frequencies until it sees a short one.
    embedding = forward(states, torch.cat([position_ids, first + length - 1], -1), *more, **named)
    return tuple(each[..., :-1, :] for each in embedding)
