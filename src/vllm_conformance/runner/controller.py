"""The pytest hooks of the controlling process: it starts the run, leads it through the phases and ends it."""

import pickle
import signal
import sys
from collections.abc import Generator, Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

import pytest

from vllm_conformance.contract.clause import Clause, Phase
from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.judge import Judgement
from vllm_conformance.judging.watch import Harvest
from vllm_conformance.options import RunOptions
from vllm_conformance.progress import Progress
from vllm_conformance.progress.display import Log
from vllm_conformance.results.report import EXIT_STATUS, Report
from vllm_conformance.results.terminal import last_screen, report_summary, room_on, show
from vllm_conformance.results.text import for_a_log
from vllm_conformance.runner.briefing import Briefing
from vllm_conformance.runner.inputs import Inputs
from vllm_conformance.runner.items import (
    BRIEFING_KEY,
    HARVEST_PROPERTY,
    JUDGE,
    JUDGEMENT_PROPERTY,
    SELECTED,
    bodies,
    clause_of,
    plan,
    require_runnable,
)
from vllm_conformance.runner.live_judge import LiveJudge
from vllm_conformance.runner.run import Run
from vllm_conformance.wire.address import without_passwords
from vllm_conformance.wire.interrupts import interrupt


class Controller:
    def __init__(self, config: pytest.Config, options: RunOptions, display: Log | None = None) -> None:
        """Without a `display`, pytest shows the clauses' progress, and our lines go between its own."""
        self._config = config
        self._display = display
        self._run = Run(options, display or Progress(self._say, options.verbose))
        self._session: pytest.Session
        self._clauses: dict[str, Clause] = {}
        self._briefing: Briefing | None = None
        self._begun = self._ended = self._has_workers = False
        self._workers = 1
        self._status = EXIT_STATUS["incomplete"]
        self._screen: list[str] = []
        stops = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup asks to outlive the terminal
            stops.append(signal.SIGHUP)
        self._handlers = {number: signal.signal(number, self._interrupt) for number in stops}

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session
        if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
            terminal.showfspath = False  # The phases go through each file several times.

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        """Workers start only once there is a probed server, and only as many as have work."""
        self._workers = len(specs)
        self._begin()
        parallel = sum(clause.phase == Phase.PARALLEL for clause in self._clauses.values())
        judge = self._config.stash.get(JUDGE, None)
        wanted = parallel if judge and parallel > 1 and not judge.target.masks_alone else 0
        del specs[wanted:]
        self._config.option.tx = [spec._spec for spec in specs]
        self._has_workers = bool(specs)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        assert self._briefing
        parallel = [nodeid for nodeid, clause in self._clauses.items() if clause.phase == Phase.PARALLEL]
        rules = [nodeid for nodeid, clause in self._clauses.items() if clause.phase == Phase.RECORDING]
        node.workerinput[BRIEFING_KEY] = {"briefing": pickle.dumps(self._briefing), "nodeids": parallel, "rules": rules}
        _survive_its_death(node)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool:
        self._begin()
        return True

    def _begin(self) -> None:
        if self._begun:
            return
        self._begun = True
        try:
            self._run.read_inputs()
            # xdist would collect on its workers only, but the later phases run here.
            items = self._session.perform_collect()
            self._clauses = {item.nodeid: clause for item in items if (clause := clause_of(item))}
            if self._session.testsfailed:
                raise ConformanceError("The suites cannot be loaded.")
            selected = [self._clauses[item.nodeid] for item in items if SELECTED in item.stash]
            self._briefing = self._run.start(selected, list(self._clauses.values()), self._workers)
            judge = self._config.stash[JUDGE] = LiveJudge(self._briefing, "main")
            judge.start_watching(bodies(items))
            judge.watch.add_all(judge.recording())  # the probes
            judge.gathered.merge(judge.watch.take())
        except (ConformanceError, OSError, pytest.UsageError) as error:
            self._run.add_problem(str(error))
            self._briefing = None
        except KeyboardInterrupt:
            self._briefing = None

    def plan(self, collected: Sequence[pytest.Item], asked_for: Sequence[pytest.Item]) -> list[pytest.Item]:
        require_runnable(self._config, collected)
        self.inputs.require_known(self._run.options, bodies(collected))
        self._run.tally.filtered_out = {each.id for each in bodies(collected)} - {each.id for each in bodies(asked_for)}
        return plan(collected, asked_for, self.inputs.only, self.inputs.relied_on, self.inputs.wants_every_rule)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if self._briefing is None:
            return True
        items = [item for item in session.items if item.nodeid in self._clauses]
        if self._has_workers:
            self._config.pluginmanager.get_plugin("dsession").pytest_runtestloop()  # type: ignore[union-attr]
            session.testscollected = len(items)
            items = [item for item in items if self._clauses[item.nodeid].phase != Phase.PARALLEL]
        for item, following in zip(items, [*items[1:], None], strict=False):
            if session.shouldfail or session.shouldstop:
                break
            self._run.prepare_for(self._clauses[item.nodeid], self._config.stash[JUDGE])
            self._config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (clause := self._clauses.get(report.nodeid)) is None:
            return
        properties = dict(report.user_properties)
        judgement = properties.get(JUDGEMENT_PROPERTY)
        if HARVEST_PROPERTY in properties and report.when == "call":
            self._config.stash[JUDGE].gathered.merge(Harvest.from_text(str(properties[HARVEST_PROPERTY])))
            self._run.news.look_at_the_reply_rules(self._config.stash[JUDGE])
        if judgement is None and report.failed:
            self._run.add_problem(f"{clause.id} could not run: {report.longreprtext.strip().splitlines()[-1]}")
        elif judgement is not None and report.when == "call":
            self._run.add(clause, Judgement.from_text(str(judgement)))

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> bool:
        self._run.crashed(excinfo.value)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, object, object]:
        self._ignore_signals()
        try:
            return (yield)
        finally:
            self._end()
            session.exitstatus = self._status

    def pytest_unconfigure(self) -> None:
        """pytest gets here even when it skips `pytest_sessionfinish`."""
        self._end()
        if self._display:
            self._display.close()
        show(self._screen, sys.stdout if self._briefing else sys.stderr)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    @property
    def inputs(self) -> Inputs:
        return self._run.inputs

    @property
    def exit_status(self) -> int:
        return self._status

    def _end(self) -> None:
        if self._ended:
            return
        self._ended = True
        self._ignore_signals()
        judge, report = self._config.stash.get(JUDGE, None), None
        try:
            report = self._run.finish(judge)
            if report and self._briefing and self._run.folder:
                self._screen = self._last_screen(report, self._run.folder.path)
                self._status = EXIT_STATUS[report.verdict]
                return
        except Exception as error:
            self._run.crashed(error)
        finally:
            self._run.stop_server(judge)
            self._run.scratch.remove()
            if judge:
                judge.close()
        self._screen = self._no_start_screen(report)

    def _last_screen(self, report: Report, folder: Path) -> list[str]:
        if self._run.options.verbose:
            return last_screen(report, folder)
        return report_summary(report, folder, room_on(sys.stdout))

    def _no_start_screen(self, report: Report | None) -> list[str]:
        """The error comes last, where a parent command reads it."""
        lines = []
        if report and self._run.folder:
            lines = [f"In flight: {each.curl}" for finding in report.findings for each in finding.exchanges]
            lines.append(f"Results:  {self._run.folder.path}")
        problems = "\n".join(dict.fromkeys(self._run.tally.problems)) or "The run did not start."
        return [for_a_log(line) for line in (*lines, *map(without_passwords, f"error: {problems}".splitlines()))]

    def _say(self, line: str) -> None:
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if terminal:
            if self._config.get_terminal_writer().width_of_current_line:  # pytest's dots
                terminal.line("")
            terminal.write_line(for_a_log(line))
        else:
            print(for_a_log(line), flush=True)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        self._ignore_signals()
        self._run.interrupted = True
        self._run.halt(f"Interrupted by {signal.Signals(number).name}.")
        interrupt()

    def _ignore_signals(self) -> None:
        """Nothing may cut the stopping of the server short."""
        for number in self._handlers:
            signal.signal(number, lambda *_: None)


def _survive_its_death(node: Any) -> None:
    """xdist raises if it sends work to a worker that has just died. Left alone, it notices and hands the work on."""
    send = node.send_runtest_some

    def send_if_alive(indices: Sequence[int]) -> None:
        with suppress(OSError):
            send(indices)

    node.send_runtest_some = send_if_alive


OPTIONS = pytest.StashKey[RunOptions]()
"""Where a program that starts pytest itself may leave a run's options. Our own commands pass them as an argument."""
CONTROLLER = pytest.StashKey[Controller]()


def take_control(config: pytest.Config, options: RunOptions, display: Log | None = None) -> Controller:
    controller = config.stash[CONTROLLER] = Controller(config, options, display)
    config.pluginmanager.register(controller, "vllm-conformance-controller")
    return controller
