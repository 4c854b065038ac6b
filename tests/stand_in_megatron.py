"""A stand-in for Megatron, which needs a GPU: a proxy fault that gives a real vLLM's chat Megatron's routes and shapes.

It follows our reading of Megatron's source, so it tests our side only and proves nothing about Megatron.
"""

from proxy import Raw

BEFORE, AFTER, RELEASED = FLAVOURS = ("megatron-before-5276", "megatron-5276", "megatron-0.21")

_READ = (
    "messages",
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "n",
    "logprobs",
    "top_logprobs",
    "chat_template_kwargs",
)
_MINIATURE_EOS = 1636


def reshaped(reply, asked, flavour):
    """vLLM's reply with ids, as Megatron would give it for the request `asked`."""
    choices = [_choice(choice, reply["prompt_token_ids"], asked, flavour) for choice in reply["choices"]]
    usage = {name: reply["usage"][name] for name in ("prompt_tokens", "completion_tokens", "total_tokens")}
    return {name: reply[name] for name in ("id", "object", "created")} | {
        "model": "EMPTY",
        "choices": choices,
        "usage": usage,
    }


def _choice(choice, prompt_ids, asked, flavour):
    content, reasoning = choice["message"]["content"], choice["message"].get("reasoning")
    message = {"role": "assistant", "content": content if flavour == RELEASED else content or ""}
    message |= {"reasoning_content": reasoning} if reasoning else {}
    ids = {"prompt_token_ids": prompt_ids, "generation_token_ids": choice["token_ids"]}
    logprobs = {
        "generation_log_probs": choice["logprobs"] and [entry["logprob"] for entry in choice["logprobs"]["content"]]
    }
    text = {"raw_text": (reasoning or "") + (content or "")}
    if flavour == BEFORE or asked.get("return_tokenized_data") or asked.get("prevent_retokenization", True):
        message |= ids | logprobs
    if flavour != RELEASED:
        message |= logprobs | {"policy_epoch": [[0, 0]], "kv_cache_epoch": None, "num_evictions": 0}
    if flavour != BEFORE and asked.get("return_raw_text"):
        message |= text
    own = {name: choice[name] for name in ("index", "logprobs", "finish_reason")} | {"message": message}
    return own | (ids | logprobs | text if flavour == BEFORE else {})


def megatron(call, flavour=AFTER):
    """For `proxy(..., every_path=True)`."""
    if call.path != "/v1/chat/completions":
        return Raw(404, b"<!doctype html><title>404 Not Found</title>")
    asked = call.body
    if not asked.get("messages"):
        return Raw(400, b"Missing 'messages' field")
    call.body = {name: asked[name] for name in _READ if name in asked} | {"return_token_ids": True}
    call.body["ignore_eos"] = flavour != BEFORE and asked.get("ignore_eos", False)
    if asked["max_tokens"] > 100:  # The miniature is not trained, so it has to be helped to end an answer.
        call.body["logit_bias"] = {_MINIATURE_EOS: 100}
    if not call.forward():
        return Raw(call.raw.status, b"Inference request(s) failed")
    call.reply = reshaped(call.reply, asked, flavour)
    return None
