"""Writes the pages of the manual that are made from the suites and from real runs.

usage: python docs/generate.py clauses
       python docs/generate.py compatibility RUN...      one whole run for each release, on the same model
"""

import sys
from itertools import groupby
from pathlib import Path

from vllm_conformance.contract.clause import FAMILIES, Clause, Phase
from vllm_conformance.judging.clients.contract import client_clause, shipped
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.report import ClientResult, Report
from vllm_conformance.runner.suites import all_clauses

DOCS = Path(__file__).parent


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def kind(clause: Clause) -> str:
    if clause.cases is None:
        return "pooled" if clause.pooled or clause.phase == Phase.REFERENCE else "reply rule"
    return {Phase.DISRUPTIVE: "disrupts", Phase.LETHAL: "may kill"}.get(clause.phase, "scenario")


def clauses_page() -> str:
    parts = [
        "# Clauses",
        "Made from the suites by `python docs/generate.py clauses`. A scenario sends its own requests; a reply rule\n"
        "judges each reply of the run, and a pooled rule all of them together. Without a feature that it needs, a\n"
        "clause is `not-applicable`.",
    ]
    for family, clauses in groupby([*all_clauses(), *map(client_clause, shipped())], lambda clause: clause.family):
        rows = [[f"`{each.id}`", each.rule, kind(each), ", ".join(each.needs)] for each in clauses]
        parts += [f"## {family}", table(["Clause", "Rule", "Kind", "Needs"], rows)]
    return "\n\n".join(parts) + "\n"


def family_cell(report: Report, family: str) -> str:
    outcomes = [clause.outcome for clause in report.clauses if clause.id.startswith(f"{family}.")]
    counts = [(outcomes.count(each), each) for each in ("pass", "known", "fail", "not-run")]
    return ", ".join(f"{count} {outcome}" for count, outcome in counts if count) or "n/a"


def client_cell(client: ClientResult) -> str:
    harms = sorted({breach.breaks for breach in client.breaches})
    return f"**{' and '.join(harms)}**" if harms else client.status


def compatibility_page(reports: list[Report]) -> str:
    started = [report for report in reports if report.server]
    names = [str(report.server["version"]) for report in started]
    families = [[f"`{each}.`", *(family_cell(report, each) for report in started)] for each in FAMILIES[:-1]]
    by_client = list(zip(*(report.clients for report in started), strict=True))
    causes: dict[str, list[str]] = {}
    for results in by_client:
        for name, client in zip(names, results, strict=True):
            for breach in client.breaches:
                causes.setdefault(f"{client.name} assumes `{breach.assumption}`. Effect: {breach.effect}", []).append(
                    name
                )
    parts = [
        "# Compatibility",
        "Made by `python docs/generate.py compatibility RUN...` from one real quick run on each release, with\n"
        f"`{started[0].settings['model']['name']}` on a CPU. [Measurements](measurements.md) names the builds. "
        "An intermittent [known fault](known-faults.md)\nshows only where its run met it.",
        *(f"{each.settings['vllm']} does not start: {each.problems[0]}" for each in reports if not each.server),
        table(["Family", *names], families),
        "n/a: no clause of the family applies to this model and build. Routing needs an MoE, and on a CPU 0.30.",
        table(["Client", *names], [[each[0].name, *map(client_cell, each)] for each in by_client]),
        "\n".join(f"- {cause} ({', '.join(releases)})." for cause, releases in causes.items()),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["clauses"]:
            (DOCS / "clauses.md").write_text(clauses_page(), encoding="utf-8")
        case ["compatibility", *runs] if runs:
            page = compatibility_page([RunFolder(Path(run)).load() for run in runs])
            (DOCS / "compatibility.md").write_text(page, encoding="utf-8")
        case _:
            sys.exit(__doc__)
