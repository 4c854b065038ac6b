"""Whether a run bears out a contract. It reads only the run folder, so it also works long after the run."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from vllm_conformance.contract.target import Target
from vllm_conformance.judging.clients.contract import CALL_HEADER, Call, Contract, Reliance
from vllm_conformance.judging.clients.mode import assess_mode
from vllm_conformance.judging.clients.reading import assumption, misreadings
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.report import EDITION, Breach, ClauseResult, ClientResult, Report
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.exchange import read_exchanges
from vllm_conformance.wire.request import ROUTES

_MOST_STAND_INS = 10
_SHAPING = (
    *("logprobs", "top_logprobs", "prompt_logprobs", "logprob_token_ids", "stream", "output_mode", "echo"),
    *("return_tokens_as_token_ids", "routed_experts_prompt_start"),
)


def assess(
    contracts: Sequence[Contract],
    named: Collection[str],
    folder: RunFolder,
    report: Report,
    target: Target,
    kept: Collection[str] = (),
) -> list[ClientResult]:
    """The clients in `kept` are judged by their reads and reliances alone, as the first edition did."""
    by_call: dict[str | None, list[Reply]] = defaultdict(list)
    for exchange in read_exchanges(folder.exchanges, containing=CALL_HEADER) if contracts else ():
        if exchange.status is not None:
            by_call[exchange.headers.get(CALL_HEADER)].append(target.dialect.read(exchange))

    def replies_to(call: Call, result: ClientResult) -> list[Reply]:
        if call.mark in by_call or not result.named or call.status != 200 or call.path not in ROUTES:
            return by_call.get(call.mark, [])
        if stand_ins := list(itertools.islice(_like_replies(call, folder, target), _MOST_STAND_INS)):
            result.notes.append(f"The run did not send its {call.path} request, so replies to similar ones were read.")
        return stand_ins

    return [_assess(each, each.name in named, each.name in kept, replies_to, report, target) for each in contracts]


def _assess(
    contract: Contract,
    named: bool,
    kept: bool,
    replies_to: Callable[[Call, ClientResult], list[Reply]],
    report: Report,
    target: Target,
) -> ClientResult:
    result = ClientResult(contract.name, contract.version, named, notes=list(contract.notes))
    answers = [(call, replies_to(call, result)) for call in contract.calls]
    whole = [_assess_call(call, replies, result) for call, replies in answers]
    if not kept:
        _assess_lengths([reply for _, replies in answers for reply in replies], target, result)
    whole.append(assess_mode(contract, target, result, binding=not kept))
    clauses = {each.id: each for each in report.clauses} if kept else report.with_guards(target.absent)
    # A replay is after one fault, and the first edition left the choice of clauses to `--only`.
    may_leave_out = report.edition < EDITION or bool(report.settings.get("replay"))
    for reliance in contract.relies_on:
        if clause := clauses.get(reliance.clause):
            whole.append(_assess_reliance(reliance, clause, contract, result))
        else:
            result.unchecked.append(f"{reliance.clause}: it was not selected")
            whole.append(may_leave_out)
    result.status = "broken" if result.breaches else "works" if all(whole) else "unchecked"
    result.notes = list(dict.fromkeys(result.notes))
    return result


def _like_replies(call: Call, folder: RunFolder, target: Target) -> Iterator[Reply]:
    wanted = _shape(call.body or {})
    for exchange in read_exchanges(folder.exchanges, containing=f'"path": "{call.path}"'):
        if exchange.status == 200 and exchange.purpose == "check" and _shape(exchange.request) == wanted:
            yield target.dialect.read(exchange)


def _shape(body: dict[str, Any]) -> list[bool]:
    """Which of the fields that decide a reply's shape are switched on."""
    fields = body | body.get("sampling_params", {})
    return [fields.get(name) is not None and fields[name] is not False for name in _SHAPING]


def _assess_call(call: Call, replies: list[Reply], result: ClientResult) -> bool:
    """Returns whether all of it could be judged."""
    answered = f"{call.path} answers HTTP {call.status}"
    if not replies:
        result.unchecked.append(f"{answered}: no such request got an answer in this run")
        return False
    if refused := next((reply for reply in replies if reply.exchange.status != call.status), None):
        result.breaches.append(Breach(answered, refused.answer, "raises", "the request fails"))
        return True
    result.held.append(answered)
    whole, seen = True, set()
    for read in call.reads:
        assumed = f"{ROUTES.get(call.path, call.path)}: {assumption(read)}"
        judged = [wrong for reply in replies for wrong in misreadings(read, reply)]
        wrong = next(filter(None, judged), None)
        if not judged:
            whole = False
            result.unchecked.append(f"{assumed}: the list around it was empty")
        elif wrong is None:
            result.held.append(assumed)
        elif (wrong, read.breaks) not in seen:  # One missing field breaks every read below it.
            seen.add((wrong, read.breaks))
            result.breaches.append(Breach(assumed, wrong, read.breaks, read.effect))
    return whole


def _assess_lengths(replies: list[Reply], target: Target, result: ClientResult) -> None:
    """Every client assumes this, and no reply rule sees the answers to its calls."""
    assumed = "no output is cut before `max_tokens`"
    lengths = [length for reply in replies for length in _lengths(reply, target)]
    for outputs, count, due in lengths:
        if count < due:
            short = f"{'one has' if outputs == 1 else f'{outputs} together have'} {count} tokens of {due}"
            result.breaches.append(Breach(assumed, short, "silent", "its outputs are shorter than it asks for"))
            return
    if lengths:
        result.held.append(assumed)


def _lengths(reply: Reply, target: Target) -> list[tuple[int, int, int]]:
    """For outputs that ended by length: how many were counted together, their tokens, and the least that is due."""
    if not (reply.readable and (due := _least_due(reply, target))):
        return []
    if reply.completions:
        return [(1, len(each.token_ids), due) for each in reply.completions if each.finish_reason == "length"]
    # Without ids there is only the usage, which is the sum over all choices.
    reasons = [choice.get("finish_reason") for choice in reply.document.get("choices", ())]
    count = (reply.document.get("usage") or {}).get("completion_tokens")
    if "length" not in reasons or not isinstance(count, int):
        return []
    return [(len(reasons), count, due * reasons.count("length"))]


def _least_due(reply: Reply, target: Target) -> int | None:
    """A client's prompt may be a text, or several. Only the usage then says how much of the context they took."""
    params = reply.request.params
    asked = params.get("max_completion_tokens") or params.get("max_tokens")
    taken = reply.usage.prompt_tokens if reply.usage else len(reply.prompt_ids)
    return min(asked, target.context_length - taken) if isinstance(asked, int) else None


def _assess_reliance(reliance: Reliance, clause: ClauseResult, contract: Contract, result: ClientResult) -> bool:
    assumed = f"{reliance.clause} holds"
    if not clause.checked:
        result.unchecked.append(f"{reliance.clause}: {clause.reason}")
        return reliance.optional and clause.outcome == "not-applicable"
    if faults := harmful_faults(reliance, clause, contract):
        observed = clause.reason if len(clause.faults) == 1 and clause.reason else ", ".join(faults)
        result.breaches.append(Breach(assumed, observed, reliance.breaks, reliance.effect, clause.id))
    else:
        result.held.append(assumed)
    return True


def harmful_faults(reliance: Reliance, clause: ClauseResult, contract: Contract) -> list[str]:
    """A fault that shows only on a generating route that the client never calls does it no harm."""
    unused = ROUTES.keys() - {call.path for call in contract.calls}
    relevant = (key for key, paths in clause.faults.items() if not paths or set(paths) - unused)
    return [key for key in relevant if key not in reliance.unless]
