"""Cases from earlier runs: which ones to send again, and whether this server can take them."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vllm_conformance.contract.clause import Case, Clause, Phase
from vllm_conformance.contract.target import Feature, Target
from vllm_conformance.errors import ConformanceError
from vllm_conformance.families.own_traffic import CLAUSE as OWN_TRAFFIC
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.judging.surface import RECALLED_TRAFFIC
from vllm_conformance.judging.tally import Tally
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.report import Finding, client_id, is_client
from vllm_conformance.runner.suites import Suite, all_traffic
from vllm_conformance.wire.cases import AnyCase, add_case, case_from_json, case_text, read_cases, requests_in
from vllm_conformance.wire.exchange import Exchange, read_exchanges
from vllm_conformance.wire.request import ROUTES, Request

_LARGEST_BATCH = 64
_NEEDS: dict[str, Feature] = {
    "logit_bias": "logit_bias",
    "min_p": "min_p",
    "stop": "stop_strings",
    "bad_words": "stop_strings",
    "logprob_token_ids": "chosen_ids",
}

Sent = tuple[str, AnyCase]
"""A case, and the clause or traffic that runs it."""


@dataclass
class Recall:
    """Fills a run's `recalled` folder."""

    folder: RunFolder
    target: Target
    one_at_a_time: bool = False
    """Nothing else is sent meanwhile, and masks go alone."""
    taken: set[str] = field(default_factory=set)
    refused: dict[str, str] = field(default_factory=dict)
    """The senders that lost a case, with the reason."""
    _seen: set[int] = field(default_factory=set)

    def add(self, cases: Iterable[Sent], source: Target) -> None:
        for sender, case in cases:
            if reason := self._misfit(sender, requests_in(case), source):
                self.refused.setdefault(sender, reason)
            else:
                self.lay_out(sender, case)

    def lay_out(self, sender: str, case: AnyCase) -> None:
        """For a case that is known to fit."""
        if (key := hash((sender, case_text(case)))) not in self._seen:
            self._seen.add(key)
            self.taken.add(sender)
            add_case(self.folder.recalled, sender, case)

    @property
    def count(self) -> int:
        return len(self._seen)

    @property
    def notes(self) -> list[str]:
        counts = Counter(self.refused.values())
        return [f"Earlier cases of {count} scenarios were not sent again: {why}." for why, count in counts.items()]

    def _misfit(self, sender: str, case: Case, source: Target) -> str | None:
        """A case was built for its own server. On another it may be invalid, unsafe, or mean something else."""
        target = self.target
        if source.text_ids != target.text_ids:
            return "the model has another tokenizer"
        if source.mode != target.mode and sender == "logprobs.rescoring":
            return f"the logprobs mode was {source.mode}"
        if source.chat_frame != target.chat_frame and any(request.route == "chat" for request in case):
            return "the chat template differs"
        if source.context_length != target.context_length and any(self._is_long(each, source) for each in case):
            return f"the context length was {source.context_length}"
        if sender.startswith("errors."):
            models = [each.model and replace(each.model, context_length=None) for each in (source, target)]
            same = source.max_logprobs == target.max_logprobs and models[0] == models[1]
            lenient = target.has("tokenize") or not source.has("tokenize")
            return None if same and lenient else "what is invalid depends on limits that differ"
        return next(filter(None, (self._unsupported(request, source) for request in case)), None)

    def _is_long(self, request: Request, source: Target) -> bool:
        prompt = len(request.prompt) or len(json.dumps(request.extra.get("prompt", request.messages))) // 3
        wanted = [request.params.get(name) for name in ("max_tokens", "min_tokens")]
        output = max((each for each in wanted if isinstance(each, int)), default=0)
        return prompt + output > min(source.context_length, self.target.context_length) // 2

    def _unsupported(self, request: Request, source: Target) -> str | None:
        target, params = self.target, request.params
        needs: list[Feature] = [feature for name, feature in _NEEDS.items() if params.get(name)]
        needs += ["chat"] if request.route == "chat" else []
        needs += ["streams"] if request.streams else []
        needs += ["split_seeded_prompts"] if "seed" in params else []
        needs += ["sampling"] if params.get("temperature") != 0 else []
        if lacking := [feature for feature in needs if source.has(feature) and not target.has(feature)]:
            return target.absent[lacking[0]]
        if "allowed_token_ids" in params and target.leaks_masks > source.leaks_masks and not self.one_at_a_time:
            return "before 0.31, allowed_token_ids can spoil other requests"
        if _most(params, "n") > target.largest_n or _most(params, "logprobs", "prompt_logprobs") > target.max_logprobs:
            return "the server allows fewer choices or alternatives"
        return None


def _most(params: dict[str, Any], *names: str) -> int:
    return max((params[name] for name in names if isinstance(params.get(name), int)), default=0)


def every_case(run: StoredRun, prefix: str = "") -> Iterator[Sent]:
    for path in sorted(run.folder.cases.glob(f"{prefix}*.jsonl")):
        yield from ((path.stem, case) for case in read_cases(run.folder.cases, path.stem))


def _cases_of(run: StoredRun, senders: Iterable[str]) -> Iterator[Sent]:
    return ((sender, case) for sender in senders for case in read_cases(run.folder.cases, sender))


def has_own_traffic(run: StoredRun | None) -> bool:
    return run is not None and (run.folder.cases / f"{OWN_TRAFFIC}.jsonl").exists()


def failing_cases(run: StoredRun, findings: Sequence[Finding]) -> Iterator[Sent]:
    """A scenario's is its smallest case. A reply rule's is the requests that were under way with its evidence or,
    where other weights or an adapter were served, the cases that put them there."""
    findings = [finding for finding in findings if not is_client(finding.clause)]
    yield from ((each.clause, case_from_json(each.case)) for each in findings if each.case)
    wanted = {shown.id for finding in findings if not finding.case for shown in finding.exchanges}
    if not wanted:
        return
    found = [each for each in read_exchanges(run.folder.exchanges) if each.id in wanted]
    yield from _cases_of(run, sorted({each.sender for each in found if each.policies}))
    shown = list(filter(_may_be_resent, found))
    batches: dict[str, list[Exchange]] = defaultdict(list)
    for exchange in filter(_may_be_resent, read_exchanges(run.folder.exchanges)):
        for evidence in shown:
            # A neighbour that was refused, as a probe may rightly be, would come back as a check.
            if exchange.status == 200 and _together(exchange, evidence) and len(batches[evidence.id]) < _LARGEST_BATCH:
                batches[evidence.id].append(exchange)
    for evidence in shown:
        yield RECALLED_TRAFFIC, [_as_sent(each) for each in (evidence, *batches[evidence.id])]


def recall_baseline(recall: Recall, baseline: StoredRun, same_cases: bool) -> None:
    recall.add(failing_cases(baseline, baseline.report.findings), baseline.target)
    if same_cases:  # The user's own lines come from their file again.
        recall.add((each for each in every_case(baseline) if each[0] != OWN_TRAFFIC), baseline.target)


def recall_for_replay(
    folder: RunFolder,
    target: Target,
    run: StoredRun,
    clauses: Sequence[Clause],
    own: Sequence[Suite] = (),
    tally: Tally | None = None,
) -> list[str]:
    """Returns the senders that draw no cases. Those with none stored draw their own, which `tally` is told."""
    recall = Recall(folder, target, one_at_a_time=True)
    draws_traffic, has_traffic = False, next(every_case(run, "traffic."), None) is not None
    had = run.report.with_guards(run.target.absent).keys() | {client_id(each.name) for each in run.report.clients}
    faulty = {each.id for each in run.report.clauses if each.faults}
    unmatched: dict[str, list[str]] = defaultdict(list)
    for clause in clauses:
        found = [finding for finding in run.report.findings if finding.clause == clause.id and not is_client(clause.id)]
        recall.add(failing := list(failing_cases(run, found)), run.target)
        if found and not failing:
            raise ConformanceError(
                f"{clause.id} failed on a request that only its own scenario may send. Check the server with `run`."
            )
        _require_fit(recall, {sender for sender, _ in failing})
        recall.add(_other_cases(run, clause, bool(found)), run.target)
        _require_fit(recall, recall.refused.keys() - recall.taken)
        if tally:
            if failing or clause.id in faulty & recall.taken:
                tally.failed_before[clause.id] = run
            tally.notes += [
                f"{clause.id}: some stored cases were not sent: {why}." for why in {*recall.refused.values()}
            ]
        recall.refused.clear()
        lacks_traffic = clause.reads_traffic and _takes_all_traffic(run, clause) and not has_traffic
        draws_traffic |= lacks_traffic
        if clause.id not in had:
            unmatched["did not have"].append(clause.id)
        elif lacks_traffic or (clause.cases and not is_client(clause.id) and clause.id not in recall.taken):
            unmatched["has no stored cases for"].append(clause.id)
    if tally:
        tally.problems += [
            f"The run in {run.folder.path} {how} {', '.join(ids)}, so new cases were drawn or others stood in. "
            "A pass does not show that a fault is gone. To check a server afresh, use `run --only`."
            for how, ids in unmatched.items()
        ]
    return sorted(recall.taken | (set() if draws_traffic else {each.id for each in all_traffic(own)}))


def _takes_all_traffic(run: StoredRun, clause: Clause) -> bool:
    has_own_finding = any(finding.clause == clause.id for finding in run.report.findings)
    return bool(clause.pooled) or clause.phase == Phase.REFERENCE or not has_own_finding


def _require_fit(recall: Recall, senders: set[str]) -> None:
    for sender in sorted(senders & recall.refused.keys()):
        raise ConformanceError(f"The stored case of {sender} does not fit this server: {recall.refused[sender]}.")


def _other_cases(run: StoredRun, clause: Clause, has_own_finding: bool) -> Iterator[Sent]:
    if clause.cases and not has_own_finding:
        yield from _cases_of(run, [clause.id])
    elif not clause.reads_traffic:
        yield from _cases_of(run, clause.fed_by)
    elif _takes_all_traffic(run, clause):
        yield from failing_cases(run, [finding for finding in run.report.findings_of(clause.id) if not finding.case])
        yield from every_case(run, "traffic.")
        yield from ((RECALLED_TRAFFIC, case) for case in read_cases(run.folder.cases, OWN_TRAFFIC))


def _may_be_resent(exchange: Exchange) -> bool:
    """A private one may be meant to harm the server, and one with policies means nothing without them."""
    return exchange.purpose != "private" and not exchange.policies and exchange.path in ROUTES


def _together(one: Exchange, other: Exchange) -> bool:
    overlap = one.started < other.started + other.seconds and other.started < one.started + one.seconds
    return one.sender == other.sender and one.id != other.id and overlap


def _as_sent(exchange: Exchange) -> Request:
    body = {name: value for name, value in exchange.request.items() if name != "model"}
    return replace(Request.verbatim(exchange.path, body), headers=exchange.headers)
