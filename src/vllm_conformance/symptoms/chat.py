"""The symptoms of `fixtures/known_faults/chat.yaml`."""

from vllm_conformance.harness.expect import Violation
from vllm_conformance.symptoms import symptom
from vllm_conformance.target import Target
from vllm_conformance.wire.completion import Reply


@symptom("reasoning-content-dropped")
def _reasoning_content_dropped(reply: Reply, violation: Violation, target: Target) -> bool:
    return violation.observed == "dropped" and not any("reasoning" in message for message in reply.request.messages)
