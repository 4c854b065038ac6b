"""One fault is told once, however many clauses and clients it breaks."""

from dataclasses import dataclass, field
from typing import Literal

from vllm_conformance.results.harm import Harm, gravity
from vllm_conformance.results.report import Breach, Finding, Report
from vllm_conformance.results.text import weighed_findings

Standing = Literal["counts", "excused", "known"]
"""It fails the run; or the baseline or a waiver excuses it; or it is a known fault, which only --strict counts."""


@dataclass
class Fault:
    headline: str
    """What goes wrong, in a user's words, with neither capital nor full stop."""
    harm: Harm | None
    standing: Standing
    findings: list[Finding] = field(default_factory=list)
    """The clearest first. It is empty where only a client's own call shows the fault."""
    breaches: list[tuple[str, Breach]] = field(default_factory=list)
    """Each after the name of its client, which was named with --client."""
    clauses: list[str] = field(default_factory=list)
    excuse: str | None = None
    """Why it does not count, and since when it has been seen."""
    advice: str = ""
    """Whole sentences. For a known fault, its workaround and the first release that is free of it."""


def faults(report: Report) -> list[Fault]:
    found = [
        Fault(
            each.known_fault.title if each.known_fault else each.effect or f"{each.subject} is wrong",
            each.harm,
            "excused" if excuse else "counts" if report.fails(each.outcome) else "known",
            [each],
            clauses=[each.clause, *each.also_breaks],
            excuse=excuse,
        )
        for each, excuse in weighed_findings(report)
    ]
    for client in (each for each in report.clients if each.named):
        for breach in client.breaches:
            found.append(Fault(breach.observed, breach.harm, "counts", breaches=[(client.name, breach)]))
    return sorted(found, key=lambda each: (["counts", "excused", "known"].index(each.standing), gravity(each.harm)))
