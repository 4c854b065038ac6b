"""clauses.md, from the suites."""

from itertools import groupby

from generators.markdown import joined, table
from vllm_conformance.auditing.clauses import INSPECTORS
from vllm_conformance.contract.clause import Clause, Phase
from vllm_conformance.judging.clients.contract import client_clause, shipped
from vllm_conformance.results.causes import CAUSES
from vllm_conformance.runner.suites import all_clauses


def kind(clause: Clause) -> str:
    if clause.cases is None:
        return "pooled" if clause.pooled or clause.phase == Phase.REFERENCE else "reply rule"
    return {Phase.DISRUPTIVE: "disrupts", Phase.LETHAL: "may kill"}.get(clause.phase, "scenario")


def page() -> str:
    parts = [
        "# Clauses",
        "Made from the suites by `python docs/generate.py clauses`. A scenario sends its own requests; a reply rule\n"
        "judges each reply of the run, and a pooled rule all of them together. Without a feature that it needs, a\n"
        "clause is `not-applicable`.",
    ]
    for family, clauses in groupby([*all_clauses(), *map(client_clause, shipped())], lambda clause: clause.family):
        rows = [[f"`{each.id}`", each.rule, kind(each), ", ".join(each.needs)] for each in clauses]
        parts += [f"## {family}", table(["Clause", "Rule", "Kind", "Needs"], rows)]
    parts += [
        "## audit",
        "Only [`audit`](audit.md) has these. It also applies the reply rules that a saved rollout can show.",
        table(["Clause", "Rule"], [[f"`{each.id}`", each.rule()] for each in INSPECTORS]),
        "## Causes",
        "`findings[].cause` in `report.json` is one of these words, or null if none fits.",
        table(["Cause", "Meaning"], [[f"`{word}`", meaning] for word, meaning in CAUSES.items()]),
    ]
    return joined(parts)
