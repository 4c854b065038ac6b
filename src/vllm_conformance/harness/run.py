"""One run from start to verdict, as the controlling process sees it. It owns the server and the report."""

import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from vllm_conformance.errors import ConformanceError
from vllm_conformance.harness.clause import Clause, Phase
from vllm_conformance.harness.coverage import coverage, drift
from vllm_conformance.harness.judge import STOPPED_EARLY, Briefing, Judge, Judgement
from vllm_conformance.harness.options import PROFILES, RunOptions
from vllm_conformance.probe.reach import reach
from vllm_conformance.probe.survey import survey
from vllm_conformance.probe.vocabulary import probe_vocabulary, texts_to_encode
from vllm_conformance.reference.reference import absent_features
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.merge import merge_findings, point_to_findings
from vllm_conformance.results.report import ClauseResult, Report
from vllm_conformance.servers.catalog import ModelEntry, load_catalog, resolve_model
from vllm_conformance.servers.command import check_flags
from vllm_conformance.servers.install import install
from vllm_conformance.servers.launch import ManagedServer
from vllm_conformance.servers.model_facts import ModelFacts, load_model_facts
from vllm_conformance.target import Target
from vllm_conformance.wire.address import api_key_from_environment, base_url, is_this_machine
from vllm_conformance.wire.connection import Connection
from vllm_conformance.wire.dialect import Dialect
from vllm_conformance.wire.exchange import Recorder, read_exchanges
from vllm_conformance.wire.server import Patience, Server

_PROBE_SECONDS = 120  # A server's first request may compile kernels.
_UNFINISHED = "The run has not finished: it is still going, or it was killed."


class Run:
    def __init__(self, options: RunOptions, say: Callable[[str], None]) -> None:
        self.options = options
        self.folder: RunFolder | None = None
        self.problems: list[str] = []
        self._clauses: list[Clause] = []
        self._say = say
        self._started = time.time()
        self._entry: ModelEntry | None = None
        self._target: Target | None = None
        self._managed: ManagedServer | None = None
        self._flags: list[str] | None = None
        self._scored = False
        self._resources = ExitStack()
        self._judgements: dict[str, Judgement] = {}

    def start(self, clauses: Sequence[Clause]) -> Briefing:
        """Reaches or starts the server and probes it. Bad input ends the run before there is a folder."""
        options = self.options
        self._clauses = sorted(clauses, key=lambda each: each.listing_order)
        if not self._clauses:
            raise ConformanceError("No clause is selected.")
        if options.out:
            RunFolder.check_free(options.out)
        load_catalog(options.models)
        api_key = api_key_from_environment()
        if options.url is None:
            model, self._managed = self._launch()
            url, api_key = self._managed.url, self._managed.api_key
        else:
            url = base_url(options.url)
            self._entry = self._resolve() if options.model else None
        with closing(Connection(url, api_key)) as connection:
            identity = reach(connection, api_key is not None, self._entry.source if self._entry else None)
            if options.url is not None:
                model = self._model_facts(self._entry) if self._entry else None
            vocabulary = probe_vocabulary(connection, identity.served_name, model)
            folder = self._open_folder()
            self._say(f"Probing vLLM {identity.version or '(no version)'} at {url}, serving {identity.served_name}")
            recorder, patience = Recorder(folder.exchanges, "probe"), Patience(options.timeout or _PROBE_SECONDS)
            server = Server(connection, recorder, identity.served_name, Dialect(), patience, "probe", "probe")
            may_disrupt = options.disruptive or options.url is None
            target = survey(server, identity, vocabulary, self._entry, model, may_disrupt)
        absent = target.absent | absent_features(model, options.reference)
        self._target = replace(target, seed=options.seed, absent=absent)
        folder.write_json(folder.target, asdict(self._target))
        self._say(f"Running {len(self._clauses)} clauses, profile {options.profile}, seed {options.seed}")
        deadline = time.time() + 60 * options.budget if options.budget else None
        return Briefing(str(folder.path), api_key, options.seed, PROFILES[options.profile], deadline, options.timeout)

    def _launch(self) -> tuple[ModelFacts | None, ManagedServer]:
        options = self.options
        if options.vllm is None and find_spec("vllm") is None:
            raise ConformanceError("Give --url for a running server, or --vllm for a release to install and start.")
        check_flags(options.server_flags)
        # A mistyped model should not have to wait for an install.
        entry = self._resolve() if options.model else None
        model = self._model_facts(entry) if entry else None
        installation = install(options.vllm or sys.prefix, self._say)
        self._entry = entry or self._resolve(installation.cpu)
        model = model or self._model_facts(self._entry)
        log = self._open_folder().server_log
        managed = ManagedServer(installation, self._entry, model, options.server_flags, log, self._say)
        self._resources.enter_context(managed)
        self._flags = list(managed.flags)
        return model, managed

    def _resolve(self, cpu: bool = False) -> ModelEntry:
        return resolve_model(self.options.model, self.options.models, cpu=cpu).with_variant(self.options.variant)

    def _model_facts(self, entry: ModelEntry) -> ModelFacts:
        return load_model_facts(entry, texts_to_encode(), self._say)

    def _open_folder(self) -> RunFolder:
        if self.folder is None:
            self.folder = RunFolder.create(self.options.out)
            self.folder.save(self._report([_UNFINISHED]))
        return self.folder

    def prepare_for(self, clause: Clause, judge: Judge) -> None:
        """The server goes before the reference comes, so that both fit one GPU."""
        if clause.phase >= Phase.RECORDING:
            self.stop_server()
        applies = all(map(judge.target.has, clause.needs))
        if clause.phase == Phase.REFERENCE and applies and self._entry and not self._scored:
            self._scored = True
            try:
                judge.score(self._entry, self._reference_device(judge.target), self.options.reference_dtype, self._say)
            except ConformanceError as error:
                judge.no_reference = f"{error} Mend that and use `vllm-conformance score`, or give --reference off."

    def _reference_device(self, target: Target) -> str:
        """A server that is not ours keeps running, and may need the GPU memory that looks free."""
        beside_a_live_server = self.options.url is not None and is_this_machine(target.url)
        return "cpu" if self.options.reference == "auto" and beside_a_live_server else self.options.reference

    def add(self, clause: Clause, judgement: Judgement) -> None:
        result = judgement.result
        if judgement.cut_short not in (None, STOPPED_EARLY):
            self.add_problem(f"{clause.id}: {judgement.cut_short}")
        if clause not in self._clauses:
            if not (clause.judges and judgement.findings):
                return
            self._clauses.insert(0, clause)
        self._judgements[clause.id] = judgement
        if result.reason != STOPPED_EARLY:
            self._say(f"[{len(self._judgements):2}/{len(self._clauses)}] {result.outcome:14} {clause.id}")
        self._open_folder().save(self._report([_UNFINISHED]))

    def add_problem(self, problem: str) -> None:
        self.problems.append(problem)

    def halt(self, reason: str) -> None:
        self.add_problem(reason)
        if self.folder:
            self.folder.halt(reason)

    def crashed(self, error: BaseException) -> None:
        problem = f"vllm-conformance crashed ({type(error).__name__}: {error})"
        if self.folder:
            with suppress(OSError):
                problem += f"; see {self.folder.keep_traceback(''.join(traceback.format_exception(error)))}"
        self.add_problem(problem)

    def stop_server(self) -> None:
        if self._managed and self._managed.exit_status() is not None:
            self.add_problem(f"The server exited by itself: {self._managed.last_error()}")
        self._managed = None
        self._resources.close()

    def finish(self, judge: Judge | None) -> Report | None:
        """Stops the server and writes the report, if the run got as far as a folder."""
        self.stop_server()
        if self.folder is None:
            return None
        halted = self.folder.halted()
        report = self._report([halted] if halted else [])
        report.requests = sum(1 for _ in read_exchanges(self.folder.exchanges))
        if judge:
            report.coverage, report.drift = coverage(judge.replies, judge.target), drift(judge.replies)
            report.reference = judge.reference.summary if judge.reference else {}
        self.folder.save(report)
        return report

    def _report(self, problems: list[str]) -> Report:
        judgements = [self._judgements[each.id] for each in self._clauses if each.id in self._judgements]
        findings = merge_findings(finding for judgement in judgements for finding in judgement.findings)
        spoiled = {judgement.result.id: set(judgement.spoiled_senders) for judgement in judgements}
        return Report(
            settings=self._settings(),
            strict=self.options.strict,
            server=self._server_facts(self._target) if self._target else {},
            seconds=round(time.time() - self._started, 1),
            clauses=[point_to_findings(self._result(each), findings, spoiled) for each in self._clauses],
            findings=findings,
            problems=list(dict.fromkeys([*problems, *self.problems, *self._missing_requirements().values()])),
        )

    def _result(self, clause: Clause) -> ClauseResult:
        if clause.id not in self._judgements:
            return ClauseResult(clause.id, clause.rule, "not-run", STOPPED_EARLY)
        required = not self._missing_requirements().keys().isdisjoint(clause.needs)
        return replace(self._judgements[clause.id].result, required=required)

    def _missing_requirements(self) -> dict[str, str]:
        if not (self._entry and self._target):
            return {}
        absent, entry = self._target.absent, self._entry
        return {name: f"{entry.name} requires {name}: {absent[name]}" for name in entry.requires if name in absent}

    def _settings(self) -> dict[str, Any]:
        options, entry = self.options, self._entry
        return {
            "suite_version": metadata.version("vllm-conformance"),
            "started": datetime.fromtimestamp(self._started, UTC).isoformat(timespec="seconds"),
            "profile": options.profile,
            "seed": options.seed,
            "only": options.only,
            "vllm": options.vllm,
            "model": entry and {"name": entry.name, "source": entry.source, "revision": entry.revision},
            "variant": options.variant,
            "server_flags": self._flags,
        }

    @staticmethod
    def _server_facts(target: Target) -> dict[str, Any]:
        return {
            "url": target.url,
            "version": target.version,
            "served_name": target.served_name,
            "logprobs_mode": str(target.mode) if target.mode_detected else "unknown",
            "context_length": target.context_length,
            "block_size": target.block_size,
            "dialect": asdict(target.dialect),
            "absent_features": target.absent,
            "tolerance": asdict(target.tolerance),
        }
