"""Whether a run bears out a contract. It reads only the run folder, so it also works long after the run."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from vllm_conformance.contract.target import Target
from vllm_conformance.judging.clients.chunks import WHOLE_STREAM, flaw, is_stream, whole
from vllm_conformance.judging.clients.contract import CALL_HEADER, Call, Contract, Reliance, shipped_files
from vllm_conformance.judging.clients.mode import assess_mode
from vllm_conformance.judging.clients.reading import assumption, is_declined, read_values
from vllm_conformance.judging.clients.references import UnusableError
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.report import EDITION, Breach, ClauseResult, ClientResult, Report
from vllm_conformance.results.words import as_a_sentence
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.exchange import BROKE_OFF, read_exchanges
from vllm_conformance.wire.request import ROUTES

_MOST_STAND_INS = 10
"""For a contract that the run never sent, as in `diff --client`, so many replies to similar requests are read."""
_OF_THE_ENGINE = ("weights.", "adapters.logprobs", "adapters.batch", "adapters.cache", "adapters.reload")
"""These ask on generate alone, but every route gets the weights that they find."""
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
        if exchange.status is not None or exchange.response.startswith(BROKE_OFF):
            by_call[exchange.headers.get(CALL_HEADER)].append(target.dialect.read(exchange))

    def replies_to(call: Call, result: ClientResult) -> list[Reply]:
        if call.mark in by_call or not result.named or call.status != 200 or call.path not in ROUTES:
            return by_call.get(call.mark, [])
        if stand_ins := list(itertools.islice(_like_replies(call, folder, target), _MOST_STAND_INS)):
            result.notes.append(f"The run did not send its {call.path} request, so replies to similar ones were read.")
        return stand_ins

    run = StoredRun(folder, report, target)
    return [_assess(each, each.name in named, each.name in kept, replies_to, run) for each in contracts]


def _assess(
    contract: Contract,
    named: bool,
    kept: bool,
    replies_to: Callable[[Call, ClientResult], list[Reply]],
    run: StoredRun,
) -> ClientResult:
    report, target = run.report, run.target
    result = ClientResult(contract.name, contract.version, named, notes=list(contract.notes))
    judged, replies = _assess_calls(contract, replies_to, target, result)
    if not kept:
        _assess_lengths(replies, target, result)
    judged.append(assess_mode(contract, target, result, binding=not kept))
    clauses = {each.id: each for each in report.clauses} if kept else report.with_guards(target.absent)
    # A replay is after one fault, and the first edition left the choice of clauses to `--only`.
    may_leave_out = report.edition < EDITION or bool(report.settings.get("replay"))
    for reliance in contract.relies_on:
        if clause := clauses.get(reliance.clause):
            judged.append(_assess_reliance(reliance, clause, contract, report, result))
        else:
            result.unchecked.append(f"{reliance.clause}: it was not selected")
            judged.append(may_leave_out or (reliance.optional and _came_later(reliance, contract, run)))
    result.status = "broken" if result.breaches else "works" if all(judged) else "unchecked"
    result.notes = list(dict.fromkeys(result.notes))
    result.breaches = list(dict.fromkeys(result.breaches))
    return result


def _came_later(reliance: Reliance, contract: Contract, run: StoredRun) -> bool:
    """Whether a shipped contract has gained it since the run, which was whole by the contract of its day."""
    stored = run.contracts
    return contract.name in shipped_files() and any(
        each.name == contract.name and reliance.clause not in (old.clause for old in each.relies_on)
        for each in (*stored.named, *stored.others)
    )


def _assess_calls(
    contract: Contract, replies_to: Callable[[Call, ClientResult], list[Reply]], target: Target, result: ClientResult
) -> tuple[list[bool], list[Reply]]:
    """Returns whether each left no gap, and the replies that were read."""
    judged: list[bool] = []
    read: list[Reply] = []
    sound: dict[str, Reply] = {}
    for call in contract.calls:
        lacking = (name for name in call.sources if name not in sound)
        spoilt = (f"it builds on an earlier request ({name}) that failed or was left out" for name in lacking)
        reason = call.why_left_out(target) or next(spoilt, None)
        if not reason and (breach := _unusable(call, sound, target)):
            result.breaches.append(breach)
            continue
        replies = [] if reason else replies_to(call, result)
        if not replies or is_declined(call, replies[0]):
            reason = replies[0].answer if replies else reason or "no such request got an answer in this run"
            result.unchecked.append(f"its {'streamed ' * call.streams}request to {call.path}: {reason}")
            judged.append(call.optional)
            continue
        breaches = len(result.breaches)
        judged.append(_assess_call(call, replies, target, result))
        read += replies
        if len(result.breaches) == breaches:
            sound[call.name] = replies[0]
    return [*judged, bool(read) or not contract.calls], read


def _unusable(call: Call, sound: dict[str, Reply], target: Target) -> Breach | None:
    """A reply that only stands in for a call's own says nothing about what the next call would take from that."""
    if call.sources and all(
        sound[name].exchange.headers.get(CALL_HEADER) == call.sources[name] for name in call.sources
    ):
        try:
            call.request(target, {name: whole(sound[name]) for name in call.sources})
        except UnusableError as error:
            taken = f"`{error.reference.field}` of the reply to {error.reference.call}"
            because = f"{taken} cannot be sent on ({error.observed})"
            return Breach(error.assumption, error.observed, "raises", "it cannot make its next call", because=because)
    return None


def _like_replies(call: Call, folder: RunFolder, target: Target) -> Iterator[Reply]:
    wanted = _shape(call.body or {})
    for exchange in read_exchanges(folder.exchanges, containing=f'"path": "{call.path}"'):
        if exchange.status == 200 and exchange.purpose == "check" and _shape(exchange.request) == wanted:
            reply = target.dialect.read(exchange)
            if not flaw(reply):  # Its sender may have aborted it, and has judged that.
                yield reply


def _shape(body: dict[str, Any]) -> list[bool]:
    """Which of the fields that decide a reply's shape are switched on."""
    fields = body | body.get("sampling_params", {})
    shape = [fields.get(name) is not None and fields[name] is not False for name in _SHAPING]
    options = body.get("stream_options")
    counted = isinstance(options, dict) and bool(options.get("include_usage"))
    has_ids = "token_ids" in body or bool(body.get("return_token_ids"))
    return [*shape, counted, has_ids] if body.get("stream") else shape


def _answered(call: Call) -> str:
    return f"{call.path}{', streamed,' * call.streams} answers HTTP {call.status}"


def _refusal(call: Call, reply: Reply, target: Target) -> Breach:
    lack = reply.exchange.status == 404 and target.absent.get(ROUTES.get(call.path, ""))
    expected = f" where it expects HTTP {call.status}" * (call.status != 200)
    because = f"a {'streamed ' * call.streams}request to {call.path} gets {reply.answer.removesuffix('.')}{expected}"
    remedy = as_a_sentence(lack) if lack else None
    return Breach(
        _answered(call),
        reply.answer,
        "raises",
        "the request fails",
        because=because,
        remedy=remedy,
        like="shape.accepted" if call.path in ROUTES and call.status == 200 and not lack else None,
    )


def _assess_call(call: Call, replies: list[Reply], target: Target, result: ClientResult) -> bool:
    """Returns whether all of it could be judged."""
    answered, route = _answered(call), ROUTES.get(call.path, call.path) + ", streamed" * call.streams
    if call.streams and (cut := next(filter(None, map(flaw, replies)), None)):
        effect = "unless it looks for this, it takes a part of the output for the whole"
        because = f"a stream from {call.path} is not whole: {cut}"
        result.breaches.append(
            Breach(f"{route}: {WHOLE_STREAM}", cut, "silent", effect, because=because, like="stream.unbroken")
        )
        return True
    if refused := next((reply for reply in replies if reply.exchange.status != call.status), None):
        result.breaches.append(_refusal(call, refused, target))
        return True
    result.held.append(answered)
    result.held += [f"{route}: {WHOLE_STREAM}"] * call.streams
    complete, seen = True, set()
    for read in call.reads:
        assumed = f"{route}: {assumption(read)}"
        judged = [wrong for reply in replies for wrong in read_values(read, reply)]
        wrong = next(filter(None, judged), None)
        if not judged:
            complete = False
            result.unchecked.append(f"{read.field} on {route}: the list around it was empty")
        elif wrong is None:
            result.held.append(assumed)
        elif (wrong.observed, read.breaks) not in seen:  # One missing field breaks every read below it.
            seen.add((wrong.observed, read.breaks))
            breach = Breach(assumed, wrong.observed, read.breaks, read.effect, because=wrong.because)
            like = "logprobs.one-per-token" if read.one_per == "token" and "logprobs" in read.field else None
            result.breaches.append(replace(breach, field=wrong.field or None, like=like))
    return complete


def _assess_lengths(replies: list[Reply], target: Target, result: ClientResult) -> None:
    """Every client assumes this, and no reply rule sees the answers to its calls."""
    assumed = "no output is cut before `max_tokens`"
    lengths = [length for reply in replies for length in _lengths(reply, target)]
    for outputs, count, due in lengths:
        if count < due:
            short = f"{'one has' if outputs == 1 else f'{outputs} together have'} {count} tokens of {due}"
            effect, because = "its outputs are shorter than it asks for", f"outputs end before `max_tokens` ({short})"
            result.breaches.append(Breach(assumed, short, "silent", effect, because=because, like="finish.length"))
            return
    if lengths:
        result.held.append(assumed)


def _lengths(reply: Reply, target: Target) -> list[tuple[int, int, int]]:
    """For outputs that ended by length: how many were counted together, their tokens, and the least that is due."""
    if not (reply.readable and (due := _least_due(reply, target))) or flaw(reply):
        return []
    if reply.completions and (reply.request.asks_for_ids or not is_stream(reply)):
        return [(1, len(each.token_ids), due) for each in reply.completions if each.finish_reason == "length"]
    # Without ids there is only the usage, which is the sum over all choices.
    document = whole(reply)
    reasons = [choice.get("finish_reason") for choice in document.get("choices", ())]
    count = (document.get("usage") or {}).get("completion_tokens")
    if "length" not in reasons or not isinstance(count, int):
        return []
    return [(len(reasons), count, due * reasons.count("length"))]


def _least_due(reply: Reply, target: Target) -> int | None:
    """A client's prompt may be a text, or several. Only the usage then says how much of the context they took."""
    params = reply.request.params
    asked = params.get("max_completion_tokens") or params.get("max_tokens")
    taken = reply.usage.prompt_tokens if reply.usage else len(reply.prompt_ids)
    return min(asked, target.context_length - taken) if isinstance(asked, int) else None


def _assess_reliance(
    reliance: Reliance, clause: ClauseResult, contract: Contract, report: Report, result: ClientResult
) -> bool:
    assumed = f"{reliance.clause} holds"
    if not clause.checked:
        result.unchecked.append(f"{reliance.clause}: {clause.reason}")
        return reliance.optional and clause.outcome == "not-applicable"
    if faults := harmful_faults(reliance, clause, contract):
        observed = clause.reason if len(clause.faults) == 1 and clause.reason else ", ".join(faults)
        known = [each.known_fault for each in report.findings if each.known_fault and each.key in faults]
        because = known[0].title if len({each.id for each in known}) == len(faults) else clause.effect
        result.breaches.append(Breach(assumed, observed, reliance.breaks, reliance.effect, clause.id, because))
    else:
        result.held.append(assumed)
    return True


def harmful_faults(reliance: Reliance, clause: ClauseResult, contract: Contract) -> list[str]:
    """A fault that shows only on a generating route that the client never calls does it no harm."""
    unused = set() if clause.id.startswith(_OF_THE_ENGINE) else ROUTES.keys() - {call.path for call in contract.calls}
    relevant = (key for key, paths in clause.faults.items() if not paths or set(paths) - unused)
    return [key for key in relevant if key not in reliance.unless]
