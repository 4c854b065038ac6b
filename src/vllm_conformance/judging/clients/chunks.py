"""A stream as a client sees it. Unlike `wire.stream`, it keeps every field, and needs no chunk to fit a schema."""

import json
from typing import Any, Literal

from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.stream import DONE, Chunk, Stream

Chunks = Literal["every", "with_tokens", "first", "last"]

WHOLE_STREAM = "the stream runs to its end"

_BY_INDEX = ("choices", "tool_calls")
_TEXTS = ("text", "content", "reasoning", "reasoning_content", "refusal", "arguments")
"""Across chunks these are joined, as lists are. Other fields, and `prompt_` lists, keep their last non-null value."""


def is_stream(reply: Reply) -> bool:
    """A refusal is plain JSON. A stream whose connection broke has no status."""
    return reply.request.streams and reply.exchange.status in (200, None)


def flaw(reply: Reply) -> str | None:
    """Why the reply is a stream that is not whole."""
    if not is_stream(reply):
        return None
    if reply.exchange.status is None:
        return reply.exchange.response
    try:
        stream = _stream(reply)
        if stream.errors:
            return f"it has the error event {json.dumps(stream.errors[0]):.300}"
        choices = _joined(stream.chunks).get("choices")
    except ValueError as error:
        return f"a chunk cannot be read: {error}"
    if not stream.events:
        return f"it has no events, and its body begins {reply.exchange.response[:40]!r}"
    if stream.leftover or stream.events[-1] != DONE:
        return f"it breaks off after event {len(stream.events)}, with no {DONE}"
    for choice in choices or ():
        if (reason := choice.get("finish_reason")) in (None, "error"):
            return f"choice {choice.get('index')} ends with the finish reason {json.dumps(reason)}"
    return None if choices else "it has no choices"


def whole(reply: Reply) -> Chunk:
    """The body or, of a stream that has no `flaw`, what its chunks add up to."""
    return _joined(_stream(reply).chunks) if is_stream(reply) else reply.document


def picked(reply: Reply, which: Chunks, of_choices: bool) -> list[Chunk]:
    """Of a stream that has no `flaw`. Each choice has a first and a last chunk of its own."""
    chunks = _stream(reply).chunks
    if which == "with_tokens":
        cut = [each | {"choices": [one for one in _pieces(each) if one.get("token_ids")]} for each in chunks]
        return [each for each in cut if each["choices"]]
    if which == "every":
        return list(filter(_pieces, chunks)) if of_choices else chunks
    in_order = chunks if which == "last" else chunks[::-1]
    if not of_choices:
        return in_order[-1:]
    kept = {piece.get("index", 0): piece for chunk in in_order for piece in _pieces(chunk)}
    return [{"choices": [kept[index] for index in sorted(kept)]}]


def _stream(reply: Reply) -> Stream:
    return reply.stream or Stream.parse(reply.exchange.response)


def _pieces(chunk: Chunk) -> list[Chunk]:
    return chunk.get("choices") or []


def _joined(chunks: list[Any]) -> Chunk:
    if not all(isinstance(chunk, dict) for chunk in chunks):
        raise ValueError("it is no JSON object")
    document: Chunk = _sum("", chunks) or {}
    return document


def _sum(name: str, values: list[Any]) -> Any:
    """What the values of one field add up to. Raises `ValueError` if no client could add them."""
    if not (values := [each for each in values if each is not None]):
        return None
    kinds = {type(each) for each in values}
    if (len(kinds) > 1 and (kinds & {list, dict} or name in _TEXTS)) or (name in _BY_INDEX and kinds != {list}):
        raise ValueError(f"`{name}` has the wrong type")
    if kinds == {dict}:
        keys = dict.fromkeys(key for each in values for key in each)
        return {key: _sum(key, [each.get(key) for each in values]) for key in keys}
    if kinds == {list} and not name.startswith("prompt_"):
        items = [item for each in values for item in each]
        return _by_index(name, items) if name in _BY_INDEX else items
    return "".join(values) if kinds == {str} and name in _TEXTS else values[-1]


def _by_index(name: str, items: list[Any]) -> list[Any]:
    groups: dict[int, list[Chunk]] = {}
    for item in items:
        if not (isinstance(item, dict) and isinstance(index := item.get("index", 0), int)):
            raise ValueError(f"an item of `{name}` is no object with a number as its index")
        groups.setdefault(index, []).append(item)
    return [_sum("", groups[index]) for index in sorted(groups)]
