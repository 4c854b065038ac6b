"""One run from start to verdict, as the controlling process sees it: what happens in which order."""

import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from functools import partial

from vllm_conformance.contract.clause import Clause, Phase, in_listing_order, names_in
from vllm_conformance.contract.target import Target
from vllm_conformance.errors import ConformanceError
from vllm_conformance.families.own_traffic import CLAUSE as OWN_TRAFFIC
from vllm_conformance.files import is_full_disk
from vllm_conformance.judging.compare import require_same_model
from vllm_conformance.judging.conclude import conclude
from vllm_conformance.judging.judge import STOPPED_EARLY, Judgement
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.judging.tally import Tally
from vllm_conformance.options import RunOptions
from vllm_conformance.probe import identify, probe
from vllm_conformance.probe.defaults import probe_defaults, probe_output_cap
from vllm_conformance.probe.megatron import UNVERIFIED
from vllm_conformance.probe.openapi import request_fields
from vllm_conformance.progress import Work, mention, progress_of, working
from vllm_conformance.reference.reference import absent_features
from vllm_conformance.results.folder import DISK_FULL, RunFolder
from vllm_conformance.results.report import Report
from vllm_conformance.results.words import counted
from vllm_conformance.runner.adapters import provide_adapters
from vllm_conformance.runner.briefing import Briefing
from vllm_conformance.runner.budget import Budget
from vllm_conformance.runner.checkpoints import not_restored, provide_checkpoints
from vllm_conformance.runner.death import add_death, explain_deaths
from vllm_conformance.runner.forecast import Forecast
from vllm_conformance.runner.inputs import Inputs
from vllm_conformance.runner.kept_failures import failures_folder, keep_failures, recall_failures
from vllm_conformance.runner.live_judge import LiveJudge
from vllm_conformance.runner.news import News
from vllm_conformance.runner.own_traffic import REFERENCE, refused_in_a_replay
from vllm_conformance.runner.provision import Needs, Provision
from vllm_conformance.runner.recall import Recall, has_own_traffic, recall_baseline, recall_for_replay
from vllm_conformance.runner.scratch import Scratch
from vllm_conformance.runner.serving import Serving
from vllm_conformance.runner.vouching import fit_the_model, started_on_the_model
from vllm_conformance.wire.address import is_this_machine
from vllm_conformance.wire.connection import Connection
from vllm_conformance.wire.exchange import Recorder, count_exchanges

_SAVE_SECONDS = 2.0
_UNFINISHED = "The run has not finished: it is still going, or it was killed."
_PROVIDERS: list[Callable[[Needs], Provision]] = [provide_checkpoints, provide_adapters]


class Run:
    def __init__(self, options: RunOptions, say: Callable[[str], None]) -> None:
        self.options = options
        self.folder: RunFolder | None = None
        self.tally = Tally(options)
        self._say = progress_of(say)
        self._serving = Serving(options, self._say)
        self._checking = ExitStack()
        self._work: tuple[Work, Forecast] | None = None
        self.news = News(self._say.announce, options.strict, [], None)
        self.scratch = Scratch(shared=options.url is not None)
        self._scored = False
        self._end: str | None = None
        """How our own server ended, unless a finding accounts for that."""
        self._kills: dict[str, str] = {}
        """The same, by the clause that killed it."""
        self._saved = 0.0
        self._request_fields: dict[str, str] = {}
        self.interrupted = False
        self.inputs = Inputs()

    def read_inputs(self) -> None:
        self.inputs = Inputs.read_unchecked(self.options)
        self.tally.waivers = self.inputs.waivers
        baseline = self.inputs.baseline.report if self.inputs.baseline else None
        self.news = News(self._say.announce, self.options.strict, self.inputs.waivers, baseline)

    def start(self, clauses: Sequence[Clause], planned: Sequence[Clause] = (), workers: int = 1) -> Briefing:
        """`planned` also has the traffic and the guards. A mistyped option ends the run before there is a folder."""
        options, serving = self.options, self._serving
        self.tally.clauses = in_listing_order(clauses)
        if not self.tally.clauses:
            raise ConformanceError("No clause is selected.")
        if options.out:
            RunFolder.check_free(options.out)
        serving.read_options()
        self.tally.entry = serving.entry
        folder = self._open_folder()
        installation = serving.prepare()
        needs = Needs(
            options, self.tally.clauses, serving.entry, lambda: serving.model, installation, self.scratch, self._say
        )
        needs = replace(needs, add_note=self.tally.notes.append, add_problem=self.add_problem)
        provisions = [provide(needs) for provide in _PROVIDERS]
        if installation:
            managed = serving.start(installation, folder.server_log, provisions)
            self.tally.server_flags = list(managed.flags)
            self.tally.notes += managed.warnings

        with working(self._say, "Probing the server", opening=""):
            target = self.tally.target = self._probe(provisions)
        folder.write_json(folder.target, asdict(target))
        folder.write_json(folder.contracts, asdict(self.inputs.contracts))
        recalled_only = self._recall(folder, target)
        self._say(
            f"Running {counted(len(self.tally.clauses), 'clause')}, profile {options.profile}, seed {options.seed}"
        )
        budget = Budget.start(options, target, planned, workers)
        work = self._checking.enter_context(working(self._say, "Checking clauses", opening=""))
        self._work = work, Forecast(planned, target, options, budget, workers)
        self._tell_how_far()
        return Briefing(options, folder.path, serving.api_key, budget, recalled_only)

    def _probe(self, provisions: Sequence[Provision]) -> Target:
        options, serving = self.options, self._serving
        with closing(Connection(serving.url, serving.api_key)) as connection:
            found = identify(connection, serving.setup)
            serving.watch(connection)
            target = probe(connection, serving.model, serving.setup, self._open_recorder, self._say, found)
            self._request_fields = request_fields(connection)
            target = replace(target, dialect=replace(target.dialect, defaults=probe_defaults(connection, target)))
            if not target.dialect.is_megatron and (options.deep or self.inputs.own_traffic):
                target = replace(target, output_cap=probe_output_cap(connection, target))
            for provision in provisions:
                target = provision.complete(target, connection)
        if target.dialect.is_megatron:
            self.tally.notes.append(UNVERIFIED)
        absent = target.absent | absent_features(serving.model, options.reference)
        if not options.deep:
            absent["deep"] = "long outputs, large groups and crowds take minutes; give --profile deep"
        if not (self.inputs.own_traffic or has_own_traffic(self.inputs.replayed)):
            absent["own_traffic"] = "it sends your own traffic; give --prompts FILE or --sampling JSON"
        return replace(target, seed=options.seed, nightly=options.nightly, max_kl=options.max_kl, absent=absent)

    def _recall(self, folder: RunFolder, target: Target) -> list[str]:
        """Lays out the earlier runs' cases, and returns the senders that send no others."""
        options, inputs = self.options, self.inputs
        recall = Recall(folder, target)
        if inputs.own_traffic:
            with closing(Connection(target.url, self._serving.api_key)) as connection:
                for case in inputs.own_traffic.cases(target, connection):
                    recall.lay_out(OWN_TRAFFIC, case)
            for line in inputs.own_traffic.misfits():
                self._say(line)
        if inputs.replayed:
            named = not names_in(options.only).isdisjoint([OWN_TRAFFIC, "rollout"])
            stored = [each for each in self.tally.clauses if each.id != OWN_TRAFFIC or named]
            return recall_for_replay(folder, target, inputs.replayed, stored, inputs.suites, self.tally)
        if options.nightly:
            self.tally.notes += recall_failures(failures_folder(options.failures, target), recall)
        if inputs.baseline:
            require_same_model(inputs.baseline, target, self.tally.model)
            self.tally.baseline = inputs.baseline.report
            recall_baseline(recall, inputs.baseline, options.same_cases)
        self.tally.notes += recall.notes
        return sorted(recall.taken - recall.refused.keys()) if options.same_cases else []

    def _open_recorder(self) -> Recorder:
        return Recorder(self._open_folder().exchanges, "probe")

    def _open_folder(self) -> RunFolder:
        if self.folder is None:
            self.folder = RunFolder.create(self.options.out)
            self.tally.folder = self.options.out or self.folder.path
            self.folder.hold_reserve()
            self.folder.save(self.tally.report([_UNFINISHED]))
        return self.folder

    def prepare_for(self, clause: Clause, judge: LiveJudge) -> None:
        """The server goes before the reference comes, so that both fit one GPU."""
        judge.restart = partial(self._restart, judge) if self._serving.managed else None
        if entry := self.tally.entry:
            judge.custody.started_on_the_model = partial(started_on_the_model, judge.target, entry)
        if entry and judge.target.has("reference"):
            where = self._reference_device(judge.target), self.options.reference_dtype
            judge.custody.fit_the_model = partial(fit_the_model, judge.target, entry, *where, self._say)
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
                judge.no_reference = f"{error} Fix that and use `vllm-conformance score`, or give --reference off."

    def _restart(self, judge: LiveJudge) -> None:
        assert self._serving.managed
        self._keep_the_kill(judge)
        self._serving.managed.restart()

    def _keep_the_kill(self, judge: LiveJudge | None) -> None:
        if judge and judge.killed_by and (death := self._serving.death):
            self._kills.setdefault(judge.killed_by.exchange.sender, death)

    def _reference_device(self, target: Target) -> str:
        """A server that is not ours keeps running, and may need the GPU memory that looks free."""
        urls = [target.url, *target.worker_urls] if self.options.url is not None else []
        beside_a_live_server = any(map(is_this_machine, urls))
        return "cpu" if self.options.reference == "auto" and beside_a_live_server else self.options.reference

    def add(self, clause: Clause, judgement: Judgement) -> None:
        is_news = clause.id == REFERENCE and judgement.result.outcome != "not-applicable"
        if is_news and self.inputs.wants_every_rule and clause not in self.tally.clauses:
            self.tally.clauses.append(clause)  # The other rules that were not selected are listed only if they fail.
        is_reported = self.tally.add(clause, judgement)
        self._tell_how_far(clause)
        if not is_reported:
            return
        self.news.add(judgement)
        if judgement.result.reason != STOPPED_EARLY:
            done = f"[{len(self.tally.judgements):2}/{len(self.tally.clauses)}]"
            mention(self._say, f"{done} {judgement.result.outcome:14} {clause.id}")
        # Saving takes milliseconds, which would add up over the many clauses that take less.
        if judgement.findings or time.monotonic() - self._saved > _SAVE_SECONDS:
            self._saved = time.monotonic()
            try:
                self._open_folder().save(self.tally.report([_UNFINISHED]))
            except OSError as error:
                self.halt(DISK_FULL if is_full_disk(error) else f"The report cannot be written: {error}")

    def _tell_how_far(self, ended: Clause | None = None) -> None:
        if self._work:
            work, forecast = self._work
            if ended:
                forecast.note(ended, work.task.own_seconds)
            work.task.expect(forecast.share(work.task.own_seconds), forecast.left())
            work.report(f"{len(self.tally.judgements)} of {len(self.tally.clauses)}")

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

    def stop_server(self, judge: LiveJudge | None = None) -> None:
        death_is_a_finding = judge and (judge.killed_by or judge.custody.given_up)
        self._keep_the_kill(judge)
        if not death_is_a_finding:
            self._end = self._end or self._serving.death
        if judge and not (death_is_a_finding or judge.folder.halted()) and (death := self._serving.look_last()):
            self.add_problem(death)
        self._serving.stop()

    def finish(self, judge: LiveJudge | None) -> Report | None:
        """Stops the server and writes the report, if the run got as far as a folder."""
        self._checking.close()
        with working(self._say, "Finishing", opening=""):
            return self._finish(judge)

    def _finish(self, judge: LiveJudge | None) -> Report | None:
        self.stop_server(judge)
        if self.folder is None:
            return None
        self.folder.release_reserve()
        if judge:
            self._add_what_the_watch_found(judge)
            if judge.custody.astray and self.options.url is not None:
                self.add_problem(not_restored(judge.custody.astray, judge.target))
        halted = self.folder.halted()
        report = self.tally.report([halted] if halted else [], self.interrupted or halted == DISK_FULL)
        report.requests = count_exchanges(self.folder.exchanges)
        add_death(report, self.folder, self._serving.url, self._serving.api_key is not None)
        explain_deaths(report, self._end, self._kills, self.folder.server_log if self.options.url is None else None)
        if judge:
            self._complete(report, judge, self.folder)
        self.folder.publish(report)
        return report

    def _add_what_the_watch_found(self, judge: LiveJudge) -> None:
        """A run that was stopped has not reached its reply rules, but a fault that they saw stands."""
        judge.gathered.merge(judge.watch.take())
        for clause, (body, _) in judge.watch.rules.items():
            if clause.id not in self.tally.judgements and (judgement := judge.judge(clause, body, {})).findings:
                self.tally.add(clause, judgement)

    def _complete(self, report: Report, judge: LiveJudge, folder: RunFolder) -> None:
        coverage = judge.gathered.coverage
        report.coverage, report.drift = coverage.to_json(judge.target), sorted(coverage.drift)
        report.depth = coverage.depth.to_json()
        report.reference = judge.reference.summary if judge.reference else {}
        if own_traffic := self.inputs.own_traffic:
            report.settings |= {"prompts": self.options.prompts and str(self.options.prompts)}
            report.settings |= {"sampling": self.options.sampling}
            own_traffic.account(report, judge)
        elif has_own_traffic(self.inputs.replayed):
            report.problems += refused_in_a_replay(judge)
        surface = replace(
            judge.gathered.surface_builder.surface,
            request_fields=self._request_fields,
            flags=self._serving.offered_flags,
        )
        folder.write_json(folder.surface, asdict(surface))
        run = StoredRun(folder, report, judge.target)
        conclude(run, self.inputs.baseline)
        if self.options.nightly:
            try:
                keep_failures(failures_folder(self.options.failures, judge.target), run)
            except (OSError, ConformanceError) as error:
                report.notes.append(f"The failing cases could not be kept for the next night: {error}")
