"""Forces tool calls out of any model.

A script is a chat whose last message is the answer that the model shall give. The chat template says how the model
writes that answer, and a grammar then allows this one text. If the template shows no calls, the format of the parser
`hermes` is tried. A grammar accepts any split of the text into tokens, so a bias favours the tokenizer's own.

If the server's parser finds no call in the forced text, the clauses do not apply. If it crashes, they fail.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vllm_conformance.checks.steering import Steering, UnsteerableError, thinking, with_answer
from vllm_conformance.checks.template import shared_length
from vllm_conformance.contract.expect import note
from vllm_conformance.contract.target import CHAT_OPENING, Target, Word
from vllm_conformance.strategies.parameters import GREEDY
from vllm_conformance.wire.chat_choice import ChatChoice, ToolCall, calls_in, chat_choices
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.request import Request

Message = dict[str, Any]

TAG = "<tool_call>"
NAMES = ("get", "put")
_PARAMETERS = {"type": "object", "properties": {"y": {"type": "integer"}, "x": {"type": "string"}}}
_PLAIN_ARGUMENTS = json.dumps({"x": CHAT_OPENING})
_ROOM_FOR_RESULTS = 80


def script(target: Target, arguments: Sequence[dict[str, Any]], content: str = "", reasoning: str = "") -> Request:
    """It has one call for each of `arguments`."""
    # Some templates want ids of nine characters.
    calls = [
        ToolCall(f"call{nth:05}", NAMES[nth % len(NAMES)], json.dumps(each, ensure_ascii=False))
        for nth, each in enumerate(arguments)
    ]
    answer = {"role": "assistant", "content": content, "tool_calls": [call.to_json() for call in calls]}
    # vLLM writes a missing description into the prompt as null, which the template alone would not.
    functions = [{"name": name, "description": name, "parameters": _PARAMETERS} for name in NAMES[: len(calls)]]
    tools = [{"type": "function", "function": function} for function in functions]
    asking = target.chat(CHAT_OPENING).with_params(tools=tools)
    return replace(asking, messages=[*asking.messages, answer | ({"reasoning": reasoning} if reasoning else {})])


@dataclass(frozen=True)
class Forced:
    """A chat that can give only one answer."""

    request: Request
    answer: Message
    thought: list[Word]
    text: str
    """What follows the thought."""
    tokens: list[Word]
    """The tokenizer's own spelling of `text`."""

    @property
    def calls(self) -> list[ToolCall]:
        return calls_in(self.answer)

    @property
    def ids(self) -> list[int]:
        """The whole output in the tokenizer's own spelling, without its EOS."""
        return [each.id for each in (*self.thought, *self.tokens)]

    def saying(self, text: str) -> Request:
        """The same chat, with another text after the thought."""
        return _only(self.request, text)


Forms = Callable[[Forced], list[Request]]
Writer = Callable[[Steering, Request, Message, list[Word]], str]


def force_calls(steering: Steering, scripts: Sequence[Request], forms: Forms) -> list[tuple[Forced, list[Reply]]]:
    """Sends each script in these forms. The first script must be one plain call: it shows whether the server's parser
    reads the format. Another is left out if it cannot be forced."""
    tried: list[str] = []
    reason = "the chat template shows no tool calls"
    for write in (_as_templated, _as_tagged_json):
        try:
            plain = _forced(steering, scripts[0], write)
        except UnsteerableError as error:
            reason = reason if tried else str(error)
            continue
        if plain.text in tried:
            continue
        tried.append(plain.text)
        everything = [plain, *_those_that_can_be(steering, scripts[1:], write)]
        batches = [forms(each) for each in everything]
        replies = iter(steering.server.send([request for batch in batches for request in batch]))
        sent = [(each, [next(replies) for _ in batch]) for each, batch in zip(everything, batches, strict=True)]
        if _is_read(steering, *sent[0]):
            # Other formats need not allow all that a template can write.
            read = [each for each in sent if TAG in plain.text or _is_read(steering, *each)]
            if len(read) < len(scripts):
                note("An answer with several calls was left out: the context or the model's format has no room for it.")
            return read
        first = sent[0][1][0]
        reason = f"the server's tool parser finds no call in an answer forced to be {tried[0]!r} ({first.answer})"
    raise UnsteerableError(reason)


def _is_read(steering: Steering, forced: Forced, replies: Sequence[Reply]) -> bool:
    """One sign of a call is enough, so that a parser that works by halves is judged, and so is one that crashes. But
    without a bias a tag may come spelled in pieces, which a sound parser need not take both whole and streamed."""
    if any((reply.exchange.status or 0) >= 500 or (reply.stream and reply.stream.errors) for reply in replies):
        return True

    def shows_a_call(choice: ChatChoice) -> bool:
        return bool(choice.calls) or choice.finish_reason == "tool_calls"

    uncut = [each for each in replies if each.request.params["max_tokens"] == forced.request.params["max_tokens"]]
    signs = [any(map(shows_a_call, chat_choices(reply))) for reply in uncut]
    return any(signs) if steering.can_bias(forced.request) else all(signs)


def _those_that_can_be(steering: Steering, scripts: Sequence[Request], write: Writer) -> list[Forced]:
    """A script whose reasoning cannot be forced goes without it."""
    forced = []
    for each in scripts:
        *earlier, answer = each.messages
        unreasoned = replace(each, messages=[*earlier, {key: answer[key] for key in answer if key != "reasoning"}])
        for attempt in [each, unreasoned] if "reasoning" in answer else [each]:
            try:
                forced.append(_forced(steering, attempt, write))
                break
            except UnsteerableError:
                continue
    return forced


def _forced(steering: Steering, script: Request, write: Writer) -> Forced:
    *earlier, answer = script.messages
    if "reasoning" not in answer and not steering.answers_at_once:
        answer = answer | {"reasoning": steering.target.words[0].text}
    request = thinking(replace(script, messages=earlier), "reasoning" in answer).with_params(**GREEDY)
    thought = steering.thought(request, answer["reasoning"]) if "reasoning" in answer else []
    text = write(steering, request, answer, thought)
    if (plainer := _within_the_format(answer, text)) != answer:
        answer, text = plainer, write(steering, request, plainer, thought)
    if not all(call.name in text for call in calls_in(answer)):
        raise UnsteerableError("the chat template shows no tool calls")
    tokens = steering.tokens_of(text)
    room = steering.target.context_length - len(steering.rendered(request))
    if room < len(thought) + len(tokens) + _ROOM_FOR_RESULTS:
        raise UnsteerableError("a chat with tools does not fit into the context; raise --max-model-len")
    # No spelling is longer than one token a byte.
    request = _only(request, text).with_params(max_tokens=min(room, len(thought) + len(text.encode()) + 1))
    wanted = [*tokens, *(Word(each, f"EOS {each}.") for each in turn_ends(steering.target)[:1])]
    request = steering.after_thought(request, thought, wanted) if thought else steering.spelling(request, wanted)
    return Forced(request, answer, thought, text, tokens)


def turn_ends(target: Target) -> list[int]:
    """The EOS ids with which the template ends a turn. A grammar takes the others too."""
    return [each for each in target.eos_ids if target.chat_frame and each in target.chat_frame.ids_after]


def _only(request: Request, text: str) -> Request:
    """A regex, since every backend has them, and before 0.31 a choice with a line break can kill the engine."""
    escaped = re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", text).replace("\n", r"\n")
    return request.with_params(structured_outputs={"regex": escaped})


def _within_the_format(answer: Message, text: str) -> Message:
    """Only JSON is sure to carry any arguments, and only a tag to set a call apart from the text before it."""
    calls = [call if call.arguments in text else replace(call, arguments=_PLAIN_ARGUMENTS) for call in calls_in(answer)]
    content = answer["content"] if TAG in text and answer["content"] in text else ""
    return answer | {"content": content, "tool_calls": [call.to_json() for call in calls]}


def _as_templated(steering: Steering, request: Request, answer: Message, thought: list[Word]) -> str:
    """An answer of plain text shows where the template begins and ends the assistant's turn."""
    word = steering.target.words[-1]
    plain = steering.rendered(with_answer(request, {"role": "assistant", "content": "Hi" + word.text}))
    ids = steering.rendered(with_answer(request, answer))
    start = len(steering.rendered(request)) + len(thought) if thought else shared_length(plain, ids)
    closing = plain[len(plain) - plain[::-1].index(word.id) :] if word.id in plain else []
    ends = {*steering.target.eos_ids, *[each for each in closing if steering.text_of([each]).strip()][:1]}
    end = next((place for place in range(start, len(ids)) if ids[place] in ends), None)
    if end is None:
        raise UnsteerableError("the chat template does not show where a tool call ends; give --model")
    return steering.text_of(ids[start:end])


def _as_tagged_json(steering: Steering, request: Request, answer: Message, thought: list[Word]) -> str:
    """The format of the parser `hermes`, for a model whose template has none."""
    calls = [
        f'{TAG}\n{{"name": "{call.name}", "arguments": {call.arguments}}}\n</tool_call>' for call in calls_in(answer)
    ]
    return "\n".join(filter(None, [answer["content"], *calls]))
