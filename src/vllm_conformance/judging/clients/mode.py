"""Whether a server's logprobs are the kind that a client expects."""

import json

from vllm_conformance.contract.target import Target
from vllm_conformance.judging.clients.contract import Contract
from vllm_conformance.results.report import Breach, ClientResult
from vllm_conformance.wire.request import NEUTRAL, ROUTES, Request

_SAMPLING_PATHS = (*ROUTES, "/v1/responses", "/v1/chat/completions/batch", "/invocations")
# No grammar is among these: vLLM applies one before it takes raw logprobs, so both kinds have its mask.
_MASKS = ("logit_bias", "allowed_token_ids", "bad_words", "min_tokens")
_STEPS = "temperature, penalties and filters"
_MEANING = {
    "raw_logprobs": f"logprobs before {_STEPS}",
    "processed_logprobs": f"logprobs after {_STEPS}",
    "raw_logits": f"logits before {_STEPS}",
    "processed_logits": f"logits after {_STEPS}",
}


def assess_mode(contract: Contract, target: Target, result: ClientResult, binding: bool) -> bool:
    """Returns whether it could be judged. Another mode is a note unless it is `binding` and a call would show it."""
    if (wanted := contract.logprobs_mode) is None:
        return True
    assumed, edits = f"the logprobs mode is {wanted}", _edits(contract) if binding else []
    mode = str(target.mode) if target.mode_detected else target.declared_mode
    if mode not in _MEANING:
        result.unchecked.append(f"whether {assumed}: the server did not show its mode")
        return not edits
    differs = f"expects {_MEANING[wanted]}, but this server returns {_MEANING[mode]}"
    advice = f"Start vLLM with --logprobs-mode {wanted}."
    if mode == wanted:
        result.held.append(assumed)
    elif edits:
        effect = f"it sends {edits[0]}, under which the two kinds differ"
        because = f"the server returns {_MEANING[mode]}, not {_MEANING[wanted].replace(_STEPS, 'them')}"
        breach = Breach(assumed, f"the mode is {mode}", "silent", effect, because=because, remedy=advice)
        result.breaches.append(breach)
    else:
        result.notes.insert(0, f"It {differs} ({mode}). {advice}")
        result.caution = (
            f"{contract.name} {differs}. If you sample with a temperature, a penalty or a filter, start vLLM with "
            f"--logprobs-mode {wanted}."
        )
    return True


def _edits(contract: Contract) -> list[str]:
    """What its calls set that makes processed scores differ from raw ones."""
    calls = [call for call in contract.calls if call.path in _SAMPLING_PATHS and call.status == 200]
    requests = [Request.from_body(call.path, call.body or {}) for call in calls]
    return [
        f"{name} {json.dumps(value)}"
        for request in requests
        for name, value in (request.extra if request.route == "other" else request.params).items()
        if (name in _MASKS and value)
        or (name in NEUTRAL and value not in (None, NEUTRAL[name]) and (name, value) != ("top_k", -1))
    ]
