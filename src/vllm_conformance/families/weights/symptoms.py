"""The symptoms of the upstream faults that new weights meet."""

from vllm_conformance.contract.expect import Violation
from vllm_conformance.contract.symptom import symptom
from vllm_conformance.contract.target import Target
from vllm_conformance.contract.updating import EMPTY, INCOMPLETE
from vllm_conformance.wire.completion import Reply


def _names(reply: Reply, unfit: str, target: Target) -> bool:
    body = reply.exchange.request
    folder = body.get("kwargs", {}).get("weights_path") or body.get("update_info", {}).get("folder")
    return folder is not None and folder == target.updating.unfit.get(unfit)


@symptom("refused-update-kills")
def _half_loaded(reply: Reply, violation: Violation, target: Target) -> bool:
    return reply.exchange.status == 500 and _names(reply, EMPTY, target)


@symptom("incomplete-checkpoint-accepted")
def _accepted(reply: Reply, violation: Violation, target: Target) -> bool:
    return reply.exchange.status == 200 and _names(reply, INCOMPLETE, target)


@symptom("reload-path-sticks")
def _stuck(reply: Reply, violation: Violation, target: Target) -> bool:
    return any(violation.observed == f"answers that fit checkpoint {name}" for name in target.checkpoints)


@symptom("refused-update-half-served")
def _written_in_place(reply: Reply, violation: Violation, target: Target) -> bool:
    return "direct reload: the update did not load" in violation.where
