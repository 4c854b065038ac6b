"""What a model's own files say about it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ModelFacts:
    """Holds only JSON types, so `ModelFacts(**json.loads(...))` restores one."""

    vocab_size: int  # the model's, which may be padded above the tokenizer's
    tokenizer_size: int
    eos_id: int | None  # the tokenizer's
    eos_ids: list[int]  # every id that ends an output
    special_ids: list[int]
    dtype: str  # the checkpoint's; vLLM serves float32 in 16 bits unless told otherwise
    moe: bool
    sampling_defaults: dict[str, int | float]  # under vLLM's names; `top_k` must be read back as an integer
    encoded: list[list[int]]
    context_length: int | None = None  # the model's; a server may be given a shorter one
    model_type: str = ""
    experts: dict[str, Any] | None = None  # layers, count, per_token and dense_layers, where the layout is known
    has_chat_template: bool = False
    remote_code: bool = False  # whether its own code was trusted
