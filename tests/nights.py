"""Made-up reports of one server on several nights."""

import json
from dataclasses import asdict
from datetime import UTC, datetime, timedelta

from vllm_conformance.commands.matrix.folder import State
from vllm_conformance.results.cells import Cell
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.report import Breach, ClauseResult, ClientResult, Finding, KnownFault, Report

STOP, ONE_EACH, MIN_TOKENS = "finish.stop-id", "logprobs.one-per-token", "finish.min-tokens-alone"
ASSUMPTION = "generate: choices[].token_ids is there"
KNOWN = KnownFault("min-tokens-refused", "`min_tokens` alone is refused", "0.21 to 0.35")
_OUTCOMES = {".": "pass", "F": "fail", "E": "fail", "K": "known", "?": "not-run", "-": "not-applicable"}


def when(day):
    return (datetime(2026, 12, 1, 2, 17, tzinfo=UTC) + timedelta(days=day - 1)).isoformat()


def night(day, marks, version="0.32.0", model="mini-qwen3", gap=None, **settings):
    """`marks` gives each clause a key of `_OUTCOMES`, where E is an excused failure, or a space to leave it out."""
    entry = {"name": model, "source": model.replace("mini-", "miniature:"), "revision": None}
    report = Report(
        {"started": when(day), "seed": day, "model": entry} | settings,
        server={"version": version, "served_name": model, "logprobs_mode": "raw_logprobs"},
    )
    if gap is not None:
        rounding = {"precision": "bfloat16", "estimated": False, "mean_abs_diff": 0.02}
        report.reference = {"rollouts": {"mean_abs_diff": gap, "tokens": 4000}, "rounding": rounding}
    for name, mark in marks.items():
        if mark != " ":
            report.clauses.append(clause := ClauseResult(name, "A rule.", _OUTCOMES[mark]))
            clause.excused = "as in the baseline" if mark == "E" else None
            clause.irrelevant = True if mark == "-" else None
            (_add_client if name.startswith("client.") else _add_finding)(report, clause)
    return report


def _add_finding(report, clause):
    if clause.outcome in ("fail", "known"):
        known = KNOWN if clause.outcome == "known" else None
        finding = Finding(clause.id, clause.rule, f"subject of {clause.id}", "1", "2", "", [], ["main-1"], 9, known)
        finding.harm = "silent" if clause.id == ONE_EACH else "loud"
        clause.faults = {finding.key: []}
        report.findings.append(finding)


def _add_client(report, clause):
    client = ClientResult(clause.id.removeprefix("client."), "1", named=True)
    if clause.outcome == "fail":
        client.status, client.breaches = "broken", [Breach(ASSUMPTION, "it is missing", "raises", "a KeyError")]
        clause.faults = {ASSUMPTION: []}
    elif clause.outcome == "pass":
        client.held = [ASSUMPTION]
    else:
        client.status, client.unchecked = "unchecked", [f"{ASSUMPTION}: no answer"]
    report.clients.append(client)


def nights(rows, **alike):
    """A string of marks for each clause, with one mark for each night."""
    columns = zip(*rows.values(), strict=True)
    return [night(day, dict(zip(rows, marks, strict=True)), **alike) for day, marks in enumerate(columns, 1)]


def stored(report, path):
    """As a copy that holds only report.json."""
    path.mkdir(parents=True)
    RunFolder(path).write_json(path / "report.json", report.to_json())
    return path


def matrix_of(reports, path):
    """As a copy that holds only matrix.json and the reports."""
    cells, seed = [], reports[0].settings["seed"]
    for nth, report in enumerate(reports):
        settings = report.settings
        settings |= {"seed": int(seed), "command": "vllm-conformance matrix"}
        stored(report, path / f"cell-{nth}")
        cell = settings["vllm"], settings["model"]["name"], settings.get("variant"), f"cell-{nth}", report.verdict, ""
        cells.append(Cell(*cell))
    (path / "matrix.json").write_text(json.dumps(asdict(State(int(seed), {}, cells))))
    return path
