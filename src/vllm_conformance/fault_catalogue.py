"""The upstream faults of `fixtures/known_faults/`, as data."""

from functools import cache
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from vllm_conformance.resources import FIXTURES, SCHEMAS
from vllm_conformance.target import Target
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
