"""How the sampler's known faults show."""

from vllm_conformance.checks.filters import LOWEST_TEMPERATURE, view
from vllm_conformance.contract.expect import Violation
from vllm_conformance.contract.symptom import symptom
from vllm_conformance.contract.target import Target
from vllm_conformance.wire.completion import Reply

_UNDERFLOWING_GAP = 20.0
_OVERFLOWING_LOGIT = 88.0
_LARGEST_OWN_LOGIT = 30.0


@symptom("top-p-skipped-on-extreme-logits")
def _top_p_skipped(reply: Reply, violation: Violation, target: Target) -> bool:
    """The Triton kernel subtracts a guess at the largest logit, which is far off when only a few are finite."""
    params = reply.request.params
    if target.on_a_cpu or not (allowed := params.get("allowed_token_ids")):
        return False
    bias = max(abs(params.get("logit_bias", {}).get(str(token_id), 0)) for token_id in allowed)
    largest = (bias + _LARGEST_OWN_LOGIT) / max(params["temperature"], LOWEST_TEMPERATURE)
    kept = [view(each, position, target).unmasked for each in reply.completions for position in each.positions]
    return largest > _OVERFLOWING_LOGIT or any(each[0] - each[-1] > _UNDERFLOWING_GAP for each in kept if each)
