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
SCHEMA = SCHEMAS / "known-faults.schema.json"

_FUTURE_RELEASE = Version("9999")
OLDEST_RELEASE = "0.20"
"""A range that starts here has no known start."""
_EVERYWHERE = "No vLLM release is known to be free of this fault."


@cache
def faults() -> dict[str, dict[str, Any]]:
    return {fault["id"]: fault for path in FILES for fault in load_yaml(path, SCHEMA)}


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
            return known_fault(fault["id"])
    return None


@cache
def known_fault(fault_id: str) -> KnownFault:
    fault = faults()[fault_id]
    bounds = {each.operator: each.version for each in SpecifierSet(fault["releases"])}
    fixed_in = None if "outlook" in fault else bounds.get("<")
    return KnownFault(
        fault_id,
        fault["title"],
        fault["releases"],
        fault.get("upstream"),
        workaround=fault["workaround"],
        fixed_in=fixed_in,
        harm=fault["harm"],
        outlook=fault.get("outlook") or _outlook(bounds.get(">=", OLDEST_RELEASE), fixed_in),
    )


def _outlook(began_in: str, fixed_in: str | None) -> str:
    if Version(began_in) <= Version(OLDEST_RELEASE):
        return f"vLLM {fixed_in} is the first release without this fault." if fixed_in else _EVERYWHERE
    ending = f"is fixed in {fixed_in}" if fixed_in else "no later release has fixed it"
    return f"This fault began in vLLM {began_in}, and {ending}."
