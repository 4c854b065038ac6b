"""The symptoms of `fixtures/known_faults/streams.yaml`."""

from vllm_conformance.harness.expect import Violation
from vllm_conformance.symptoms import symptom
from vllm_conformance.target import Target
from vllm_conformance.wire.completion import Reply


@symptom("streamed-choices-crash")
def _choices_crash(reply: Reply, violation: Violation, target: Target) -> bool:
    return bool(reply.request.params.get("n", 1) > 1 and violation.observed == "list index out of range")


@symptom("aborted-stream-unfinished")
def _unfinished(reply: Reply, violation: Violation, target: Target) -> bool:
    return reply.request.streams and violation.observed is None


@symptom("streamed-prompt-logprobs-dropped")
def _prompt_logprobs_dropped(reply: Reply, violation: Violation, target: Target) -> bool:
    return reply.only is not None and reply.prompt_logprobs is None


@symptom("reload-spoils-experts")
def _experts_spoilt(reply: Reply, violation: Violation, target: Target) -> bool:
    return target.on_a_cpu and target.model is not None and target.model.moe
