"""Writes the pages of the manual that are made from the code and from real runs.

usage: python docs/generate.py clauses
       python docs/generate.py api
       python docs/generate.py compatibility RUN...      one whole run for each release, on the same model
"""

import sys
from itertools import groupby
from pathlib import Path
from typing import get_args

import griffe

import vllm_conformance
from vllm_conformance.auditing.clauses import INSPECTORS
from vllm_conformance.contract.clause import FAMILIES, Clause, Phase
from vllm_conformance.judging.clients.contract import client_clause, shipped
from vllm_conformance.results.causes import CAUSES
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.report import ClientResult, Report
from vllm_conformance.runner.suites import all_clauses

DOCS = Path(__file__).parent
API = {
    "Declaring a clause": "clause traffic Phase Feature",
    "Checking": "expect Expectation expect_accepted expect_same_answers note not_applicable left_unjudged",
    "Replies": "Reply Completion Position Score Usage Exchange MASKED Reference",
    "Sending": "Server Request Case NEUTRAL GREEDY cold words real_text Step Steps play",
    "The server and its model": "Target Word ModelFacts Tolerance",
    "Auditing saved rollouts": "audit Report Finding ConformanceError",
}
MEMBERS = {
    "Report": "verdict findings problems notes audit",
    "Finding": "clause subject cause likely_cause rollouts expected observed",
    "Phase": "PARALLEL QUIET DISRUPTIVE INVALID LETHAL",
    "Expectation": "equal at_most at_least that",
    "Reply": "request exchange readable answer completions only prompt_ids prompt_positions usage cached_tokens"
    " document",
    "Completion": "request params index prompt_ids token_ids finish_reason stop_reason logprobs positions text"
    " routed_experts",
    "Position": "own alternatives best_first by_token",
    "Exchange": "id sender path request status response seconds",
    "Reference": "outputs prompts tolerance",
    "Server": "send send_alone complete counter",
    "Request": "route prompt params messages cache_salt extra headers to with_params with_extra streamed",
    "Step": "send begin land pause resume sleep wake_up reset_cache update",
    "Target": "version is_at_least has context_length block_size max_logprobs max_choices mode model eos_ids tolerance"
    " routes words text_ids chat saying confining",
    "ModelFacts": "vocab_size tokenizer_size eos_id eos_ids special_ids dtype moe sampling_defaults experts",
    "Tolerance": "noise token sequence mean bias slack single_tokens_count",
}
"""What a clause's author may use of each class. One that is not here shows all its fields."""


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
    parts += [
        "## audit",
        "Only [`audit`](audit.md) has these. It also applies the reply rules that a saved rollout can show.",
        table(["Clause", "Rule"], [[f"`{each.id}`", each.rule()] for each in INSPECTORS]),
        "## Causes",
        "`findings[].cause` in `report.json` is one of these words, or null if none fits.",
        table(["Cause", "Meaning"], [[f"`{word}`", meaning] for word, meaning in CAUSES.items()]),
    ]
    return "\n\n".join(parts) + "\n"


def signature(thing: griffe.Object | griffe.Alias) -> str:
    if not thing.is_function:
        annotation = getattr(thing, "annotation", None)
        return f"{thing.name}: {annotation}" if annotation else thing.name
    assert isinstance(thing, griffe.Function)
    parts: list[str] = []
    for each in (each for each in thing.parameters if each.name not in ("self", "cls", "draw")):
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(each.kind.value if each.kind else "", "")
        if each.kind == griffe.ParameterKind.keyword_only and not any(part.startswith("*") for part in parts):
            parts.append("*")
        parts.append(stars + each.name + (f"={each.default}" if each.default and not stars else ""))
    drawn = "draw" in thing.parameters  # Hypothesis supplies it, and makes a strategy of the function.
    return f"{thing.name}({', '.join(parts)}) -> {f'st.SearchStrategy[{thing.returns}]' if drawn else thing.returns}"


def described(thing: griffe.Object | griffe.Alias) -> str:
    return thing.docstring.value if thing.docstring else ""


def api_entry(thing: griffe.Object) -> list[str]:
    parts = [f"### {thing.name}", *[f"`{signature(thing)}`"] * thing.is_function, described(thing)]
    if thing.name == "Feature":
        parts.append(", ".join(f"`{each}`" for each in get_args(vllm_conformance.Feature)) + ".")
    if thing.is_class and thing.attributes:
        names = MEMBERS.get(thing.name, "").split() or list(thing.attributes)
        rows = [[f"`{signature(thing[name])}`", " ".join(described(thing[name]).split())] for name in names]
        parts.append(table(["Member", "Meaning"], rows))
    return parts


def api_page() -> str:
    package = griffe.load("vllm_conformance", search_paths=[DOCS.parent / "src"])
    parts = [
        "# Python API",
        "Made from the code by `python docs/generate.py api`. Import each name from `vllm_conformance` itself,\n"
        "since the modules below it may move. [Your own clauses](own-clauses.md) shows them in use.",
    ]
    for heading, names in API.items():
        parts += [f"## {heading}", *(part for name in names.split() for part in api_entry(package[name].final_target))]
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
        f"`{started[0].settings['model']['name']}` on a CPU and `--variant tools --weights auto`. "
        "[Measurements](measurements.md) names the builds.\n"
        "An intermittent [known fault](known-faults.md) shows only where its run met it.",
        *(f"{each.settings['vllm']} does not start: {each.problems[0]}" for each in reports if not each.server),
        table(["Family", *names], families),
        "n/a: no clause of the family applies to this model, build and profile. Routing needs an MoE, and on a\n"
        "CPU 0.30. Rollouts need `--profile deep`, and [adapters](adapters.md) a server with LoRA.",
        table(["Client", *names], [[each[0].name, *map(client_cell, each)] for each in by_client]),
        "\n".join(f"- {cause} ({', '.join(releases)})." for cause, releases in causes.items()),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["clauses"]:
            (DOCS / "clauses.md").write_text(clauses_page(), encoding="utf-8")
        case ["api"]:
            (DOCS / "api.md").write_text(api_page(), encoding="utf-8")
        case ["compatibility", *runs] if runs:
            page = compatibility_page([RunFolder(Path(run)).load() for run in runs])
            (DOCS / "compatibility.md").write_text(page, encoding="utf-8")
        case _:
            sys.exit(__doc__)
