"""Collects a run's judgements and problems, and builds its report from them."""

import time
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

from vllm_conformance.contract.clause import Clause, names_in
from vllm_conformance.contract.target import Target
from vllm_conformance.judging.judge import STOPPED_EARLY, Judgement
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.judging.waivers import apply_waivers
from vllm_conformance.options import RunOptions
from vllm_conformance.results.age import hand_on
from vllm_conformance.results.merge import NOT_MET, merge_findings, point_to_findings
from vllm_conformance.results.report import EDITION, ClauseResult, Report, Waiver
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.servers.command import masked
from vllm_conformance.servers.gpus import hardware
from vllm_conformance.servers.weights import fingerprint
from vllm_conformance.wire.address import without_passwords
from vllm_conformance.wire.losses import with_a_stop


@dataclass
class Tally:
    options: RunOptions
    clauses: list[Clause] = field(default_factory=list)
    entry: ModelEntry | None = None
    target: Target | None = None
    server_flags: list[str] | None = None
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    waivers: list[Waiver] = field(default_factory=list)
    judgements: dict[str, Judgement] = field(default_factory=dict)
    started: float = field(default_factory=time.time)
    filtered_out: set[str] = field(default_factory=set)
    """The clauses that pytest's own filters left out."""
    failed_before: dict[str, StoredRun] = field(default_factory=dict)
    """In a replay: the clauses whose failing cases are sent again, with the run that they come from."""
    baseline: Report | None = None
    folder: Path | None = None

    def add(self, clause: Clause, judgement: Judgement) -> bool:
        """Whether it goes into the report: traffic does not, nor a guard that was not selected and found nothing."""
        if judgement.cut_short not in (None, STOPPED_EARLY):
            self.problems.append(f"{clause.id}: {judgement.cut_short}")
        if clause not in self.clauses:
            if not (clause.judges and judgement.findings):
                return False
            self.clauses.insert(0, clause)
        if (earlier := self.failed_before.get(clause.id)) and earlier.is_cleared_by(judgement.result):
            judgement.notes.append(f"its failing case now runs clean. That is all it shows: {judgement.result.reason}")
            judgement.result = replace(judgement.result, outcome="pass", reason=None)
        self.judgements[clause.id] = judgement
        return True

    def report(self, problems: Sequence[str], interrupted: bool = True) -> Report:
        judgements = [self.judgements[each.id] for each in self.clauses if each.id in self.judgements]
        findings = merge_findings(finding for judgement in judgements for finding in judgement.findings)
        spoiled = {judgement.result.id: set(judgement.spoiled_senders) for judgement in judgements}
        otherwise = STOPPED_EARLY if problems else NOT_MET
        report = Report(
            settings=self._settings(),
            strict=self.options.strict,
            server=self._server_facts(self.target) if self.target else {},
            seconds=round(time.time() - self.started, 1),
            clauses=[point_to_findings(self._result(each), findings, spoiled, otherwise) for each in self.clauses],
            findings=findings,
            problems=list(dict.fromkeys([*problems, *self.problems, *self._missing_requirements().values()])),
            notes=[*self.notes, *each_note_once(judgements)],
            waivers=self.waivers,
            interrupted=interrupted,
            edition=EDITION,
        )
        apply_waivers(report)
        if self.baseline:  # A run that is killed can still be the next one's baseline.
            hand_on(self.baseline, report)
        return report

    @property
    def model(self) -> dict[str, str | None]:
        entry = self.entry
        return {"name": entry.name, "source": entry.source, "revision": entry.revision} if entry else {}

    def _result(self, clause: Clause) -> ClauseResult:
        only = names_in(self.options.only)
        incidental = clause.id in self.filtered_out or (bool(only) and only.isdisjoint([clause.id, clause.family]))
        if clause.id not in self.judgements:
            unjudged = ClauseResult(clause.id, clause.rule, "not-run", STOPPED_EARLY, incidental=incidental)
            return replace(unjudged, harm=clause.harm, effect=clause.effect)
        required = not self._missing_requirements().keys().isdisjoint(clause.all_needs)
        required |= clause.family == "client" or self.options.replay is not None
        result = self.judgements[clause.id].result
        return replace(result, required=required, incidental=incidental, irrelevant=result.irrelevant and not required)

    @cached_property
    def _weights(self) -> dict[str, str] | None:
        """A folder may have moved, or hold a later checkpoint, by the time that the run is scored."""
        found = fingerprint(self.entry) if self.entry and not self.entry.on_hub else None
        return asdict(found) if found else None

    def _missing_requirements(self) -> dict[str, str]:
        # An entry's requirements are those of a vLLM that serves it.
        if not (self.entry and self.target) or self.target.dialect.is_megatron:
            return {}
        absent, entry = self.target.absent, self.entry
        required = [name for name in entry.requires if not (name == "chat" and self.target.frontend == "dynamo")]
        return {
            name: with_a_stop(f"The model entry {entry.name} requires {name}, which is missing: {absent[name]}")
            for name in required
            if name in absent
        }

    def _settings(self) -> dict[str, Any]:
        options = self.options
        return {
            "suite_version": metadata.version("vllm-conformance"),
            "started": datetime.fromtimestamp(self.started, UTC).isoformat(timespec="seconds"),
            "profile": options.profile,
            "seed": options.seed,
            "only": options.only,
            "deselected": sorted(self.filtered_out),
            "suites": list(map(str, options.suites)),
            "vllm": options.vllm and without_passwords(options.vllm),
            "url": options.url and without_passwords(options.url),
            "model": self.model or None,
            "weights": self.entry and self._weights,
            "max_kl": options.max_kl,
            "variant": options.variant,
            "server_flags": self.server_flags,
            "extra_flags": masked(options.server_flags),
            "baseline": options.baseline and str(options.baseline.resolve()),
            "replay": options.replay and str(options.replay),
            "upgrade": options.same_cases,
            "folder": self.folder and str(self.folder),
            "replay_options": options.replay_options,
            "command": options.command,
            "hardware": hardware(),
        }

    @staticmethod
    def _server_facts(target: Target) -> dict[str, Any]:
        return {
            "url": target.url,
            "version": target.version,
            "frontend": target.frontend,
            "served_name": target.served_name,
            "root": target.served_root and without_passwords(target.served_root),
            "logprobs_mode": str(target.mode) if target.mode_detected else "unknown",
            "context_length": target.context_length,
            "block_size": target.block_size,
            "dialect": asdict(target.dialect),
            "absent_features": target.absent,
            "precision": asdict(target.precision),
            "tolerance": asdict(target.tolerance),
        }


def each_note_once(judgements: Sequence[Judgement]) -> list[str]:
    """After the ids of the clauses that gave it."""
    clauses: dict[str, list[str]] = {}
    for judgement in judgements:
        for text in judgement.notes:
            clauses.setdefault(text, []).append(judgement.result.id)
    return [f"{', '.join(ids)}: {text}" for text, ids in clauses.items()]


def without_notes_of(clause_ids: Container[str], notes: Iterable[str]) -> Iterator[str]:
    for note in notes:
        givers, colon, text = note.partition(": ")
        if others := [each for each in givers.split(", ") if each not in clause_ids]:
            yield ", ".join(others) + colon + text
