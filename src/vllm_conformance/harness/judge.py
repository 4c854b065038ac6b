"""Runs one clause, in whichever process, and turns its ledger into an outcome with findings."""

import itertools
import json
import math
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import msgspec

from vllm_conformance.errors import ConformanceError, ServerLostError
from vllm_conformance.files import is_full_disk
from vllm_conformance.harness.clause import Case, Clause, Phase
from vllm_conformance.harness.expect import Ledger, Symptom, recording_into, shown
from vllm_conformance.harness.scenario import Scenario
from vllm_conformance.harness.watch import Body, Harvest, Watch, for_the_reply_rules, new_ledger
from vllm_conformance.reference.reference import Reference, reference_pass
from vllm_conformance.results.curl import curl_line
from vllm_conformance.results.folder import DISK_FULL, RunFolder
from vllm_conformance.results.report import ClauseResult, Evidence, Finding, Outcome
from vllm_conformance.results.text import difference
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.target import Target
from vllm_conformance.wire.address import API_KEY_VARIABLE
from vllm_conformance.wire.cases import add_case, read_cases
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.connection import Connection
from vllm_conformance.wire.exchange import Exchange, Purpose, Recorder, count_exchanges, read_exchanges
from vllm_conformance.wire.server import Patience, Server

STOPPED_EARLY = "the run stopped early"

MOST_POOLED_REPLIES = 20_000
MOST_SCORED_REPLIES = 4_000
"""These keep the end of a long run within minutes, and the reference within memory."""

_BASE_PATIENCE_SECONDS = 45
_LONGEST_INLINE_BODY = 700


@dataclass(frozen=True)
class Briefing:
    """What a process needs in order to run clauses. It goes to the workers in memory, since it holds the API key."""

    folder: str
    api_key: str | None = None
    seed: int = 0
    token_factor: int = 1
    deadline: float | None = None
    timeout: float | None = None
    recalled_only: list[str] = field(default_factory=list)
    """The senders that draw no cases of their own."""
    replaying: bool = False
    shares: dict[str, tuple[float, float]] = field(default_factory=dict)
    """For scenarios that fill a time budget: their part of the time that is left before a moment, and that moment."""


@dataclass
class Judgement:
    result: ClauseResult
    findings: list[Finding] = field(default_factory=list)
    spoiled_senders: list[str] = field(default_factory=list)
    cut_short: str | None = None
    notes: list[str] = field(default_factory=list)

    def to_text(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_text(cls, text: str) -> Self:
        return msgspec.convert(json.loads(text), cls)


class Judge:
    def __init__(self, briefing: Briefing, process_name: str, target: Target | None = None) -> None:
        self._briefing = briefing
        self._folder = RunFolder(Path(briefing.folder))
        self.target = target or Target.from_json(json.loads(self._folder.target.read_bytes()))
        self._recorder = Recorder(self._folder.exchanges, process_name)
        self._connection = Connection(self.target.url, briefing.api_key, self._folder.halted)
        self.reference: Reference | None = None
        self.no_reference = STOPPED_EARLY
        self.restart: Callable[[], None] | None = None
        """Set if the server is the run's own."""
        self.killed_by: Reply | None = None
        self.watch = Watch({}, self.target, self._running)
        self.gathered = Harvest()
        """In the controlling process: what every process's watch has found."""

    def close(self) -> None:
        self._connection.close()

    def start_watching(self, rules: Mapping[Clause, Body]) -> None:
        self.watch = Watch(rules, self.target, self._running)

    def recording(self, most: int | None = None) -> Iterator[Reply]:
        """The run's traffic so far, or an even sample of about `most` replies. No process may be sending."""
        every = math.ceil(count_exchanges(self._folder.exchanges) / most) if most else 1
        return map(self.target.dialect.read, read_exchanges(self._folder.exchanges, every=max(every, 1)))

    @property
    def replies(self) -> list[Reply]:
        """All of it in memory, for scripts that study a small run."""
        return list(self.recording())

    @property
    def readable(self) -> list[Reply]:
        return list(filter(for_the_reply_rules, self.recording()))

    def score(self, entry: ModelEntry, device: str, dtype: str, say: Callable[[str], None]) -> None:
        replies = filter(for_the_reply_rules, self.recording(MOST_SCORED_REPLIES))
        self.reference = reference_pass(replies, self.target, entry, device, dtype, say)

    def server(self, clause: Clause) -> Server:
        target = self.target
        # A request may queue behind a prompt that fills the context, and behind the other workers' batches.
        queueing = 2 * target.context_length * target.seconds_per_token
        patience = Patience(_BASE_PATIENCE_SECONDS + queueing, 4 * target.seconds_per_token)
        if self._briefing.timeout:
            patience = Patience(self._briefing.timeout)
        purpose: Purpose = "private" if clause.private else "check"
        return Server(
            self._connection,
            self._recorder,
            target.served_name,
            target.dialect,
            patience,
            clause.id,
            purpose,
            masks_alone=(target.leaks_masks if self._briefing.replaying else target.masks_alone) and not clause.private,
            greedy_only=not target.has("sampling") and clause.phase != Phase.INVALID,
            before_sending=self._revive,
            was_killed=partial(setattr, self, "killed_by"),
            witness=self.watch.add,
        )

    def _revive(self) -> None:
        """Only when there is more to send, since a start takes a minute."""
        if self.killed_by is None:
            return
        cause = f"The server did not survive {self.killed_by.exchange.sender} (exchange {self.killed_by.exchange.id})"
        if self.restart is None:
            raise ServerLostError(f"{cause}. Only a server that the run starts (--vllm) can be restarted.")
        try:
            self.restart()
        except ConformanceError as error:
            raise ServerLostError(f"{cause}, and its restart failed. {error}") from error
        self.killed_by = None

    def judge(self, clause: Clause, body: Callable[..., object], arguments: dict[str, Any]) -> Judgement:
        if absent := [self.target.absent[need] for need in clause.all_needs if not self.target.has(need)]:
            return Judgement(ClauseResult(clause.id, clause.rule, "not-applicable", absent[0]))
        if "reference" in clause.needs and self.reference is None:
            return Judgement(ClauseResult(clause.id, clause.rule, "not-run", self.no_reference))
        ledger = new_ledger(self.target)
        if clause in self.watch.rules:
            ledger = self.gathered.ledgers.get(clause.id, ledger)
        else:
            with self._running(ledger):
                if clause.cases:
                    self._run_scenario(clause, body, arguments, ledger)
                else:
                    body(**arguments)
        cut_short = ledger.cut_short
        findings = [self._finding(clause, symptom, ledger) for symptom in ledger.symptoms.values()]
        outcome: Outcome = "pass"
        if ledger.failures:
            outcome = "fail"
        elif findings:
            outcome = "known"
        elif ledger.obstacle and not (cut_short or ledger.checks):
            return Judgement(ClauseResult(clause.id, clause.rule, "not-applicable", ledger.obstacle))
        elif cut_short or (clause.judges and not ledger.condition_met):
            outcome = "not-run"
        seconds = round(ledger.seconds, 3)
        reason = next((difference(finding) for finding in findings if finding.outcome == outcome), cut_short)
        result = ClauseResult(clause.id, clause.rule, outcome, reason, dict(ledger.checks), seconds=seconds)
        for finding, symptom in zip(findings, ledger.symptoms.values(), strict=True):
            result.faults[finding.key] = sorted(symptom.paths)
        return Judgement(result, findings, sorted(ledger.spoiled_senders), cut_short, ledger.notes)

    @contextmanager
    def _running(self, ledger: Ledger) -> Iterator[None]:
        """Whatever goes wrong in a clause ends that clause only, and is noted in its ledger."""
        started = time.monotonic()
        try:
            with recording_into(ledger):
                yield
        except ServerLostError as error:
            self._folder.halt(str(error))
            ledger.cut_short = STOPPED_EARLY
        except Exception as error:
            if is_full_disk(error):
                self._folder.halt(DISK_FULL)
                ledger.cut_short = STOPPED_EARLY
            else:
                log = self._folder.keep_traceback(traceback.format_exc())
                ledger.cut_short = f"vllm-conformance crashed ({type(error).__name__}: {shown(str(error))}); see {log}"
        finally:
            ledger.settle()
            ledger.seconds += time.monotonic() - started

    def _run_scenario(self, clause: Clause, body: Body, arguments: dict[str, Any], ledger: Ledger) -> None:
        assert clause.cases
        briefing = self._briefing
        share, numbers = briefing.shares.get(clause.id), itertools.count(1)

        def run_case(case: Case) -> None:
            given: dict[str, Any] = {"case": case}
            if self.target.nightly and "target" in arguments:
                given["target"] = replace(self.target, tolerance=self.target.tolerance.for_case(next(numbers)))
            body(**arguments | given)

        scenario = Scenario(
            run_case,
            arguments["server"],
            ledger,
            tokens=clause.tokens * briefing.token_factor,
            must_check=clause.judges,
            deadline=briefing.deadline,
            before_case=partial(self._before_case, clause),
            until=share and time.time() + share[0] * (share[1] - time.time()),
        )
        scenario.rerun(read_cases(self._folder.recalled, clause.id))
        exact = clause.id in briefing.recalled_only
        if not (exact and (briefing.replaying or ledger.condition_met or not clause.judges)):
            scenario.run(clause.cases(self.target), f"{briefing.seed}/{clause.id}")

    def _before_case(self, clause: Clause, case: Case) -> None:
        self.watch.flush()
        if case and clause.family != "client":  # A client's calls are made anew from its contract.
            add_case(self._folder.cases, clause.id, case)

    def _finding(self, clause: Clause, symptom: Symptom, ledger: Ledger) -> Finding:
        violation = symptom.smallest
        return Finding(
            clause.id,
            clause.rule,
            violation.subject,
            expected=shown(violation.expected),
            observed=shown(violation.observed),
            where=violation.where,
            exchanges=[self._evidence(exchange) for exchange in violation.exchanges],
            seen_in=sorted(symptom.exchange_ids),
            judged=ledger.judged,
            likely_cause=violation.cause,
            known_fault=symptom.known_fault,
            case=[asdict(request) for request in violation.case] if violation.case else None,
        )

    def _evidence(self, exchange: Exchange) -> Evidence:
        body: dict[str, Any] | Path = exchange.request
        if len(json.dumps(body)) > _LONGEST_INLINE_BODY:
            with suppress(OSError):  # On a full disk the line is long instead.
                self._folder.write_json(
                    path := self._folder.path / "requests" / f"{exchange.id}.json", exchange.request
                )
                body = path
        url = self.target.url + exchange.path if exchange.path.startswith("/") else exchange.path
        key_variable = API_KEY_VARIABLE if self._briefing.api_key else None
        curl = curl_line(url, body if exchange.method == "POST" else None, key_variable, exchange.headers)
        return Evidence(exchange.id, exchange.path, exchange.request, exchange.status, curl)
