"""The symptoms of `fixtures/known_faults/refusals.yaml`."""

from vllm_conformance.harness.expect import Violation
from vllm_conformance.symptoms import symptom
from vllm_conformance.target import Target
from vllm_conformance.wire.completion import Reply


@symptom("generate-needs-no-key")
def _served_without_a_key(reply: Reply, violation: Violation, target: Target) -> bool:
    return "Authorization" in reply.exchange.headers and reply.exchange.status == 200


@symptom("router-refuses-in-plain-text")
def _plain_text(reply: Reply, violation: Violation, target: Target) -> bool:
    return reply.exchange.response.startswith("Failed to deserialize the JSON body into the target type: ")
