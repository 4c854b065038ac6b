"""`tools.finish`: the ways in which an answer with tools can end, and the finish reason that is due for each."""

from collections.abc import Iterator
from dataclasses import dataclass

from vllm_conformance.checks.forced_calls import NAMES, Forced
from vllm_conformance.checks.steering import Steering
from vllm_conformance.contract.expect import expect, note
from vllm_conformance.contract.target import CHAT_OPENING
from vllm_conformance.families.tools.calls import sound, spells
from vllm_conformance.families.tools.cases import without_ids
from vllm_conformance.wire.chat_choice import chat_choices
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.request import Request

_EARLY = 3
_TAG_BIAS = 15.0


@dataclass(frozen=True)
class Ending:
    what: str
    request: Request
    due: str
    may_be_mended: bool = False
    """A parser that makes whole calls of it all the same may say `tool_calls`."""

    @property
    def is_demanded(self) -> bool:
        """By `tool_choice`, and not forced by a grammar of ours."""
        return "structured_outputs" not in self.request.params


def endings(steering: Steering, forced: Forced, ids: list[int]) -> Iterator[Ending]:
    """`ids` are those of the whole call, with its EOS."""
    request, arguments = forced.request, forced.calls[-1].arguments
    cuts = {"early": len(forced.thought) + _EARLY, "in its arguments": _inside(steering, forced, ids)}
    cuts |= {"before its last tag": len(ids) - 2, "one token short": len(ids) - 1}
    for where, limit in cuts.items():
        yield Ending(f"a call that is cut {where}", request.with_params(max_tokens=limit), "length")
    if not forced.thought:
        yield from _demanded(steering, forced, ids[-1])
    yield Ending("a whole call that just fits", request.with_params(max_tokens=len(ids)), "tool_calls")
    yield Ending("a call under tool_choice none", request.with_params(tool_choice="none"), "stop")
    yield Ending("an answer without a call", forced.saying(CHAT_OPENING), "stop")
    if arguments in forced.text:
        broken = forced.text.replace(arguments, arguments.replace('":', '"', 1))
        yield Ending("a call whose arguments are not JSON", forced.saying(broken), "stop", may_be_mended=True)
        if steering.target.has("stop_strings"):
            stopped = request.with_params(stop=[arguments[1 : arguments.index(":")]])
            yield Ending("a call that a stop string ends in its arguments", stopped, "stop", may_be_mended=True)


def _demanded(steering: Steering, forced: Forced, eos_id: int) -> Iterator[Ending]:
    """The server's own grammar takes the place of ours, and a bias keeps the arguments empty."""
    named = {"type": "function", "function": {"name": forced.calls[0].name}}
    free = forced.request.with_params(structured_outputs=None, logit_bias=None)
    free = steering.spelling(free, [forced.tokens[0], forced.tokens[-1]], _TAG_BIAS)
    free = steering.preferring(free, [eos_id], ["}", "]{", '[":,', " "])
    # For a named tool, OpenAI's API says `stop`.
    for what, tool_choice, due in (("required", "required", "tool_calls"), ("named", named, "stop")):
        request = free.with_params(tool_choice=tool_choice)
        yield Ending(f"a whole {what} call", request, due, may_be_mended=True)
        yield Ending(f"a {what} call that is cut", request.with_params(max_tokens=1), "length")


def _inside(steering: Steering, forced: Forced, ids: list[int]) -> int:
    """How many tokens come before the end of the last argument's value."""
    value = str(list((forced.calls[-1].parsed_arguments or {}).values())[-1])
    after = steering.tokens_of(forced.text.rpartition(value)[2])
    return max(_EARLY, len(ids) - 2 - len(after))


def expect_due_reasons(steering: Steering, forced: Forced, first: list[Reply]) -> None:
    """`first` are the replies with room to spare. Each ending is asked for whole, and streamed as most clients do."""
    whole = [reply for reply in sound(first) if reply.only and spells(steering, reply.only.token_ids, forced)]
    for reply in whole:
        _expect_reason(reply, Ending("a whole call", reply.request, "tool_calls"))
    if not (whole and whole[0].only):
        return
    ids = whole[0].only.token_ids
    # Only a bias keeps the spelling, and so the length, the same. Without one, each reply's ids must show it.
    is_steady = steering.can_bias(forced.request) and ids[:-1] == forced.ids
    asked = [
        (ending, request)
        for ending in endings(steering, forced, ids)
        for request in (ending.request, (without_ids(ending.request) if is_steady else ending.request).streamed(True))
    ]
    for (ending, _), reply in zip(asked, steering.server.send([request for _, request in asked]), strict=True):
        if ending.is_demanded and reply.exchange.status == 400:
            note(f"The server refuses to demand a call with `tool_choice`, so that was not checked: {reply.answer}")
        elif any(sound([reply])) and _ended_as_planned(reply, ending, ids[-1], is_steady):
            _expect_reason(reply, ending)


def _ended_as_planned(reply: Reply, ending: Ending, eos_id: int, is_steady: bool) -> bool:
    if ending.is_demanded:  # No call is one token long, but a whole one need not fit.
        limit = ending.request.params["max_tokens"]
        return ending.due == "length" or bool(reply.usage and reply.usage.completion_tokens < limit)
    if is_steady or not reply.only:
        return is_steady
    ids = reply.only.token_ids
    return (ids[-1:] != [eos_id] and len(ids) == ending.request.params["max_tokens"]) == (ending.due == "length")


def _expect_reason(reply: Reply, ending: Ending) -> None:
    (choice,), check = chat_choices(reply), expect(reply, where=ending.what)
    mended = ending.may_be_mended and choice.calls and all(call.parsed_arguments is not None for call in choice.calls)
    due = "tool_calls" if mended and choice.finish_reason == "tool_calls" else ending.due
    if not check.equal("finish reason", observed=choice.finish_reason, expected=due) or due == "length":
        return
    names = [call.name for call in choice.calls]
    if due == "tool_calls" or ending.is_demanded:
        if check.equal("tool calls", observed=names[:1], expected=[NAMES[0]]):
            broken = [call.arguments for call in choice.calls if call.parsed_arguments is None]
            check.that("arguments of a whole call", not broken, expected="a JSON object", observed=broken)
    elif not ending.may_be_mended:  # A stream cannot take back the start of a broken call.
        check.equal("tool calls", observed=names, expected=[])
