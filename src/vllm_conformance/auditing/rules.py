"""Holds saved rollouts to the reply rules of a live run."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal, NamedTuple

from vllm_conformance.auditing.endings import UnstatedLimits, turns_of
from vllm_conformance.auditing.findings import judgement_on
from vllm_conformance.auditing.inspection import Audited, Conclusion, Fault
from vllm_conformance.auditing.options import AuditOptions
from vllm_conformance.checks.routing import decoded, due_rows, sound_routing
from vllm_conformance.contract.clause import Clause
from vllm_conformance.contract.expect import Ledger, Violation, recording_into
from vllm_conformance.contract.target import Target
from vllm_conformance.judging.judge import Judgement
from vllm_conformance.judging.watch import Body, Watch, new_ledger
from vllm_conformance.results.causes import Cause
from vllm_conformance.wire.completion import Completion

View = Literal["outputs", "scored", "aligned", "turns", "routed", "pooled"]


class _Rule(NamedTuple):
    view: View
    cause: Cause | None
    needs: str
    """What a rollout must have to meet its condition."""
    story: str = ""


RULES = {
    "shape.vocabulary": _Rule(
        "outputs", None, "tokens", "some token ids lie outside the vocabulary of --model, so another model made them"
    ),
    "logprobs.one-per-token": _Rule(
        "scored", None, "trained tokens", "there are more or fewer logprobs than tokens, so they cannot be paired"
    ),
    "logprobs.range": _Rule(
        "aligned",
        None,
        "logprobs of trained tokens",
        "some trained tokens have no logprob, but NaN, an infinity, the filler -9999, or a number above 0 like a logit",
    ),
    "finish.stop": _Rule("turns", "finish-reason", "an EOS or a stated stop id among its trained tokens"),
    "finish.length": _Rule("turns", "finish-reason", "both the finish reason length and a stated max_tokens"),
    "sampling.allowed-token-ids": _Rule(
        "turns", "ignored-filter", "allowed_token_ids", "tokens outside allowed_token_ids were generated"
    ),
    "routing.decodes": _Rule("routed", "routing", "routed_experts", "routed_experts is no array of expert ids"),
    "routing.shape": _Rule(
        "routed",
        "routing",
        "routed_experts that can be read",
        "routed_experts does not have a row for each token but the last, with this model's layers and experts per "
        "token, so it cannot be lined up with the tokens",
    ),
    "routing.experts": _Rule(
        "routed",
        "routing",
        "routed_experts of the right shape",
        "routed_experts names experts that no router could have picked, as when rows were never filled in, or the "
        "layers are out of order",
    ),
    "routing.varies": _Rule(
        "pooled", "routing", "sound routed_experts for enough tokens", "a layer has the same experts for every token"
    ),
}
"""Those that a saved rollout can show. The others need alternatives, a reply's body or a server."""

_ENDINGS = {
    ("finish.stop", "number of tokens"): "tokens follow an EOS or a stop id (if ignore_eos was set, or these are "
    "several turns, say so with --sampling or a loss mask)",
    ("finish.stop", "finish reason"): "the finish reason is length, but the last token is an EOS or a stop id",
    ("finish.length", "finish reason"): "the finish reason is stop, but the last token is no EOS and no stated stop id "
    "(if there were stop ids or strings, give them with --sampling)",
    ("finish.length", "number of tokens"): "the output is longer than max_tokens, or shorter with finish reason length",
}
_FEWEST_TOKENS_TO_VARY, _ROWS_POOLED = 32, 64


class ReplyRules:
    def __init__(self, bodies: Mapping[Clause, Body], target: Target, options: AuditOptions) -> None:
        """It takes those of `bodies` that a saved rollout can show. A pooled one pools what is read at a time."""
        shown = {replace(clause, pooled=False): body for clause, body in bodies.items() if clause.id in RULES}
        self._clauses = sorted(shown, key=lambda each: list(RULES).index(each.id))
        self._target, self._watch, self._limits = target, Watch(shown, target, _running), UnstatedLimits(target)
        self._ledgers = {clause.id: new_ledger(target) for clause in shown}
        self._routed = 0

    def read(self, members: Sequence[Audited]) -> None:
        views = self._views(members)
        self._routed += len(views["routed"])
        for clause in self._watch.rules:
            completions, failures = views[RULES[clause.id].view], self._ledgers[clause.id].failures
            ledger = self._ledgers[clause.id] = self._watch.show(clause, {"completions": completions})
            if RULES[clause.id].view == "pooled" and ledger.checks:
                # The rule names one of them, but it has judged them all.
                sound = [each.exchange.id for each in completions if sound_routing(each, self._target) is not None]
                ledger.judged += max(len(sound) - 1, 0)
                for symptom in ledger.symptoms.values() if ledger.failures > failures else ():
                    symptom.exchange_ids.update(sound)

    def _views(self, members: Sequence[Audited]) -> dict[View, list[Completion]]:
        views: dict[View, list[Completion]] = defaultdict(list)
        for member in members:
            rollout, completion = member.rollout, member.completion
            self._limits.read(member, turns := list(turns_of(member, self._target)))
            views["outputs"].append(completion)
            views["turns"] += turns
            if turns or (len(rollout.logprobs) and not rollout.token_ids):
                views["scored"].append(completion)
            # The mask says which logprobs mean nothing only if it lines up with them.
            if turns and (rollout.loss_mask is None or len(rollout.loss_mask) == len(rollout.logprobs)):
                views["aligned"].append(completion)
            if turns and rollout.routed_experts is not None:
                views["routed"].append(_as_far_as_routed(member))
        inputs = {token for each in views["routed"] for token in each.token_ids[-_ROWS_POOLED:]}
        views["pooled"] = views["routed"] if len(inputs) >= _FEWEST_TOKENS_TO_VARY else []
        return views

    def conclude(self) -> list[Judgement]:
        """A finding's `seen_in` holds the `nth` of each rollout at fault, as text."""
        excuses = [(nths, words) for nths, words in self._limits.excused() if nths]
        endings = dict(self._wrong_endings({nth for nths, _ in excuses for nth in nths}))
        judgements = []
        for clause in self._clauses:
            rule, ledger = RULES[clause.id], self._ledgers[clause.id]
            if rule.cause == "finish-reason":
                faults = list(self._ending_fault(clause, endings))
            else:
                faults = [
                    _fault(each.smallest, rule.cause, rule.story, set(map(int, each.exchange_ids)))
                    for each in ledger.symptoms.values()
                ]
            absent = self._target.why_without(clause.all_needs)
            notes = [
                f"{len(nths):,} of the rollouts {words}." for nths, words in excuses if clause.id == "finish.length"
            ]
            if absent and self._routed:
                notes.append(f"{self._routed:,} of the rollouts have routed_experts, but {absent}. Check --model.")
                absent = f"{absent}, yet rollouts have routed_experts; check --model"
            conclusion = Conclusion(ledger.judged, faults, absent or f"no rollout has {rule.needs}", notes)
            judgements.append(judgement_on(clause, conclusion))
        return judgements

    def _wrong_endings(self, excused: set[int]) -> Iterator[tuple[tuple[str, str], set[int]]]:
        for clause_id, subject in _ENDINGS:
            symptom = self._ledgers[clause_id].symptoms.get((subject, None))
            if symptom and (nths := set(map(int, symptom.exchange_ids)) - excused):
                yield (clause_id, subject), nths

    def _ending_fault(self, clause: Clause, endings: Mapping[tuple[str, str], set[int]]) -> Iterator[Fault]:
        """One wrong finish reason often breaks both rules, so both tell the same story under the same subject."""
        if not (own := [key for key in endings if key[0] == clause.id]):
            return
        told, counts = set[int](), dict[str, int]()
        for key, nths in endings.items():
            counts |= {_ENDINGS[key]: len(nths - told)} if nths - told else {}
            told |= nths
        story = "; ".join(f"in {count:,}, " * (len(counts) > 1) + words for words, count in counts.items())
        violation = self._ledgers[clause.id].symptoms[own[0][1], None].smallest
        fault = _fault(violation, "finish-reason", story, {nth for key in own for nth in endings[key]})
        unit = " tokens" * (violation.subject == "number of tokens")
        yield replace(
            fault, subject="end of the output", expected=fault.expected + unit, observed=fault.observed + unit
        )


@contextmanager
def _running(ledger: Ledger) -> Iterator[None]:
    with recording_into(ledger):
        yield
    ledger.settle()


def _as_far_as_routed(member: Audited) -> Completion:
    """Masked tokens that were appended after the last turn never reached the engine, so they need no rows."""
    completion, count = member.completion, len(member.rollout.token_ids)
    appended = count - 1 - int(member.rollout.trained[-1])
    for _, routing in decoded([completion] if appended else []):
        if 0 < (missing := due_rows(completion) - len(routing)) <= appended:
            return replace(completion, token_ids=completion.token_ids[: count - missing])
    return completion


def _fault(violation: Violation, cause: Cause | None, story: str, nths: set[int]) -> Fault:
    """The rollout whose figures are shown comes first."""
    example = int(violation.exchanges[0].id)
    ordered = sorted(nths, key=lambda nth: (nth != example, nth))
    return Fault(violation.subject, cause, story, violation.expected, violation.observed, ordered)
