"""Megatron's chat route imitates vLLM's, but asks for token ids and returns them under names of its own.

It is written from Megatron's source, and has never met a live server. `prevent_retokenization` is turned off, so the
way it splices an earlier turn's ids into the prompt is not checked. A server from before pull request 5276 fails
`chat.ids-on-request`, `chat.ignore-eos` and `chat.megatron-fields`.
"""

from collections.abc import Mapping
from typing import Any

BEFORE_5276 = "megatron-before-5276"
SCHEMAS = {
    BEFORE_5276: "megatron-chat-response-before-5276",
    "megatron-5276": "megatron-chat-response-5276",
    "megatron-0.21": "megatron-chat-response-0.21",
}
"""By flavour. 5276 is the pull request to Megatron-LM, and 0.21 the release of megatron-core."""

MOVED_FIELDS = ("prompt_token_ids", "generation_token_ids", "generation_log_probs", "raw_text")
"""That pull request took these off the choice."""

_EPOCH_FIELDS = ("policy_epoch", "kv_cache_epoch", "num_evictions")
_VLLM_ONLY = ("return_token_ids", "return_tokens_as_token_ids", "cache_salt")


def flavour_of(document: Mapping[str, Any]) -> str | None:
    """Of the reply to a request for token ids; `None` if it is not Megatron's."""
    match document:
        case {"choices": [{"generation_token_ids": _}, *_]}:
            return BEFORE_5276
        case {"choices": [{"message": {"generation_token_ids": _} as message}, *_]}:
            return "megatron-5276" if any(name in message for name in _EPOCH_FIELDS) else "megatron-0.21"
    return None


def own_request(body: Mapping[str, Any]) -> dict[str, Any]:
    # `prevent_retokenization` turns the ids on too, and is mostly on by default.
    flags = {"return_tokenized_data": bool(body.get("return_token_ids")), "prevent_retokenization": False}
    return flags | {name: value for name, value in body.items() if name not in _VLLM_ONLY}


def vllm_request(body: Mapping[str, Any]) -> dict[str, Any]:
    return {**body, "return_token_ids": bool(body.get("return_tokenized_data") or body.get("prevent_retokenization"))}


def vllm_reply(document: dict[str, Any]) -> dict[str, Any]:
    """Of a reply that fits its schema."""
    choices = [
        choice
        | {
            "token_ids": choice["message"].get("generation_token_ids"),
            "message": choice["message"] | {"reasoning": choice["message"].get("reasoning_content")},
        }
        for choice in document["choices"]
    ]
    return document | {"choices": choices, "prompt_token_ids": choices[0]["message"].get("prompt_token_ids")}
