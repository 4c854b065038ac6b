"""Short chats. Their outputs are forced where the server allows that; Megatron takes neither masks nor biases."""

from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from vllm_conformance.strategies.sampling import GREEDY
from vllm_conformance.strategies.tokens import words
from vllm_conformance.target import CHAT_OPENING, OVERWHELMING_BIAS, Target, Word
from vllm_conformance.wire.chat_choice import REASONING_KEYS
from vllm_conformance.wire.request import Request

_ROOM_TO_FINISH = 128
_THOUGHT_WORDS = 2


def repeating(target: Target, word: Word, count: int, said: str = "") -> Request:
    """A chat that is cut after `count` tokens: each is `word`, if that can be forced."""
    forcing = {} if target.dialect.is_megatron else target.confining([word.id])
    return target.chat(CHAT_OPENING + said).with_params(**GREEDY, **forcing, max_tokens=count)


def _ending(target: Target, word: Word, stop_id: int, room: int) -> Request:
    """A chat that comes to `stop_id` at once or, where nothing can be forced, to an EOS soon."""
    if target.dialect.is_megatron:
        question = target.chat(f"Reply with this one word and nothing else:{word.text}")
        brief = {"max_tokens": _ROOM_TO_FINISH, "chat_template_kwargs": {"enable_thinking": False}}
        return question.with_params(**GREEDY, **brief)
    stops = None if stop_id in target.eos_ids else [stop_id]
    return repeating(target, word, room).with_params(**target.confining([stop_id]), stop_token_ids=stops)


def _unasked(request: Request) -> Request:
    return request.with_extra(return_token_ids=None, return_tokens_as_token_ids=None)


@st.composite
def with_and_without_ids(draw: st.DrawFn, target: Target) -> list[Request]:
    (word,) = draw(words(target, 1))
    request = repeating(target, word, draw(st.integers(1, 4)))
    # Logprobs are made from the ids, so a server has them at hand there.
    unasked = _unasked(request.with_params(logprobs=draw(st.sampled_from([0, None]))))
    return [request, unasked, request.with_extra(return_token_ids=False)]


@st.composite
def with_and_without_logprobs(draw: st.DrawFn, target: Target) -> list[Request]:
    (word,) = draw(words(target, 1))
    request = repeating(target, word, draw(st.integers(2, 5)))
    asking = request.with_params(logprobs=draw(st.integers(0, min(2, target.max_logprobs))))
    refusing = [request.with_extra(logprobs=False)] if draw(st.booleans()) else []
    return [asking if draw(st.booleans()) else _unasked(asking), request, *refusing]


@st.composite
def counted(draw: st.DrawFn, target: Target) -> list[Request]:
    word, *said = draw(words(target, draw(st.integers(1, 6))))
    request = repeating(target, word, draw(st.integers(2, 5)), "".join(each.text for each in said))
    return [request.with_params(temperature=1.0, n=min(2, target.max_choices)), _unasked(request)]


@st.composite
def cut_and_ended(draw: st.DrawFn, target: Target) -> list[Request]:
    word, stop = draw(words(target, 2))
    count, stop_id = draw(st.integers(2, 5)), draw(st.sampled_from([*target.eos_ids, stop.id]))
    return [repeating(target, word, count), _ending(target, word, stop_id, count)]


@st.composite
def past_the_eos(draw: st.DrawFn, target: Target) -> list[Request]:
    (word,) = draw(words(target, 1))
    request = _ending(target, word, draw(st.sampled_from(target.eos_ids)), draw(st.integers(3, 6)))
    return [request.with_params(ignore_eos=True)]


def thinking_aloud(target: Target, word: Word, count: int) -> Request:
    """An output that never closes its reasoning. Where it cannot be forced, the model needs room to open it."""
    return repeating(target, word, count + 6 * target.dialect.is_megatron).with_params(logprobs=0)


@st.composite
def unfinished_thoughts(draw: st.DrawFn, target: Target) -> list[Request]:
    (word,) = draw(words(target, 1))
    return [thinking_aloud(target, word, draw(st.integers(3, 8)))]


def after_reasoning(target: Target, some: list[Word], keys: tuple[str, ...], in_tool_loop: bool) -> Request:
    """A chat whose history holds reasoning under these keys: before the latest user message, or before a tool's."""
    answer, *thought = some
    request = repeating(target, answer, 1)
    turn: dict[str, Any] = {"role": "assistant", "content": CHAT_OPENING}
    turn |= dict.fromkeys(keys, CHAT_OPENING + "".join(word.text for word in thought))
    following = {"role": "user", "content": CHAT_OPENING}
    if in_tool_loop:
        turn["tool_calls"] = [{"id": "call00001", "type": "function", "function": {"name": "go", "arguments": "{}"}}]
        following = {"role": "tool", "tool_call_id": "call00001", "content": CHAT_OPENING}
    return replace(request, messages=[*request.messages, turn, following])


@st.composite
def earlier_reasoning(draw: st.DrawFn, target: Target) -> list[Request]:
    some = draw(words(target, 1 + draw(st.integers(_THOUGHT_WORDS, 5))))
    keys = draw(st.sampled_from([REASONING_KEYS, REASONING_KEYS[:1], REASONING_KEYS[1:]]))
    return [after_reasoning(target, some, keys, in_tool_loop=False)]


@st.composite
def reasoning_in_tool_loops(draw: st.DrawFn, target: Target) -> list[Request]:
    some = draw(words(target, 1 + draw(st.integers(_THOUGHT_WORDS, 5))))
    spellings = [REASONING_KEYS[:1], REASONING_KEYS[1:], *([REASONING_KEYS] if draw(st.booleans()) else [])]
    return [after_reasoning(target, some, keys, in_tool_loop=True) for keys in spellings]


def _whole_turn(target: Target, word: Word, count: int, said: str) -> Request:
    """`word` a few times and then, if that can be forced, the EOS with which the template ends a turn."""
    request = repeating(target, word, count, said)
    ends = [each for each in target.eos_ids if target.chat_frame and each in target.chat_frame.ids_after]
    if not (ends and target.has("logit_bias")):
        return request
    bias = {str(word.id): OVERWHELMING_BIAS / 2, str(ends[0]): OVERWHELMING_BIAS}
    return request.with_params(allowed_token_ids=None, logit_bias=bias, min_tokens=count, max_tokens=count + 1)


@st.composite
def turns(draw: st.DrawFn, target: Target) -> list[Request]:
    """Each request gives one turn its user message and its parameters."""
    *answers, last = draw(words(target, draw(st.integers(2, 4))))
    said = draw(st.sampled_from(["", last.text, " on,\n", " café 好"]))
    return [*(_whole_turn(target, word, draw(st.integers(2, 4)), said) for word in answers), repeating(target, last, 1)]


@st.composite
def megatron_switches(draw: st.DrawFn, target: Target) -> list[Request]:
    (word,) = draw(words(target, 1))
    request = repeating(target, word, draw(st.integers(2, 6)))
    return [
        request.with_params(logprobs=0),
        _unasked(request).with_extra(return_raw_text=True),
        _unasked(request).with_extra(prevent_retokenization=True),
    ]
