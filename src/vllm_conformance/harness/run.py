"""One run from start to verdict, as the controlling process sees it. It owns the server and the report."""

import os
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from importlib.util import find_spec

from vllm_conformance.errors import ConformanceError
from vllm_conformance.files import is_full_disk
from vllm_conformance.harness.clause import Clause, Phase
from vllm_conformance.harness.inputs import Inputs
from vllm_conformance.harness.judge import STOPPED_EARLY, Briefing, Judge, Judgement
from vllm_conformance.harness.kept_failures import failures_folder, keep_failures, recall_failures
from vllm_conformance.harness.options import PROFILES, RunOptions
from vllm_conformance.harness.recall import Recall, every_case, failing_cases, recall_for_replay
from vllm_conformance.harness.schedule import time_shares
from vllm_conformance.harness.tally import Tally
from vllm_conformance.probe.chat import probe_chat
from vllm_conformance.probe.control import probe_control
from vllm_conformance.probe.frontend import probe_frontend
from vllm_conformance.probe.megatron import UNVERIFIED, Megatron, megatron_target, recognise_megatron
from vllm_conformance.probe.openapi import request_fields
from vllm_conformance.probe.reach import Identity, reach
from vllm_conformance.probe.rendering import probe_rendering
from vllm_conformance.probe.survey import survey
from vllm_conformance.probe.vocabulary import probe_vocabulary, texts_to_encode
from vllm_conformance.reference.reference import absent_features
from vllm_conformance.results.folder import DISK_FULL, RunFolder
from vllm_conformance.results.report import Report
from vllm_conformance.servers.catalog import ModelEntry, resolve_model
from vllm_conformance.servers.command import check_flags, serve_environment
from vllm_conformance.servers.hub import start_resident_worker
from vllm_conformance.servers.install import install
from vllm_conformance.servers.launch import ManagedServer
from vllm_conformance.servers.model_facts import ModelFacts, load_model_facts, model_location
from vllm_conformance.servers.offered_flags import listing_flags
from vllm_conformance.signoff.compare import require_same_model
from vllm_conformance.signoff.conclude import conclude
from vllm_conformance.signoff.stored_run import StoredRun
from vllm_conformance.target import Target
from vllm_conformance.wire.address import api_key_from_environment, base_url, is_this_machine
from vllm_conformance.wire.connection import Connection
from vllm_conformance.wire.dialect import Dialect
from vllm_conformance.wire.exchange import Recorder, count_exchanges
from vllm_conformance.wire.server import Patience, Server

_PROBE_SECONDS = 120  # A server's first request may compile kernels.
_SAVE_SECONDS = 2.0
_UNFINISHED = "The run has not finished: it is still going, or it was killed."


class Run:
    def __init__(self, options: RunOptions, say: Callable[[str], None]) -> None:
        self.options = options
        self.folder: RunFolder | None = None
        self.tally = Tally(options)
        self._say = say
        self._managed: ManagedServer | None = None
        self._scored = False
        self._saved = 0.0
        self._resources = ExitStack()
        self._request_fields: dict[str, str] = {}
        self._flags: dict[str, str] = {}
        self.interrupted = False
        self.inputs = Inputs()

    def read_inputs(self) -> None:
        self.inputs = Inputs.read(self.options)
        self.tally.waivers = self.inputs.waivers

    def start(self, clauses: Sequence[Clause]) -> Briefing:
        """Reaches or starts the server and probes it. Bad input ends the run before there is a folder."""
        options = self.options
        self.tally.clauses = sorted(clauses, key=lambda each: each.listing_order)
        if not self.tally.clauses:
            raise ConformanceError("No clause is selected.")
        if options.out:
            RunFolder.check_free(options.out)
        api_key = api_key_from_environment()
        if options.url is None:
            model, self._managed = self._launch()
            url, api_key = self._managed.url, self._managed.api_key
        else:
            url = base_url(options.url)
            self.tally.entry = self._resolve() if options.model else None
        with closing(Connection(url, api_key)) as connection:
            found = self._identify(connection, api_key is not None)
            if options.url is not None:
                model = self._model_facts(self.tally.entry) if self.tally.entry else None
            if model and model.has_chat_template:
                start_resident_worker()
            if isinstance(found, Megatron):
                target = self._probe_megatron(connection, found, model)
            else:
                target = self._probe_vllm(connection, found, model, api_key is not None)
            self._request_fields = request_fields(connection)
        folder = self._open_folder()
        absent = target.absent | absent_features(model, options.reference)
        self.tally.target = replace(target, seed=options.seed, nightly=options.nightly, absent=absent)
        folder.write_json(folder.target, asdict(self.tally.target))
        folder.write_json(folder.contracts, asdict(self.inputs.contracts))
        recalled_only = self._recall(folder, self.tally.target)
        self._say(f"Running {len(self.tally.clauses)} clauses, profile {options.profile}, seed {options.seed}")
        deadline = time.time() + 60 * options.budget if options.budget else None
        return Briefing(
            str(folder.path),
            api_key,
            options.seed,
            PROFILES[options.profile],
            deadline,
            options.timeout,
            recalled_only,
            options.replay is not None,
        )

    def with_shares(self, briefing: Briefing, planned: Sequence[Clause], workers: int) -> Briefing:
        target = self.tally.target
        if not (self.options.nightly and briefing.deadline and target):
            return briefing
        applicable = [clause for clause in planned if clause.applies_to(target)]
        lanes = 1 if target.masks_alone else max(workers, 1)
        return replace(briefing, shares=time_shares(applicable, time.time(), briefing.deadline, lanes))

    def _recall(self, folder: RunFolder, target: Target) -> list[str]:
        """Lays out the earlier runs' cases, and returns the senders that send no others."""
        baseline, replayed = self.inputs.baseline, self.inputs.replayed
        if replayed:
            return recall_for_replay(folder, target, replayed, self.tally.clauses)
        recall = Recall(folder, target)
        if self.options.nightly:
            self.tally.notes += recall_failures(failures_folder(self.options.failures, target), recall)
        if baseline:
            require_same_model(baseline, target, self.tally.model)
            recall.add(failing_cases(baseline, baseline.report.findings), baseline.target)
        if baseline and self.options.same_cases:
            recall.add(every_case(baseline), baseline.target)
        for reason, count in Counter(recall.refused.values()).items():
            self.tally.notes.append(f"Earlier cases of {count} scenarios were not sent again: {reason}.")
        return sorted(recall.taken - recall.refused.keys()) if self.options.same_cases else []

    def _identify(self, connection: Connection, has_key: bool) -> Identity | Megatron:
        try:
            return reach(connection, has_key, self.tally.entry.source if self.tally.entry else None)
        except ConformanceError:
            if self.options.url is not None and (found := recognise_megatron(connection, self._probe_seconds)):
                return found
            raise

    def _probe_vllm(
        self, connection: Connection, identity: Identity, model: ModelFacts | None, has_key: bool
    ) -> Target:
        vocabulary = probe_vocabulary(connection, identity.served_name, model)
        server = self._probing_server(connection, identity.served_name, Dialect())
        self._say(
            f"Probing vLLM {identity.version or '(no version)'} at {connection.url}, serving {identity.served_name}"
        )
        may_disrupt = self.options.disruptive or self.options.url is None
        target = self._with_surroundings(survey(server, identity, vocabulary, self.tally.entry, model, may_disrupt))
        target = probe_control(server, target, may_disrupt, has_key=has_key)
        target = probe_rendering(server, probe_frontend(server, target), self.tally.server_flags or ())
        return probe_chat(server, target)

    def _probe_megatron(self, connection: Connection, found: Megatron, model: ModelFacts | None) -> Target:
        target = self._with_surroundings(megatron_target(connection, found, model, self._probe_seconds))
        server = self._probing_server(connection, target.served_name, target.dialect)
        self._say(f"Probing Megatron at {connection.url}")
        self.tally.notes.append(UNVERIFIED)
        return probe_chat(server, probe_rendering(server, target))

    @property
    def _probe_seconds(self) -> float:
        return self.options.timeout or _PROBE_SECONDS

    def _probing_server(self, connection: Connection, served_name: str, dialect: Dialect) -> Server:
        recorder = Recorder(self._open_folder().exchanges, "probe")
        return Server(connection, recorder, served_name, dialect, Patience(self._probe_seconds), "probe", "probe")

    def _with_surroundings(self, target: Target) -> Target:
        entry, companions = self.tally.entry, self._managed or self.options
        return replace(
            target,
            render_url=companions.render_url,
            worker_urls=list(companions.worker_urls),
            model_location=model_location(entry) if entry else None,
            model_revision=entry.revision if entry else None,
        )

    def _launch(self) -> tuple[ModelFacts | None, ManagedServer]:
        options = self.options
        if options.vllm is None and find_spec("vllm") is None:
            raise ConformanceError("Give --url for a running server, or --vllm for a release to install and start.")
        check_flags(options.server_flags)
        # A mistyped model should not have to wait for an install.
        entry = self._resolve() if options.model else None
        model = self._model_facts(entry) if entry else None
        installation = install(options.vllm or sys.prefix, self._say)
        self.tally.entry = entry or self._resolve(installation.cpu)
        model = model or self._model_facts(self.tally.entry)
        log = self._open_folder().server_log
        managed = ManagedServer(installation, self.tally.entry, model, options.server_flags, log, self._say)
        environment = serve_environment(installation, self.tally.entry, os.environ, cores=1)
        with listing_flags(installation, environment) as offered_flags:
            self._resources.enter_context(managed)
            self._flags = offered_flags()
        self.tally.server_flags = list(managed.flags)
        return model, managed

    def _resolve(self, cpu: bool = False) -> ModelEntry:
        return resolve_model(self.options.model, self.options.models, cpu=cpu).with_variant(self.options.variant)

    def _model_facts(self, entry: ModelEntry) -> ModelFacts:
        return load_model_facts(entry, texts_to_encode(), self._say)

    def _open_folder(self) -> RunFolder:
        if self.folder is None:
            self.folder = RunFolder.create(self.options.out)
            self.folder.hold_reserve()
            self.folder.save(self.tally.report([_UNFINISHED]))
        return self.folder

    def prepare_for(self, clause: Clause, judge: Judge) -> None:
        """The server goes before the reference comes, so that both fit one GPU."""
        judge.restart = self._managed.restart if self._managed else None
        if clause.phase >= Phase.RECORDING:
            self.stop_server(judge)
        applies = clause.applies_to(judge.target)
        if clause.phase == Phase.REFERENCE and applies and self.tally.entry and not self._scored:
            self._scored = True
            try:
                judge.score(
                    self.tally.entry, self._reference_device(judge.target), self.options.reference_dtype, self._say
                )
            except ConformanceError as error:
                judge.no_reference = f"{error} Mend that and use `vllm-conformance score`, or give --reference off."

    def _reference_device(self, target: Target) -> str:
        """A server that is not ours keeps running, and may need the GPU memory that looks free."""
        beside_a_live_server = self.options.url is not None and is_this_machine(target.url)
        return "cpu" if self.options.reference == "auto" and beside_a_live_server else self.options.reference

    def add(self, clause: Clause, judgement: Judgement) -> None:
        if not self.tally.add(clause, judgement):
            return
        if judgement.result.reason != STOPPED_EARLY:
            done = f"[{len(self.tally.judgements):2}/{len(self.tally.clauses)}]"
            self._say(f"{done} {judgement.result.outcome:14} {clause.id}")
        # Saving takes milliseconds, which would add up over the many clauses that take less.
        if judgement.findings or time.monotonic() - self._saved > _SAVE_SECONDS:
            self._saved = time.monotonic()
            try:
                self._open_folder().save(self.tally.report([_UNFINISHED]))
            except OSError as error:
                self.halt(DISK_FULL if is_full_disk(error) else f"The report cannot be written: {error}")

    def add_problem(self, problem: str) -> None:
        self.tally.problems.append(problem)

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

    def stop_server(self, judge: Judge | None = None) -> None:
        death_is_a_finding = judge and judge.killed_by
        if self._managed and self._managed.exit_status() is not None and not death_is_a_finding:
            self.add_problem(f"The server exited by itself: {self._managed.last_error()}")
        self._managed = None
        self._resources.close()

    def finish(self, judge: Judge | None) -> Report | None:
        """Stops the server and writes the report, if the run got as far as a folder."""
        self.stop_server(judge)
        if self.folder is None:
            return None
        self.folder.release_reserve()
        if judge:
            self._add_what_the_watch_found(judge)
        halted = self.folder.halted()
        report = self.tally.report([halted] if halted else [], self.interrupted or halted == DISK_FULL)
        report.requests = count_exchanges(self.folder.exchanges)
        if judge:
            self._complete(report, judge, self.folder)
        self.folder.publish(report)
        return report

    def _add_what_the_watch_found(self, judge: Judge) -> None:
        """A run that was stopped has not reached its reply rules, but a fault that they saw stands."""
        judge.gathered.merge(judge.watch.take())
        for clause, (body, _) in judge.watch.rules.items():
            if clause.id not in self.tally.judgements and (judgement := judge.judge(clause, body, {})).findings:
                self.tally.add(clause, judgement)

    def _complete(self, report: Report, judge: Judge, folder: RunFolder) -> None:
        coverage = judge.gathered.coverage
        report.coverage, report.drift = coverage.to_json(judge.target), sorted(coverage.drift)
        report.reference = judge.reference.summary if judge.reference else {}
        surface = replace(
            judge.gathered.surface_builder.surface, request_fields=self._request_fields, flags=self._flags
        )
        folder.write_json(folder.surface, asdict(surface))
        run = StoredRun(folder, report, judge.target)
        conclude(run, self.inputs.baseline)
        if self.options.nightly:
            try:
                keep_failures(failures_folder(self.options.failures, judge.target), run)
            except (OSError, ConformanceError) as error:
                report.notes.append(f"The failing cases could not be kept for the next night: {error}")
