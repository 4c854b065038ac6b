"""`--prompts` and `--sampling` in a run: which lines are sent, and what became of each."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from vllm_conformance.contract.clause import Phase
from vllm_conformance.contract.target import Target
from vllm_conformance.families.own_traffic import CLAUSE
from vllm_conformance.families.own_traffic.fitness import Fitness
from vllm_conformance.families.own_traffic.prompts import Prompts, line_numbers
from vllm_conformance.families.own_traffic.requests import as_token_ids, in_batches, request_for
from vllm_conformance.families.own_traffic.settings import checked_settings
from vllm_conformance.judging.judge import Judge
from vllm_conformance.options import RunOptions
from vllm_conformance.results.report import Report
from vllm_conformance.runner.suites import all_clauses
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.connection import Connection, error_message
from vllm_conformance.wire.exchange import Exchange, read_exchanges
from vllm_conformance.wire.own_lines import LINE_HEADER, is_refused_line, line_of
from vllm_conformance.wire.request import Request

REFERENCE = "reference.sampled"

_MOST_REASONS = 10
_COMPLETIONS_DEFAULT = "Lines with `prompt` went to completions, whose default max_tokens is 16; --sampling can set it."


@dataclass
class OwnTraffic:
    prompts: Prompts
    settings: dict[str, Any]
    is_built_in: bool
    held_back: dict[int, str] = field(default_factory=dict)
    """By line, why it is not sent."""
    _routes: set[str] = field(default_factory=set)

    @classmethod
    def read(cls, options: RunOptions) -> Self | None:
        if options.prompts is None and options.sampling is None:
            return None
        settings = checked_settings(options.sampling or {})
        prompts = Prompts.read(options.prompts, options.seed) if options.prompts else Prompts.built_in()
        return cls(prompts, settings, is_built_in=options.prompts is None)

    def cases(self, target: Target, connection: Connection) -> Iterator[list[Request]]:
        return in_batches(self._fitting(target, Fitness(target, connection)), target)

    def _fitting(self, target: Target, fitness: Fitness) -> Iterator[Request]:
        for line in self.prompts.lines:
            request = request_for(line, self.settings, target)
            if self.is_built_in and (line.number % 2 or not target.has("chat")):
                request = as_token_ids(request, line.number, target)
            if reason := target.absent.get("own_traffic") or fitness.misfit(request):
                self.held_back[line.number] = reason
            else:
                self._routes.add(request.route)
                yield request

    def misfits(self) -> Iterator[str]:
        return _by_reason(self.prompts.name, "not sent", self.held_back)

    def account(self, report: Report, judge: Judge) -> None:
        """A line that was not sent or was refused leaves the run incomplete, unless the user's budget left it out."""
        prompts, target = self.prompts, judge.target
        due = {line.number for line in prompts.lines} - self.held_back.keys()
        sent, judged, refused = set(), set(), {}
        for exchange in _stored_lines(judge):
            if exchange.sender == CLAUSE and (line := line_of(exchange.headers)) in due:
                sent.add(line)
                if exchange.id in judge.gathered.judged_lines:
                    judged.add(line)
                elif is_refused_line(reply := target.dialect.read(exchange)):
                    refused[line] = _refusal(reply, judge)
        outputs = judge.reference.outputs if judge.reference else ()
        scored = judged & {line_of(each.source.exchange.headers) for each in outputs if each.positions}
        report.coverage["own_traffic"] = {
            "prompts": prompts.total,
            "sent": len(sent),
            "judged": len(judged),
            "compared_with_the_reference": len(scored),
            "not_sampled": prompts.total - len(prompts.lines),
            "not_reached": len(due - sent),
            "held_back_lines": sorted(self.held_back),
            "refused_lines": sorted(refused),
        }
        report.notes += self._notes(report.coverage["own_traffic"], _rules(judge), _why_not_scored(report, judge))
        report.problems += [*self.misfits(), *_by_reason(prompts.name, "refused by the server", refused)]

    def _notes(self, counts: dict[str, Any], rules: str, why_not_scored: str) -> Iterator[str]:
        prompts, scored = self.prompts, counts["compared_with_the_reference"]
        why = f" ({why_not_scored})" if scored < counts["judged"] else ""
        yield (
            f"Of {prompts.total} lines in {prompts.name}, {counts['sent']} were sent, {counts['judged']} judged by "
            f"{rules} and {scored} compared with the reference{why}."
        )
        if unread := counts["sent"] - counts["judged"] - len(counts["refused_lines"]):
            yield f"The replies to {unread} of them broke off or could not be read."
        if counts["not_sampled"]:
            yield f"A run takes at most {len(prompts.lines)} lines, so it drew that many by its seed."
        if counts["not_reached"]:
            yield f"The run or its --budget ended before {counts['not_reached']} lines were sent."
        if prompts.ignored_keys:
            yield f"The lines' other keys were ignored: {', '.join(sorted(key[:40] for key in prompts.ignored_keys))}."
        if "completions" in self._routes and "max_tokens" not in self.settings:
            yield _COMPLETIONS_DEFAULT


def refused_in_a_replay(judge: Judge) -> Iterator[str]:
    """A stored line that this server refuses cannot show whether its fault is gone."""
    stored = _stored_lines(judge)
    replies = (judge.target.dialect.read(each) for each in stored if each.id not in judge.gathered.judged_lines)
    refused = {line_of(each.exchange.headers) or 0: _refusal(each, judge) for each in replies if is_refused_line(each)}
    return _by_reason("the stored prompts", "refused by the server", refused)


def _stored_lines(judge: Judge) -> Iterator[Exchange]:
    """Those that the reply rules have judged come without their responses, which may be huge."""
    judged = judge.gathered.judged_lines
    return read_exchanges(judge.folder.exchanges, LINE_HEADER, needs_response=lambda each: each.id not in judged)


def _refusal(reply: Reply, judge: Judge) -> str:
    body = json.dumps(reply.stream.errors[0]) if reply.stream else reply.exchange.response
    return judge.key.hidden_in(error_message(body))


def _by_reason(name: str, fate: str, reasons: dict[int, str]) -> Iterator[str]:
    """Reasons that differ only in their numbers count as one, and the first line's is shown."""
    groups: dict[str, list[int]] = defaultdict(list)
    for line in sorted(reasons):
        groups[re.sub(r"\d+", "", reasons[line])].append(line)
    for lines in list(groups.values())[:_MOST_REASONS]:
        first = "" if len({reasons[line] for line in lines}) == 1 else f"as for line {lines[0]}, "
        yield f"{name}, {line_numbers(lines)}: {fate}: {first}{reasons[lines[0]].removesuffix('.')}."
    if others := [line for lines in list(groups.values())[_MOST_REASONS:] for line in lines]:
        yield f"{name}, {line_numbers(others)}: {fate}, for other reasons."


def _rules(judge: Judge) -> str:
    every = {each for each in all_clauses() if each.phase == Phase.RECORDING and not each.pooled}
    left_out = {each.id for each in every if each.applies_to(judge.target)} - {each.id for each in judge.watch.rules}
    return f"only the selected reply rules (add --only {CLAUSE} for all)" if left_out else "every reply rule"


def _why_not_scored(report: Report, judge: Judge) -> str:
    if judge.reference:
        return f"{REFERENCE} says what it left out"
    listed = (clause.reason for clause in report.clauses if clause.id == REFERENCE)
    return (judge.target.absent.get("reference") or next(listed, None) or "--only leaves it out").removesuffix(".")
