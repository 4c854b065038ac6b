"""The upstream faults of `fixtures/known_faults/`, each recognised by its exact symptom."""

from functools import cache
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from vllm_conformance.contract.expect import Violation
from vllm_conformance.contract.symptom import SYMPTOMS
from vllm_conformance.contract.target import Target
from vllm_conformance.resources import FIXTURES, SCHEMAS
from vllm_conformance.results.report import KnownFault
from vllm_conformance.yaml_file import load_yaml

FILES = sorted((FIXTURES / "known_faults").glob("*.yaml"))

_FUTURE_RELEASE = Version("9999")


@cache
def faults() -> dict[str, dict[str, Any]]:
    return {fault["id"]: fault for path in FILES for fault in load_yaml(path, SCHEMAS / "known-faults.schema.json")}


def affects(fault: dict[str, Any], target: Target) -> bool:
    """A server of unknown release has only the faults that no release has fixed."""
    in_range = (target.release or _FUTURE_RELEASE) in SpecifierSet(fault["releases"])
    return in_range and target.frontend in fault.get("frontends", [target.frontend])


def recognise(violation: Violation, target: Target) -> KnownFault | None:
    candidates = [
        fault for fault in faults().values() if fault["subject"] == violation.subject and affects(fault, target)
    ]
    for fault in candidates:
        reply = target.dialect.read(violation.exchanges[0])
        if reply.request.label in fault["routes"] and SYMPTOMS[fault["id"]](reply, violation, target):
            return KnownFault(fault["id"], fault["title"], fault["releases"], fault.get("upstream"))
    return None
