"""How each catalogued upstream fault shows. A module here has the name of its file in `fixtures/known_faults/`."""

from collections.abc import Callable

from vllm_conformance.harness.expect import Violation
from vllm_conformance.target import Target
from vllm_conformance.wire.completion import Reply

Symptom = Callable[[Reply, Violation, Target], bool]
"""Gets the violation's first exchange, read."""

SYMPTOMS: dict[str, Symptom] = {}


def symptom(fault_id: str) -> Callable[[Symptom], Symptom]:
    return lambda shows: SYMPTOMS.setdefault(fault_id, shows)
