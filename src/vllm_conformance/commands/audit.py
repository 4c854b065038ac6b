"""`audit FILE...`: judges a trainer's saved rollouts, and writes an ordinary run folder."""

import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import UTC, datetime
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import Any

from vllm_conformance.auditing.clauses import INSPECTORS
from vllm_conformance.auditing.figures import Figures
from vllm_conformance.auditing.findings import judgement_of, note_on_names, sharing_a_name, told_once, with_rollouts
from vllm_conformance.auditing.inspection import Audited
from vllm_conformance.auditing.intake import Intake, Source
from vllm_conformance.auditing.logprobs import EngineLogprobs
from vllm_conformance.auditing.options import AuditOptions
from vllm_conformance.auditing.replies import completion_of
from vllm_conformance.auditing.rules import ReplyRules
from vllm_conformance.auditing.scoring import Scoring
from vllm_conformance.auditing.spool import Spool
from vllm_conformance.auditing.stated import checked_sampling, require_one_mode, stated_mode, target_of
from vllm_conformance.contract.target import Target
from vllm_conformance.errors import ConformanceError
from vllm_conformance.files import is_full_disk
from vllm_conformance.judging.compare import require_same_model
from vllm_conformance.judging.conclude import conclude
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.judging.tally import each_note_once
from vllm_conformance.judging.waivers import read_waivers, require_waivable
from vllm_conformance.progress import working
from vllm_conformance.reference.launch import is_installed
from vllm_conformance.reference.left_out import GAPS
from vllm_conformance.results.folder import DEFAULT_PARENT, RunFolder
from vllm_conformance.results.merge import point_to_findings
from vllm_conformance.results.report import EDITION, Report, Waiver
from vllm_conformance.rollout_files.rollout import Rollout
from vllm_conformance.runner.suites import all_clauses, clause_bodies
from vllm_conformance.servers.catalog import ModelEntry, resolve_model
from vllm_conformance.servers.gpus import hardware
from vllm_conformance.servers.process import Say

_NOT_INSTALLED = 'An audit needs torch and accelerate. Run pip install ".[reference]" in a clone of vllm-conformance.'


def audit_sources(sources: Sequence[Source], options: AuditOptions, say: Say) -> StoredRun:
    """Whatever is wrong with the options, or makes a whole file useless, is said before a folder is made."""
    started = time.time()
    seconds = options.budget and 60 * options.budget
    if not is_installed():
        raise ConformanceError(_NOT_INSTALLED)
    options = replace(options, sampling=checked_sampling(options.sampling))
    _require_room(options.out or DEFAULT_PARENT / "new")
    entries = list(
        {(entry := resolve_model(name, options.models_file)).name: entry for name in options.models}.values()
    )
    waivers = _waivers(options.waivers) if options.waivers else []
    baseline = StoredRun.open(options.baseline) if options.baseline else None

    intake = Intake(sources)
    chunks = intake.chunks(seconds)
    with working(say, "Reading the rollouts", opening=""):
        first = next(chunks, None)
    if not first:
        raise ConformanceError(" ".join(["There is no rollout to audit.", *intake.problems()]))
    mode, how = stated_mode(options, first[0].trainer)
    target = target_of(entries, options, mode, say)
    inspectors = [kind(target, options, intake.labels) for kind in INSPECTORS]
    counts = Counter[str]()
    if baseline:
        require_same_model(baseline, target, {"source": entries[0].source})

    with _naming_a_full_disk(), tempfile.TemporaryFile() as file, tempfile.TemporaryFile() as scratch:
        spool, rules = Spool(file), ReplyRules(clause_bodies([]), target, options)
        scoring, clock = Scoring(spool, entries, target, options, say), time.monotonic()
        with working(say, "Reading the rollouts", opening="") as work:
            for chunk in chain([first], chunks):
                require_one_mode(options, intake.formats)
                members = [_spooled(rollout, spool, options) for rollout in chunk]
                rules.read(members)
                for inspector in inspectors:
                    inspector.read(members)
                work.report(f"{len(intake.labels):,} so far, now from {chunk[-1].file}")
        figures = Figures(target, spool, intake.labels, scratch)
        for batch in scoring.batches(seconds and max(seconds - (time.monotonic() - clock), seconds / 2)):
            for inspector in inspectors:
                inspector.see(batch)
            figures.see(batch)
            compared = [each.engine for each in batch.members if each.engine and each.is_compared]
            counts.update(sampled=len(batch.members), compared=len(compared))
            counts.update(tokens=sum(len(each.rows.filled) for each in compared))
            del batch, compared  # They would stay in memory while the next two batches are gathered.
        conclusions = [each.conclude() for each in inspectors]
        judgements = [*map(judgement_of, inspectors, conclusions), *rules.conclude()]
        found = told_once(finding for each in judgements for finding in each.findings)
        findings = [with_rollouts(each, intake.labels, spool) for each in found]
        shown, ambiguous = figures.conclude(findings), sharing_a_name(findings, intake.labels, spool)

    report = Report(
        _settings(options, entries, started),
        server=_engine_facts(target),
        clauses=[point_to_findings(each.result, findings, {}) for each in judgements],
        findings=findings,
        problems=[
            *intake.problems(),
            *_too_much_left_out(scoring.left_out.counts, counts["tokens"], entries[0].name),
            *(f"{each.result.id}: {each.cut_short}" for each in judgements if each.cut_short),
        ],
        notes=[
            *intake.notes(),
            *_left_out(scoring.left_out.counts),
            *note_on_names(ambiguous),
            *each_note_once(judgements),
        ],
        waivers=waivers,
        edition=EDITION,
    )
    for clause in report.clauses:
        clause.required = clause.id == EngineLogprobs.id
    report.audit = {
        "files": intake.files,
        "damaged": [asdict(each) for each in intake.damage],
        "ambiguous": ambiguous,
        "rollouts": {"read": len(intake.labels), "sampled": counts["sampled"], "compared": counts["compared"]},
        "tokens": {"read": sum(each["tokens"] for each in intake.files), "compared": counts["tokens"]},
        "left_out": scoring.left_out.counts,
        "models": [each.name for each in entries],
        "logprobs_mode": {"mode": mode, "known": how},
        "reference": scoring.summary,
        **{name: value for each in conclusions for name, value in each.figures.items()},
        **shown,
    }
    report.seconds = round(time.time() - started, 1)
    run = StoredRun(RunFolder.create(options.out), report, target)
    run.folder.write_json(run.folder.target, asdict(target))
    run.folder.write_json(run.folder.surface, asdict(run.surface))
    conclude(run, baseline)
    run.folder.publish(report)
    return run


def _require_room(out: Path) -> None:
    """Now, and not after hours of scoring."""
    RunFolder.check_free(out)
    nearest = next(each for each in (out.absolute(), *out.absolute().parents) if each.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise ConformanceError(f"Cannot make the run folder {out}: {nearest} is no folder that can be written to.")


@contextmanager
def _naming_a_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_full_disk(error):
            raise
        raise ConformanceError(
            f"Cannot keep the rollouts in {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a folder with room for about twice the files."
        ) from error


def _waivers(path: Path) -> list[Waiver]:
    """The file may serve live runs too, so a clause of a family that is not ours is taken for one of a `--suite`."""
    waivers, ours = read_waivers(path), [each.id for each in all_clauses([])] + [each.id for each in INSPECTORS]
    families = {"client", *(each.partition(".")[0] for each in ours)}
    theirs = [each.clause for each in waivers if each.clause and each.clause.partition(".")[0] not in families]
    require_waivable(path, waivers, [*ours, *theirs])
    return waivers


def _spooled(rollout: Rollout, spool: Spool, options: AuditOptions) -> Audited:
    nth = len(spool)
    spool.add(rollout)
    return Audited(nth, rollout, completion_of(rollout, nth, options.sampling))


def _too_much_left_out(counts: dict[str, dict[str, int]], compared: int, model: str) -> Iterator[str]:
    missed = sum(counts[reason]["tokens"] for reason in GAPS.keys() & counts.keys())
    if strangers := counts.get("unknown_ids"):
        yield (
            f"{strangers['sequences']:,} of the rollouts have token ids that {model} does not have, so they were not "
            "compared. Check --model."
        )
    elif missed > compared > 0:
        yield f"Most tokens could not be compared: {missed:,} were left out, and {compared:,} compared."


def _left_out(counts: dict[str, dict[str, int]]) -> list[str]:
    parts = [f"{counts[reason]['tokens']:,} tokens {words}" for reason, words in GAPS.items() if reason in counts]
    return [f"The reference left out {'; '.join(parts)}."] if parts else []


def _settings(options: AuditOptions, entries: Sequence[ModelEntry], started: float) -> dict[str, Any]:
    first = entries[0]
    return {
        "suite_version": metadata.version("vllm-conformance"),
        "started": datetime.fromtimestamp(started, UTC).isoformat(timespec="seconds"),
        "profile": "audit",
        "seed": options.seed,
        "only": [],
        "model": {"name": first.name, "source": first.source, "revision": first.revision},
        "sampling": options.sampling,
        "budget": options.budget,
        "max_kl": options.max_kl,
        "baseline": options.baseline and str(options.baseline.resolve()),
        "command": options.command,
        "hardware": hardware(),
    }


def _engine_facts(target: Target) -> dict[str, Any]:
    """As they were stated. No server was asked."""
    return {
        "url": target.url,
        "version": target.version,
        "frontend": target.frontend,
        "served_name": target.served_name,
        "logprobs_mode": str(target.mode),
        "absent_features": target.absent,
        "precision": asdict(target.precision),
        "tolerance": asdict(target.tolerance),
    }
