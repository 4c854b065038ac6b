"""A stand-in for Dynamo, written from its source: a proxy that gives a real vLLM Dynamo's routes and shapes.

It tests how the suite treats such a server, and is no evidence about Dynamo.
"""

import json

from proxy import Raw

_CHOICE_FIELDS = ("index", "token_ids", "logprobs", "finish_reason", "routed_experts")


def _json(status, document):
    return Raw(status, json.dumps(document).encode())


def _error(status, message):
    return _json(status, {"error": {"message": message, "type": "invalid_request_error", "code": status}})


def _labelled(entry):
    label = entry.get("token") or f"token_id:{entry['token_id']}"
    return {"token": label, "logprob": entry["logprob"], "bytes": list(label.encode())}


def as_dynamo(call):
    if call.path == "/health":
        return None
    if call.path == "/v1/models":
        (card,) = call.forward()["data"]
        listed = {"id": card["id"], "object": "model", "owned_by": "nvidia", "context_window": card["max_model_len"]}
        return _json(200, {"object": "list", "data": [listed]})
    if call.path != "/inference/v1/generate":
        return Raw(404, b"")
    if call.streams:
        return _error(501, "no streaming")
    if call.params.get("top_k") == -1:
        return _error(400, "sampling_params.top_k: invalid value: integer `-1`, expected u32")
    if call.forward() is None:
        return None
    for entry in call.entries:
        reshaped = _labelled(entry) | {"top_logprobs": list(map(_labelled, entry["top_logprobs"]))}
        entry.clear()
        entry.update(reshaped)
    choices = [{name: choice.get(name) for name in _CHOICE_FIELDS} for choice in call.choices]
    kept = {name: call.reply.get(name) for name in ("request_id", "prompt_logprobs", "kv_transfer_params")}
    return _json(200, kept | {"choices": choices})
