"""`score RUN`: the reference pass on a stored run, later or on another machine."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from vllm_conformance.contract.clause import Phase
from vllm_conformance.contract.target import Target
from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.conclude import conclude
from vllm_conformance.judging.judge import Judge, Judgement
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.reference.reference import absent_features
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.merge import merge_findings, point_to_findings
from vllm_conformance.results.report import GUARDS, Report
from vllm_conformance.runner.suites import clause_bodies, load_suites
from vllm_conformance.servers.catalog import ModelEntry, resolve_model
from vllm_conformance.servers.model_facts import load_model_facts
from vllm_conformance.wire.exchange import count_exchanges


def score_run(
    path: Path,
    model: str | None,
    models_file: Path | None,
    device: str,
    dtype: str,
    say: Callable[[str], None],
    suites: Sequence[Path] = (),
) -> Report:
    """Replaces the outcomes of the clauses that need the reference. If it cannot be had, the folder stays as it was."""
    folder = RunFolder(path.resolve())
    report = folder.load()
    if device == "off":
        raise ConformanceError("score is the reference pass, so --reference cannot be off.")
    baseline = _baseline(report, folder)
    entry = resolve_model(model, models_file) if model else recorded_entry(report, models_file)
    # The guards that use the model's facts may have had none in the run.
    again = {
        clause: body
        for clause, body in clause_bodies(load_suites(suites)).items()
        if clause.phase == Phase.REFERENCE or (clause.id in GUARDS and clause.needs)
    }
    judge = Judge(_target(folder, entry, say), folder)
    if (found := count_exchanges(folder.exchanges)) != report.requests or not found:
        raise ConformanceError(
            f"{folder.exchanges} holds {found} exchanges, but the report counts {report.requests}. "
            "The run did not finish, or the copy is not whole."
        )
    judge.score(entry, device, dtype, say)
    assert judge.reference
    judgements = judge.judge_replies(again, judge.recording)
    report.reference = judge.reference.summary | {"model": entry.source, "revision": entry.revision}

    _replace_outcomes(report, judgements)
    conclude(StoredRun(folder, report, judge.target), baseline)
    folder.publish(report)
    return report


def _baseline(report: Report, folder: RunFolder) -> StoredRun | None:
    """An upgrade's first run lies beside its second, wherever the two have been moved."""
    if report.changes is None:
        return None
    recorded = Path(report.settings["baseline"])
    return StoredRun.open(recorded if recorded.exists() else folder.path.with_name(recorded.name))


def recorded_entry(report: Report, models_file: Path | None) -> ModelEntry:
    if not (recorded := report.settings.get("model")):
        raise ConformanceError("This run was made without --model. Say which model was served: score RUN --model ...")
    try:
        entry = resolve_model(recorded["name"], models_file)
    except ConformanceError:  # The entry came from a --models file that is not here.
        entry = resolve_model(recorded["source"], models_file)
    return replace(entry, revision=recorded["revision"])


def _target(folder: RunFolder, entry: ModelEntry, say: Callable[[str], None]) -> Target:
    try:
        target = Target.from_json(json.loads(folder.target.read_bytes()))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConformanceError(f"{folder.target} is missing or damaged, so the exchanges cannot be read.") from error
    facts = load_model_facts(entry, [word.text * 2 for word in target.words], say)
    same_size = target.model is None or target.model.vocab_size == facts.vocab_size
    if not same_size or [ids[-1] for ids in facts.encoded] != [word.id for word in target.words]:
        raise ConformanceError(f"{entry.source} has another vocabulary than the model that this run checked.")
    absent = {name: why for name, why in target.absent.items() if name not in ("reference", "routing_replay")}
    return replace(target, model=facts, absent=absent | absent_features(facts, "cpu"))


def _replace_outcomes(report: Report, judgements: list[Judgement]) -> None:
    listed = {clause.id for clause in report.clauses}
    judgements = [
        each for each in judgements if each.findings or each.result.id in listed or each.result.id not in GUARDS
    ]
    renewed = {judgement.result.id: judgement.result for judgement in judgements}
    kept = [
        replace(finding, also_breaks=[other for other in finding.also_breaks if other not in renewed])
        for finding in report.findings
        if finding.clause not in renewed
    ]
    report.findings = merge_findings([*kept, *(finding for each in judgements for finding in each.findings)])
    results = {clause.id: clause for clause in report.clauses} | renewed
    report.clauses = [point_to_findings(result, report.findings, {}) for result in results.values()]
