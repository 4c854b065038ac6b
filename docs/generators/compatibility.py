"""compatibility.md, from one real run on each release."""

from generators.markdown import joined, table
from vllm_conformance.contract.clause import FAMILIES
from vllm_conformance.results.report import ClientResult, Report


def family_cell(report: Report, family: str) -> str:
    outcomes = [clause.outcome for clause in report.clauses if clause.id.startswith(f"{family}.")]
    counts = [(outcomes.count(each), each) for each in ("pass", "known", "fail", "not-run")]
    return ", ".join(f"{count} {outcome}" for count, outcome in counts if count) or "n/a"


def client_cell(client: ClientResult) -> str:
    harms = sorted({breach.breaks for breach in client.breaches})
    return f"**{' and '.join(harms)}**" if harms else client.status


def page(reports: list[Report]) -> str:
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
        "This page shows how each vLLM release fared in one real quick run on a CPU, with the small test model\n"
        f"`{started[0].settings['model']['name']}` and `--variant tools --weights auto`. "
        "[Measurements](measurements.md) names the builds.\n"
        "`python docs/generate.py compatibility RUN...` makes the page from those runs.",
        "## Clauses",
        "Each cell counts the [clauses](clauses.md) of one family. `known` means that a clause met a\n"
        "[known fault](known-faults.md) of that release. An intermittent fault is counted only if the run met it.",
        *(f"{each.settings['vllm']} does not start: {each.problems[0]}" for each in reports if not each.server),
        table(["Family", *names], families),
        "`n/a` means that no clause of the family applied to this run. `routing.` needs a mixture-of-experts model\n"
        "and, on a CPU, vLLM 0.30. `rollout.` needs `--profile deep`, and `adapters.` needs a server with LoRA.",
        "## Clients",
        "Each cell says how a trainer or tool fares, by the contract that this suite ships for it. **raises** means\n"
        "that it crashes, and **silent** that it goes on with wrong data. The list below the table says why.",
        table(["Client", *names], [[each[0].name, *map(client_cell, each)] for each in by_client]),
        "\n".join(f"- {cause} ({', '.join(releases)})." for cause, releases in causes.items()),
    ]
    return joined(parts)
