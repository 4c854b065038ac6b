"""How a family says by what each fault in `fixtures/known_faults/` is recognised."""

from collections.abc import Callable

from vllm_conformance.contract.expect import Violation
from vllm_conformance.contract.target import Target
from vllm_conformance.wire.completion import Reply

Symptom = Callable[[Reply, Violation, Target], bool]
"""Gets the violation's first exchange, read."""

SYMPTOMS: dict[str, Symptom] = {}


def symptom(fault_id: str) -> Callable[[Symptom], Symptom]:
    return lambda shows: SYMPTOMS.setdefault(fault_id, shows)
