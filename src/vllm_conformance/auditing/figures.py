"""Gathers what the page and the terminal show of an audit."""

from collections.abc import Sequence
from typing import Any

from vllm_conformance.auditing.inspection import Batch
from vllm_conformance.results.report import Finding
from vllm_conformance.servers.catalog import ModelEntry


class Figures:
    def __init__(self, entry: ModelEntry, labels: Sequence[str | int]) -> None:
        pass

    def see(self, batch: Batch) -> None:
        """After the clauses have."""

    def conclude(self, findings: Sequence[Finding]) -> dict[str, Any]:
        """They go into the report's `audit`. A finding's `seen_in` holds the `nth` of each rollout, as text."""
        return {}
