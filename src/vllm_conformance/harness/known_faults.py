"""Recognises the upstream faults of `fixtures/known_faults/`, each by its exact symptom."""

from functools import cache
from importlib import import_module
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from vllm_conformance.harness.expect import Violation
from vllm_conformance.resources import FIXTURES, SCHEMAS
from vllm_conformance.results.report import KnownFault
from vllm_conformance.symptoms import SYMPTOMS
from vllm_conformance.target import Target
from vllm_conformance.yaml_file import load_yaml

_FUTURE_RELEASE = Version("9999")


@cache
def catalogue() -> list[dict[str, Any]]:
    faults: list[dict[str, Any]] = []
    for path in sorted((FIXTURES / "known_faults").glob("*.yaml")):
        import_module(f"vllm_conformance.symptoms.{path.stem}")
        faults += load_yaml(path, SCHEMAS / "known-faults.schema.json")
    return faults


def recognise(violation: Violation, target: Target) -> KnownFault | None:
    """A server of unknown release is excused only for faults that no release has fixed."""
    candidates = [
        fault
        for fault in catalogue()
        if fault["subject"] == violation.subject
        and (target.release or _FUTURE_RELEASE) in SpecifierSet(fault["releases"])
        and target.frontend in fault.get("frontends", [target.frontend])
    ]
    for fault in candidates:
        reply = target.dialect.read(violation.exchanges[0])
        if reply.request.label in fault["routes"] and SYMPTOMS[fault["id"]](reply, violation, target):
            return KnownFault(fault["id"], fault["title"], fault["releases"], fault.get("upstream"))
    return None
