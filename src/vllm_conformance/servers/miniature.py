"""Miniature Qwen3 and Qwen3-MoE models, built offline from a seed.

Their text is noise, but they run vLLM's real Qwen3 code in a few megabytes. Like Qwen3, they have two EOS ids,
sampling defaults, and a chat template with thinking and tools.
"""

from __future__ import annotations

import json
import tempfile
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from string import ascii_lowercase
from typing import TYPE_CHECKING, Any, Literal

from vllm_conformance.resources import FIXTURES
from vllm_conformance.servers.cache import cache_folder, cache_key, unwritable

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from tokenizers import Tokenizer

CHAT_TEMPLATE = FIXTURES / "chat_templates" / "mini-qwen3.jinja"

# Raise this when a change here alters the files: it retires the cached copies.
_RECIPE = 2

_END_OF_TEXT, _TURN_START, _TURN_END = _SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_ADDED_TOKENS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_SPACE = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"  # byte-level BPE's spelling of 0x20

_VOCABULARY = 1664  # above the tokenizer's length, as in the real Qwen3
_CONTEXT = 32768
_HIDDEN, _LAYERS, _FEED_FORWARD = 128, 4, 256
_HEADS, _KEY_VALUE_HEADS, _HEAD_SIZE = 4, 2, 64
_EXPERTS, _EXPERTS_PER_TOKEN, _EXPERT_SIZE, _DENSE_LAYERS = 16, 4, 64, (1,)

# Default initialisation gives flat logits, routing and attention, which hide faults.
_HEAD_GAIN, _ROUTER_GAIN, _QUERY_KEY_GAIN = 3.0, 1.5, 1.2
_SHARP_QUERY_KEY_GAIN = 1.7  # Among thousands of tokens, the usual gain attends to all alike, and so to no position.


@dataclass(frozen=True)
class Miniature:
    architecture: Literal["qwen3", "qwen3-moe"]
    seed: int = 0
    sharp: bool = False

    @property
    def moe(self) -> bool:
        return self.architecture == "qwen3-moe"


def miniature_folder(miniature: Miniature) -> Path:
    """Return the model's folder in the cache, building it first if it is not there."""
    key = cache_key(_RECIPE, miniature, CHAT_TEMPLATE.read_bytes())
    folder = cache_folder("miniatures") / f"mini-{miniature.architecture}-{key}"
    if folder.is_dir():
        return folder
    try:
        with tempfile.TemporaryDirectory(prefix=".building-", dir=folder.parent) as scratch:
            draft = Path(scratch, "model")
            draft.mkdir()
            _write_model(miniature, draft)
            draft.rename(folder)
    except OSError as error:
        if not folder.is_dir():  # else another process finished first, with the same files
            raise unwritable(folder.parent, error) from error
    return folder


def _write_model(miniature: Miniature, folder: Path) -> None:
    from safetensors.numpy import save

    tokenizer = _tokenizer()
    end_of_text, turn_end = tokenizer.token_to_id(_END_OF_TEXT), tokenizer.token_to_id(_TURN_END)
    documents = {
        "config.json": _config(miniature) | {"bos_token_id": end_of_text, "eos_token_id": turn_end},
        "generation_config.json": {
            "bos_token_id": end_of_text,
            "pad_token_id": end_of_text,
            "eos_token_id": [turn_end, end_of_text],
            "do_sample": True,
            "temperature": 0.6,
            "top_k": 20,
            "top_p": 0.95,
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": _TURN_END,
            "pad_token": _END_OF_TEXT,
            "additional_special_tokens": [_TURN_START],
            "clean_up_tokenization_spaces": False,
            "model_max_length": _CONTEXT,
            "chat_template": CHAT_TEMPLATE.read_text(encoding="utf-8"),
        },
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document, indent=2), encoding="utf-8")
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    weights = _weights(miniature, tokenizer.get_vocab_size())
    (folder / "model.safetensors").write_bytes(save(weights, metadata={"format": "pt"}))


def _tokenizer() -> Tokenizer:
    """Byte-level BPE in which a space and up to two lower-case letters are always one token."""
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

    spaced_letters = [_SPACE + letter for letter in ascii_lowercase]
    merges = [
        *product([_SPACE], ascii_lowercase),
        *product(spaced_letters, ascii_lowercase),
        *product(ascii_lowercase, ascii_lowercase),
    ]
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + [left + right for left, right in merges]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(_SPECIAL_TOKENS))
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in _ADDED_TOKENS])
    return tokenizer


def _config(miniature: Miniature) -> dict[str, Any]:
    dense = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "vocab_size": _VOCABULARY,
        "max_position_embeddings": _CONTEXT,
        "hidden_size": _HIDDEN,
        "hidden_act": "silu",
        "intermediate_size": _FEED_FORWARD,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KEY_VALUE_HEADS,
        "head_dim": _HEAD_SIZE,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1_000_000.0,
        "tie_word_embeddings": False,
    }
    if not miniature.moe:
        return dense
    return dense | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_experts": _EXPERTS,
        "num_experts_per_tok": _EXPERTS_PER_TOKEN,
        "moe_intermediate_size": _EXPERT_SIZE,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": list(_DENSE_LAYERS),
    }


def _weights(miniature: Miniature, tokenizer_size: int) -> dict[str, NDArray[np.float32]]:
    import numpy as np

    # Unlike Generator's, RandomState's stream is frozen, so every machine builds the same model.
    random = np.random.RandomState(miniature.seed)
    weights = {"model.embed_tokens": random.normal(size=(_VOCABULARY, _HIDDEN))}

    def linear(name: str, inputs: int, outputs: int, gain: float = 1.0) -> None:
        weights[name] = random.normal(scale=gain / inputs**0.5, size=(outputs, inputs))

    def norm(name: str, size: int, gain: float = 1.0) -> None:
        weights[name] = gain * random.normal(loc=1.0, scale=0.1, size=size)

    def feed_forward(name: str, size: int) -> None:
        linear(f"{name}.gate_proj", _HIDDEN, size)
        linear(f"{name}.up_proj", _HIDDEN, size)
        linear(f"{name}.down_proj", size, _HIDDEN)

    attention_gain = _SHARP_QUERY_KEY_GAIN if miniature.sharp else _QUERY_KEY_GAIN
    for index in range(_LAYERS):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm", _HIDDEN)
        norm(f"{layer}.post_attention_layernorm", _HIDDEN)
        norm(f"{layer}.self_attn.q_norm", _HEAD_SIZE, attention_gain)
        norm(f"{layer}.self_attn.k_norm", _HEAD_SIZE, attention_gain)
        linear(f"{layer}.self_attn.q_proj", _HIDDEN, _HEADS * _HEAD_SIZE)
        linear(f"{layer}.self_attn.k_proj", _HIDDEN, _KEY_VALUE_HEADS * _HEAD_SIZE)
        linear(f"{layer}.self_attn.v_proj", _HIDDEN, _KEY_VALUE_HEADS * _HEAD_SIZE)
        linear(f"{layer}.self_attn.o_proj", _HEADS * _HEAD_SIZE, _HIDDEN)
        if miniature.moe and index not in _DENSE_LAYERS:
            linear(f"{layer}.mlp.gate", _HIDDEN, _EXPERTS, _ROUTER_GAIN)
            for expert in range(_EXPERTS):
                feed_forward(f"{layer}.mlp.experts.{expert}", _EXPERT_SIZE)
        else:
            feed_forward(f"{layer}.mlp", _FEED_FORWARD)
    norm("model.norm", _HIDDEN)
    linear("lm_head", _HIDDEN, _VOCABULARY, _HEAD_GAIN)
    weights["lm_head"][tokenizer_size:] *= 0.1  # a trained model rarely picks its padding rows

    # numpy has no bfloat16. A float32 with 16 low zero bits converts to one without rounding.
    return {
        f"{name}.weight": (values.astype(np.float32).view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)
        for name, values in weights.items()
    }
