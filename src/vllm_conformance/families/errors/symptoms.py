"""The known faults that `errors.` meets. All deaths look alike, so the input tells them apart."""

from vllm_conformance.contract.expect import Violation
from vllm_conformance.contract.symptom import symptom
from vllm_conformance.contract.target import Target
from vllm_conformance.wire.completion import Reply

_ANY_VOCABULARY = 2**19


def _minimum_does_not_fit(reply: Reply, target: Target) -> bool:
    return bool(len(reply.prompt_ids) + reply.request.params.get("min_tokens", 0) > target.context_length)


@symptom("stop-id-outside-kills")
def _stop_id_outside(reply: Reply, violation: Violation, target: Target) -> bool:
    return reply.exchange.sender == "errors.stop-id-outside"


@symptom("routing-start-kills")
def _routing_start(reply: Reply, violation: Violation, target: Target) -> bool:
    return bool(reply.request.params.get("routed_experts_prompt_start", -1) >= len(reply.prompt_ids))


@symptom("long-minimum-never-ends")
def _never_ends(reply: Reply, violation: Violation, target: Target) -> bool:
    return reply.exchange.status is None and _minimum_does_not_fit(reply, target)


@symptom("long-minimum-stops-the-engine")
def _stops_the_engine(reply: Reply, violation: Violation, target: Target) -> bool:
    return reply.request.params.get("max_tokens", 0) is None and _minimum_does_not_fit(reply, target)


@symptom("long-id-list-kills")
def _long_id_list(reply: Reply, violation: Violation, target: Target) -> bool:
    return reply.exchange.sender == "errors.long-id-lists"


@symptom("seeded-chunks-kill")
def _seeded_chunks(reply: Reply, violation: Violation, target: Target) -> bool:
    return reply.exchange.sender == "errors.seeded-chunks" and not target.has("split_seeded_prompts")


@symptom("first-id-outside-kills")
def _first_id_outside(reply: Reply, violation: Violation, target: Target) -> bool:
    return target.model is not None and reply.prompt_ids == [target.model.vocab_size]


@symptom("unchecked-id-kills")
def _unchecked_id(reply: Reply, violation: Violation, target: Target) -> bool:
    beyond = max(reply.prompt_ids, default=0) >= (target.model.vocab_size if target.model else _ANY_VOCABULARY)
    return beyond and not (target.has("tokenize") and target.has("stop_strings"))


@symptom("generate-needs-no-key")
def _served_without_a_key(reply: Reply, violation: Violation, target: Target) -> bool:
    return "Authorization" in reply.exchange.headers and reply.exchange.status == 200


@symptom("router-refuses-in-plain-text")
def _plain_text(reply: Reply, violation: Violation, target: Target) -> bool:
    return reply.exchange.response.startswith("Failed to deserialize the JSON body into the target type: ")
