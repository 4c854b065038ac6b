"""Recognises the upstream faults of `fixtures/known_faults/`, each by its exact symptom."""

from functools import cache
from importlib import import_module
from typing import Any

from vllm_conformance.fault_catalogue import FILES, affects, faults
from vllm_conformance.harness.expect import Violation
from vllm_conformance.results.report import KnownFault
from vllm_conformance.symptoms import SYMPTOMS
from vllm_conformance.target import Target


@cache
def catalogue() -> list[dict[str, Any]]:
    """The faults, with their symptoms loaded."""
    for path in FILES:
        import_module(f"vllm_conformance.symptoms.{path.stem}")
    return list(faults().values())


def recognise(violation: Violation, target: Target) -> KnownFault | None:
    candidates = [fault for fault in catalogue() if fault["subject"] == violation.subject and affects(fault, target)]
    for fault in candidates:
        reply = target.dialect.read(violation.exchanges[0])
        if reply.request.label in fault["routes"] and SYMPTOMS[fault["id"]](reply, violation, target):
            return KnownFault(fault["id"], fault["title"], fault["releases"], fault.get("upstream"))
    return None
