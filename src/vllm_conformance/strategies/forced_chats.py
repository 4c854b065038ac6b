"""Short chats. Their outputs are forced where the server allows that; Megatron takes neither masks nor biases."""

from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from vllm_conformance.contract.target import CHAT_OPENING, Target, Word
from vllm_conformance.strategies.parameters import GREEDY
from vllm_conformance.strategies.tokens import words
from vllm_conformance.wire.request import Request


def repeating(target: Target, word: Word, count: int, said: str = "") -> Request:
    """A chat that is cut after `count` tokens: each is `word`, if that can be forced."""
    forcing = {} if target.dialect.is_megatron else target.confining([word.id])
    return target.chat(CHAT_OPENING + said).with_params(**GREEDY, **forcing, max_tokens=count)


def without_ids(request: Request) -> Request:
    return request.with_extra(return_token_ids=None, return_tokens_as_token_ids=None)


@st.composite
def counted(draw: st.DrawFn, target: Target) -> list[Request]:
    word, *said = draw(words(target, draw(st.integers(1, 6))))
    request = repeating(target, word, draw(st.integers(2, 5)), "".join(each.text for each in said))
    return [request.with_params(temperature=1.0, n=min(2, target.max_choices)), without_ids(request)]


def thinking_aloud(target: Target, word: Word, count: int) -> Request:
    """An output that never closes its reasoning. Where it cannot be forced, the model needs room to open it."""
    return repeating(target, word, count + 6 * target.dialect.is_megatron).with_params(logprobs=0)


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
