"""A judge with a connection, which can also run scenarios. Each process of a run has one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from vllm_conformance.contract.clause import DISRUPTING, Clause, Phase
from vllm_conformance.contract.expect import Ledger, shown
from vllm_conformance.contract.target import Target
from vllm_conformance.errors import ConformanceError, ServerLostError
from vllm_conformance.files import read_json
from vllm_conformance.judging.judge import Judge
from vllm_conformance.judging.watch import Body
from vllm_conformance.options import PROFILES
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.report import NOT_SURVIVED
from vllm_conformance.runner.briefing import Briefing
from vllm_conformance.runner.precautions import with_precautions
from vllm_conformance.runner.scenario import Scenario
from vllm_conformance.wire.cases import AnyCase, add_case, read_cases
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.connection import Connection
from vllm_conformance.wire.custody import Custody
from vllm_conformance.wire.exchange import Purpose, Recorder
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Patience, Server
from vllm_conformance.wire.steps import Step

_BASE_PATIENCE_SECONDS = 45
_WEIGHTS_SECONDS = 30 * 60  # 61 GB at 35 MB/s. A server that stops answering /health is given up much sooner.


class LiveJudge(Judge):
    def __init__(self, briefing: Briefing, process_name: str, target: Target | None = None) -> None:
        folder = RunFolder(briefing.folder)
        super().__init__(target or read_json(folder.target, Target), folder, has_key=bool(briefing.api_key))
        self.briefing = briefing
        self._recorder = Recorder(folder.exchanges, process_name)
        self._connection = Connection(self.target.url, briefing.api_key, folder.halted)
        self.key = self._connection.key
        self.restart: Callable[[], None] | None = None
        """Set if the server is the run's own."""
        self.killed_by: Reply | None = None
        self.custody = Custody()

    def close(self) -> None:
        self._connection.close()

    def server(self, clause: Clause) -> Server:
        target, options = self.target, self.briefing.options
        # A request may queue behind a prompt that fills the context, and behind the other workers' batches.
        queueing = 2 * target.context_length * target.seconds_per_token
        patience = Patience(
            _BASE_PATIENCE_SECONDS + queueing, 4 * target.seconds_per_token, _WEIGHTS_SECONDS, target.context_length
        )
        if options.timeout:
            patience = Patience(options.timeout, context_length=target.context_length)
        purpose: Purpose = "private" if clause.private else "check"
        return Server(
            self._connection,
            self._recorder,
            target.served_name,
            target.dialect,
            patience,
            clause.id,
            purpose,
            masks_alone=(target.leaks_masks if options.replay else target.masks_alone) and not clause.private,
            greedy_only=not target.has("sampling") and clause.phase != Phase.INVALID,
            before_sending=self._revive,
            was_killed=partial(setattr, self, "killed_by"),
            witness=self.watch.add,
            precaution=partial(with_precautions, target=target, may_kill=clause.phase == Phase.LETHAL),
            is_ours=options.url is None,
            custody=self.custody,
        )

    def _revive(self) -> None:
        """Only when there is more to send, since a start takes a minute."""
        if killer := self.killed_by:
            cause = f"{NOT_SURVIVED} {killer.exchange.sender}"
        elif self.custody.given_up and self.restart:
            cause = "The server's weights could not be put back"
        else:
            return
        if self.restart is None:
            advice = "Restart it; the run can do that only for a server that it starts itself (--vllm)."
            raise ServerLostError(f"{cause}, so the remaining clauses did not run. {advice}")
        try:
            self.restart()
        except ConformanceError as error:
            raise ServerLostError(f"{cause}, and its restart failed. {error}") from error
        self.killed_by, self.custody.astray, self.custody.given_up = None, None, False

    def _call(self, clause: Clause, body: Body, arguments: dict[str, Any], ledger: Ledger) -> None:
        if clause.cases is None:
            return super()._call(clause, body, arguments, ledger)
        options = self.briefing.options
        scenario = Scenario(
            lambda case: body(**arguments | {"case": case}),
            arguments["server"],
            ledger,
            tokens=self._tokens(clause),
            must_check=clause.judges,
            budget=self.briefing.budget.of(clause),
            before_case=partial(self._before_case, clause),
        )
        scenario.rerun(read_cases(self.folder.recalled, clause.id))
        exact = clause.id in self.briefing.recalled_only
        if not (exact and (options.replay or ledger.condition_met or not clause.judges)):
            scenario.run(clause.cases(self.target), f"{options.seed}/{clause.id}")
        return None

    def _tokens(self, clause: Clause) -> int:
        return clause.tokens * PROFILES[self.briefing.options.profile]

    def _before_case(self, clause: Clause, case: AnyCase) -> None:
        self.watch.flush()
        if not (
            isinstance(case, Sequence) and any(all(isinstance(each, kind) for each in case) for kind in (Request, Step))
        ):
            raise ConformanceError(f"a case is a list of requests or a list of steps, not {shown(case)}")
        if clause.phase not in DISRUPTING and any(isinstance(each, Step) and each.disrupts for each in case):
            raise ConformanceError("its steps would disturb the other clauses, so it must say phase=Phase.DISRUPTIVE")
        if case and clause.family != "client":  # A client's calls are made anew from its contract.
            add_case(self.folder.cases, clause.id, case)
