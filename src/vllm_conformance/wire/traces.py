"""Trace replay: `trace_decode_token_ids` dictates the output, and the logprobs are still the model's."""

from dataclasses import replace

from vllm_conformance.wire.request import Request

TRACE = "trace_decode_token_ids"

_OVERRULED = ("stop", "stop_token_ids", "min_tokens")


def as_replayed(request: Request) -> Request:
    """With the parameters that vLLM puts in force for a trace, which nothing ends but its length and `max_tokens`."""
    params = request.params
    if request.route != "generate" or not (isinstance(params, dict) and isinstance(params.get(TRACE), list)):
        return request
    limits = [each for each in (len(params[TRACE]), params.get("max_tokens")) if isinstance(each, int)]
    kept = {name: value for name, value in params.items() if name not in _OVERRULED}
    return replace(request, params=kept | {"max_tokens": min(limits), "ignore_eos": True})
