"""What a model's own files say about it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ModelFacts:
    """What the config and the tokenizer of `--model` say. It holds only JSON types."""

    vocab_size: int
    """The model's, which may be padded above the tokenizer's."""
    tokenizer_size: int
    eos_id: int | None
    """The tokenizer's."""
    eos_ids: list[int]
    """Every id that ends an output."""
    special_ids: list[int]
    dtype: str
    """The checkpoint's; vLLM serves float32 in 16 bits unless told otherwise."""
    moe: bool
    sampling_defaults: dict[str, int | float]
    """Under vLLM's names; `top_k` must be read back as an integer."""
    encoded: list[list[int]]
    context_length: int | None = None
    """The model's; a server may be given a shorter one."""
    model_type: str = ""
    experts: dict[str, Any] | None = None
    """Layers, count, per_token and dense_layers, where the layout is known."""
    has_chat_template: bool = False
    remote_code: bool = False
    """Whether its own code was trusted."""
    quantisation: dict[str, Any] | None = None
    """The config's `quantization_config`."""
    media_ids: list[int] = field(default_factory=list)
    """Those that stand in a prompt for an image, a video or a sound."""
