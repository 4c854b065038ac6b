"""Contract tests for live vLLM servers. The names in `__all__` are what a clause's author needs, and `audit`."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from vllm_conformance.old_names import OldNames

if TYPE_CHECKING:
    from vllm_conformance.checks.agreement import expect_same_answers
    from vllm_conformance.checks.conditions import cold
    from vllm_conformance.checks.endings import expect_accepted
    from vllm_conformance.checks.steps import play
    from vllm_conformance.commands.audit_api import audit
    from vllm_conformance.contract.clause import Case, Phase, clause, traffic
    from vllm_conformance.contract.expect import Expectation, expect, left_unjudged, not_applicable, note
    from vllm_conformance.contract.model_facts import ModelFacts
    from vllm_conformance.contract.target import Feature, Target, Word
    from vllm_conformance.contract.tolerance import Tolerance
    from vllm_conformance.errors import ConformanceError
    from vllm_conformance.reference.reference import Reference
    from vllm_conformance.results.report import Finding, Report
    from vllm_conformance.strategies.parameters import GREEDY
    from vllm_conformance.strategies.tokens import real_text, words
    from vllm_conformance.wire.completion import MASKED, Completion, Position, Reply, Score, Usage
    from vllm_conformance.wire.exchange import Exchange
    from vllm_conformance.wire.request import NEUTRAL, Request
    from vllm_conformance.wire.server import Server
    from vllm_conformance.wire.steps import Step, Steps

__all__ = [
    "GREEDY",
    "MASKED",
    "NEUTRAL",
    "Case",
    "Completion",
    "ConformanceError",
    "Exchange",
    "Expectation",
    "Feature",
    "Finding",
    "ModelFacts",
    "Phase",
    "Position",
    "Reference",
    "Reply",
    "Report",
    "Request",
    "Score",
    "Server",
    "Step",
    "Steps",
    "Target",
    "Tolerance",
    "Usage",
    "Word",
    "audit",
    "clause",
    "cold",
    "expect",
    "expect_accepted",
    "expect_same_answers",
    "left_unjudged",
    "not_applicable",
    "note",
    "play",
    "real_text",
    "traffic",
    "words",
]

_HOMES = (
    "errors",
    *("contract.clause", "contract.expect", "contract.target", "wire.completion", "wire.server", "strategies.tokens"),
    *("strategies.parameters", "checks.agreement", "checks.conditions", "checks.endings", "checks.steps"),
    *("reference.reference", "results.report", "commands.audit_api"),
)

if not TYPE_CHECKING:  # A type checker would otherwise accept any name.

    def __getattr__(name: str) -> object:
        """The names load on first use, since every helper process imports this package and few need pytest or numpy."""
        for home in _HOMES if name in __all__ else ():
            if name in (members := vars(import_module(f"{__name__}.{home}"))):
                return globals().setdefault(name, members[name])
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


sys.meta_path.insert(0, OldNames())
