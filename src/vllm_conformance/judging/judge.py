"""Holds replies to a clause, and turns its ledger into an outcome with findings. It needs no connection."""

import json
import math
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import msgspec
import pytest

from vllm_conformance.contract.clause import DECLARATIONS, Clause
from vllm_conformance.contract.consequences import with_harm
from vllm_conformance.contract.expect import Ledger, Symptom, recording_into, shown
from vllm_conformance.contract.irrelevant import Irrelevant
from vllm_conformance.contract.target import Target
from vllm_conformance.errors import ConformanceError, ServerLostError
from vllm_conformance.files import is_full_disk
from vllm_conformance.judging.pool import Pool
from vllm_conformance.judging.watch import (
    VIEWS,
    Body,
    Harvest,
    Watch,
    arguments_of,
    for_the_reply_rules,
    new_ledger,
    shown_to,
)
from vllm_conformance.reference.reference import Reference, reference_pass
from vllm_conformance.reference.sample import MOST_SCORED_REPLIES as MOST_SCORED_REPLIES
from vllm_conformance.results.curl import curl_line
from vllm_conformance.results.folder import DISK_FULL, RunFolder
from vllm_conformance.results.report import ClauseResult, Evidence, Finding, Outcome
from vllm_conformance.results.text import difference
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.wire.address import API_KEY_VARIABLE
from vllm_conformance.wire.api_key import ApiKey
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.exchange import Exchange, count_exchanges, read_exchanges

STOPPED_EARLY = "the run stopped early"

MOST_POOLED_REPLIES = 20_000
"""It keeps the end of a long run within minutes."""
_LONGEST_INLINE_BODY = 700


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
    def __init__(self, target: Target, folder: RunFolder, has_key: bool = False) -> None:
        """`folder` takes what does not fit into a finding: long requests, and tracebacks."""
        self.target = target
        self.folder = folder
        self._has_key = has_key
        self.key = ApiKey()
        self.reference: Reference | None = None
        self.no_reference = STOPPED_EARLY
        self.watch = Watch({}, target, self._running)
        self.gathered = Harvest()
        """In the controlling process: what every process's watch has found."""
        self._sample_notes: dict[str, str] = {}

    def start_watching(self, rules: Mapping[Clause, Body]) -> None:
        self.watch = Watch(rules, self.target, self._running)

    def recording(self, most: int | None = None) -> Iterator[Reply]:
        """The folder's replies so far, or an even sample of about `most`. No process may be sending."""
        every = math.ceil(count_exchanges(self.folder.exchanges) / most) if most else 1
        return map(self.target.dialect.read, read_exchanges(self.folder.exchanges, every=max(every, 1)))

    def pooled_replies(self, clause: Clause | None) -> Iterator[Reply]:
        """If they are only a sample, the clause's judgement says so."""
        dialect = self.target.dialect

        def wants(exchange: Exchange) -> bool:
            return not (clause and callable(clause.pooled)) or clause.pooled(dialect.request_of(exchange))

        pool = Pool.of(self.folder.exchanges, MOST_POOLED_REPLIES, wants)
        if clause and pool.note:
            self._sample_notes[clause.id] = pool.note
        yield from map(dialect.read, pool)

    @property
    def replies(self) -> list[Reply]:
        """All of it in memory, for scripts that study a small run."""
        return list(self.recording())

    @property
    def readable(self) -> list[Reply]:
        return list(filter(for_the_reply_rules, self.recording()))

    def score(self, entry: ModelEntry, device: str, dtype: str, say: Callable[[str], None]) -> None:
        self.reference = reference_pass(self.recording(), self.target, entry, device, dtype, say)

    def judge_replies(self, rules: Mapping[Clause, Body], replies: Callable[[], Iterable[Reply]]) -> list[Judgement]:
        """For replies that are all there already. Each pooled rule reads them once more."""
        self.start_watching(rules)
        self.watch.add_all(replies())
        self.gathered = self.watch.take()

        def arguments(clause: Clause, body: Body) -> dict[str, Any]:
            given: dict[str, Any] = {name: shown_to(clause, name, view(replies())) for name, view in VIEWS.items()}
            given |= {"target": self.target, "reference": self.reference}
            return {name: given[name] for name in arguments_of(body) if name in given}

        return [self.judge(clause, body, arguments(clause, body)) for clause, body in rules.items()]

    def judge(self, clause: Clause, body: Callable[..., object], arguments: dict[str, Any]) -> Judgement:
        judgement = self._judgement(clause, body, arguments)
        judgement.result.harm, judgement.result.effect = clause.harm, clause.effect
        judgement.findings = [with_harm(finding, clause) for finding in judgement.findings]
        return judgement

    def _judgement(self, clause: Clause, body: Callable[..., object], arguments: dict[str, Any]) -> Judgement:
        if (reason := self.target.why_without(clause.all_needs)) is not None:
            return Judgement(_not_applicable(clause, reason))
        if "reference" in clause.needs and self.reference is None:
            return Judgement(ClauseResult(clause.id, clause.rule, "not-run", self.no_reference))
        ledger = new_ledger(self.target)
        if clause in self.watch.rules:
            ledger = self.gathered.ledgers.get(clause.id, ledger)
        else:
            with self._running(ledger):
                self._call(clause, body, arguments, ledger)
        if sample_note := self._sample_notes.pop(clause.id, None):
            ledger.notes.append(sample_note)
        cut_short = ledger.cut_short
        findings = [self._finding(clause, symptom, ledger) for symptom in ledger.symptoms.values()]
        outcome: Outcome = "pass"
        if ledger.failures:
            outcome = "fail"
        elif findings:
            outcome = "known"
        elif ledger.obstacle and not (cut_short or ledger.checks):
            return Judgement(_not_applicable(clause, ledger.obstacle))
        elif cut_short or (clause.judges and not ledger.condition_met):
            outcome = "not-run"
        elif lacked := next((need for need in clause.evidence if not self.target.has(need)), None):
            result = _not_applicable(clause, self.target.absent[lacked])
            result.lacked_evidence = lacked
            return Judgement(result, notes=ledger.notes)
        seconds = round(ledger.seconds, 3)
        reason = next((difference(finding) for finding in findings if finding.outcome == outcome), cut_short)
        result = ClauseResult(clause.id, clause.rule, outcome, reason, dict(ledger.checks), seconds=seconds)
        result.tolerance_used = dict(ledger.tolerance_used)
        for finding, symptom in zip(findings, ledger.symptoms.values(), strict=True):
            result.faults[finding.key] = sorted(symptom.paths)
        return Judgement(result, findings, sorted(ledger.spoiled_senders), cut_short, ledger.notes)

    def _call(self, clause: Clause, body: Body, arguments: dict[str, Any], ledger: Ledger) -> None:
        body(**arguments)

    @contextmanager
    def _running(self, ledger: Ledger) -> Iterator[None]:
        """Whatever goes wrong in a clause ends that clause only, and is noted in its ledger."""
        started = time.monotonic()
        try:
            with recording_into(ledger):
                yield
        except ServerLostError as error:
            self.folder.halt(str(error))
            ledger.cut_short = STOPPED_EARLY
        except (Exception, SystemExit, pytest.fail.Exception, pytest.skip.Exception) as error:
            if is_full_disk(error):
                self.folder.halt(DISK_FULL)
                ledger.cut_short = STOPPED_EARLY
            else:
                log = self.folder.keep_traceback(traceback.format_exc())
                ledger.cut_short = f"{_what_went_wrong(error)}; see {log}"
        finally:
            ledger.settle()
            ledger.seconds += time.monotonic() - started

    def _finding(self, clause: Clause, symptom: Symptom, ledger: Ledger) -> Finding:
        violation = symptom.smallest
        quotes_the_key = any(
            self.key.hidden_in_body(each.response, each.status) != each.response for each in violation.exchanges
        )
        key = self.key if quotes_the_key else ApiKey()
        return Finding(
            clause.id,
            clause.rule,
            violation.subject,
            expected=key.hidden_in(shown(violation.expected)),
            observed=key.hidden_in(shown(violation.observed)),
            where=key.hidden_in(violation.where),
            exchanges=[evidence_of(each, self.target.url, self.folder, self._has_key) for each in violation.exchanges],
            seen_in=sorted(symptom.exchange_ids),
            judged=ledger.judged,
            likely_cause=violation.cause,
            cause=violation.word,
            known_fault=symptom.known_fault,
            case=[asdict(each) for each in violation.case] if violation.case else None,
        )


def _not_applicable(clause: Clause, reason: str) -> ClauseResult:
    return ClauseResult(
        clause.id, clause.rule, "not-applicable", str(reason), irrelevant=isinstance(reason, Irrelevant)
    )


def evidence_of(exchange: Exchange, url: str, folder: RunFolder, has_key: bool) -> Evidence:
    body: dict[str, Any] | Path = exchange.request
    if len(json.dumps(body)) > _LONGEST_INLINE_BODY:
        with suppress(OSError):  # On a full disk the line is long instead.
            folder.write_json(path := folder.path / "requests" / f"{exchange.id}.json", exchange.request)
            body = path
    url = url + exchange.path if exchange.path.startswith("/") else exchange.path
    key_variable = API_KEY_VARIABLE if has_key else None
    curl = curl_line(url, body if exchange.method == "POST" else None, key_variable, exchange.headers)
    return Evidence(exchange.id, exchange.path, exchange.request, exchange.status, curl)


def _what_went_wrong(error: BaseException) -> str:
    if isinstance(error, ConformanceError):
        return str(error).removesuffix(".")
    said = f"{type(error).__name__}: {shown(str(error))}".removesuffix(": ")
    own_files = {str(each.written_at.file) for each in DECLARATIONS if not each.is_ours}
    if not (frames := [each for each in traceback.extract_tb(error.__traceback__) if each.filename in own_files]):
        return f"vllm-conformance crashed ({said})"
    advice = (
        "" if isinstance(error, Exception) and type(error) is not AssertionError else ". A clause checks with expect()"
    )
    return f"{frames[-1].filename}, line {frames[-1].lineno} raised {said}{advice}"
