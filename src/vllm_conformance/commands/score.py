"""`score RUN`: the reference pass on a stored run, later or on another machine."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from vllm_conformance.commands.stand_in import StandIn
from vllm_conformance.contract.clause import Phase
from vllm_conformance.contract.target import Target
from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.conclude import conclude
from vllm_conformance.judging.judge import Judge, Judgement
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.judging.tally import each_note_once, without_notes_of
from vllm_conformance.reference.reference import Reference, absent_features
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.merge import merge_findings, point_to_findings
from vllm_conformance.results.report import GUARDS, Report
from vllm_conformance.runner.older_runs import add_missing_harm
from vllm_conformance.runner.suites import clause_bodies, load_suites
from vllm_conformance.servers.catalog import ModelEntry, resolve_model
from vllm_conformance.servers.model_facts import load_model_facts
from vllm_conformance.wire.exchange import count_exchanges
from vllm_conformance.wire.own_lines import line_of

_NEED_SPECIAL_TRAFFIC = ("rollout.", "sampling.", "adapters.")


def score_run(
    path: Path,
    model: str | None,
    models_file: Path | None,
    device: str,
    dtype: str,
    say: Callable[[str], None],
    suites: Sequence[Path] = (),
    max_kl: float | None = None,
) -> Report:
    """Replaces the outcomes of the clauses that need the reference. If it cannot be had, the folder stays as it was."""
    if (path / "changes.json").is_file():
        raise ConformanceError(f"{path} holds a comparison. Give the folder of one run, such as an upgrade's `to`.")
    run = StoredRun.open_live(path, "score")
    folder, report = run.folder, run.report
    if device == "off":
        raise ConformanceError("score is the reference pass, so --reference cannot be off.")
    add_missing_harm(report)
    baseline = _baseline(report, folder)
    entry = resolve_model(model, models_file) if model else recorded_entry(report, models_file)
    # The guards that use the model's facts may have had none in the run.
    again = {
        clause: body
        for clause, body in clause_bodies(load_suites(suites)).items()
        if clause.phase == Phase.REFERENCE or (clause.id in GUARDS and clause.needs)
    }
    if max_kl is not None:
        report.settings["max_kl"] = max_kl
    judge = Judge(replace(_target(run.target, entry, say), max_kl=report.settings.get("max_kl")), folder)
    if (found := count_exchanges(folder.exchanges)) != report.requests or not found:
        raise ConformanceError(
            f"{folder.exchanges} holds {found} exchanges, but the report counts {report.requests}. "
            "The run did not finish, or the copy is not whole."
        )
    judge.score(entry, device, dtype, say)
    assert judge.reference
    judgements = judge.judge_replies(again, judge.recording)
    weighing = {clause.id for clause in again if clause.phase == Phase.REFERENCE}
    stand_in = StandIn.of(entry, report, _any_fails(report, weighing))
    _replace_outcomes(report, judgements)
    _recount_own_lines(report, judge.reference)
    report.reference = judge.reference.summary | {"model": entry.source, "revision": entry.revision}
    report.reference |= stand_in.account(_any_fails(report, weighing))
    report.settings["folder"] = str(folder.path)  # It may have been moved.
    conclude(StoredRun(folder, report, judge.target), baseline)
    folder.publish(report)
    return report


def _recount_own_lines(report: Report, reference: Reference) -> None:
    if counts := report.coverage.get("own_traffic"):
        lines = {line_of(each.source.exchange.headers) for each in reference.outputs if each.positions} - {None}
        counts["compared_with_the_reference"] = len(lines)
        now = f"{len(lines)} compared with the reference."
        report.notes = [re.sub(r"\d+ compared with the reference( \(.*\))?\.$", now, text) for text in report.notes]


def _any_fails(report: Report, clause_ids: set[str]) -> bool:
    return any(clause.outcome == "fail" for clause in report.clauses if clause.id in clause_ids)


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


def _target(target: Target, entry: ModelEntry, say: Callable[[str], None]) -> Target:
    facts = load_model_facts(entry, [word.text * 2 for word in target.words], say)
    same_size = target.model is None or target.model.vocab_size == facts.vocab_size
    if not same_size or [ids[-1] for ids in facts.encoded] != [word.id for word in target.words]:
        raise ConformanceError(f"{entry.source} has another vocabulary than the model that this run checked.")
    given_now = ("model_facts", "reference", "routing_replay")
    absent = {name: why for name, why in target.absent.items() if name not in given_now}
    return replace(target, model=facts, absent=absent | absent_features(facts, "cpu"))


def _is_worth_adding(judgement: Judgement) -> bool:
    """To a run that lacks the clause. That it never sent the traffic of such a clause does not make it incomplete."""
    result = judgement.result
    if result.outcome == "not-run" and not judgement.cut_short and result.id.startswith(_NEED_SPECIAL_TRAFFIC):
        return False
    return bool(judgement.findings) or result.id not in GUARDS


def _replace_outcomes(report: Report, judgements: list[Judgement]) -> None:
    listed = {clause.id: clause for clause in report.clauses}
    judgements = [each for each in judgements if each.result.id in listed or _is_worth_adding(each)]
    renewed = {judgement.result.id: judgement.result for judgement in judgements}
    kept = [
        replace(finding, also_breaks=[other for other in finding.also_breaks if other not in renewed])
        for finding in report.findings
        if finding.clause not in renewed
    ]
    report.findings = merge_findings([*kept, *(finding for each in judgements for finding in each.findings)])
    for name in renewed.keys() & listed.keys():
        renewed[name] = replace(renewed[name], required=listed[name].required, incidental=listed[name].incidental)
    report.notes = [*without_notes_of(renewed, report.notes), *each_note_once(judgements)]
    results = listed | renewed
    report.clauses = [point_to_findings(result, report.findings, {}) for result in results.values()]
