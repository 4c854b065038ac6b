"""What is changed in every request, whoever made it, for the sake of this server or of the recording."""

from vllm_conformance.contract.expect import not_applicable
from vllm_conformance.contract.target import Target
from vllm_conformance.judging.clients.contract import CALL_HEADER, shipped
from vllm_conformance.wire.masks import AS_WRITTEN, for_a_mask_server
from vllm_conformance.wire.own_lines import LINE_HEADER
from vllm_conformance.wire.request import Request

_ROUTING_START = "routed_experts_prompt_start"
_LONGEST_ROUTED_WHOLE = 4096
_ROUTED_ROWS = 256


def with_precautions(request: Request, target: Target, may_kill: bool) -> Request:
    if not (target.has("unfiltered") or _goes_as_written(request)):
        request = for_a_mask_server(request)
    if request.route == "other":
        return request
    if "prompt_logprobs" in request.params and not (may_kill or target.has("prompt_logprobs")):
        not_applicable(target.absent["prompt_logprobs"])
        request = request.with_params(prompt_logprobs=None)
    if _has_too_much_routing(request, target):
        request = request.with_params(**{_ROUTING_START: len(request.prompt) - _ROUTED_ROWS})
    return request


def _goes_as_written(request: Request) -> bool:
    """It matters to the user that a line or a call of theirs is refused. A shipped contract shows only its client's
    default sampling, which whoever asks for masks has changed."""
    if mark := request.headers.get(CALL_HEADER):
        return all(call.mark != mark for contract in shipped() for call in contract.calls)
    return LINE_HEADER in request.headers or AS_WRITTEN in request.headers


def _has_too_much_routing(request: Request, target: Target) -> bool:
    """Routing takes half a kilobyte for each token of the prompt, and a context may hold 262,144."""
    takes_a_start = request.route == "generate" or target.is_at_least("0.28")
    too_long = _LONGEST_ROUTED_WHOLE < len(request.prompt) < target.context_length
    return too_long and takes_a_start and target.has("routed_experts") and _ROUTING_START not in request.params
