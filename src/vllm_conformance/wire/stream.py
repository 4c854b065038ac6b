"""A streamed reply: its events, and the one reply that they add up to."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from vllm_conformance.wire import strict_json
from vllm_conformance.wire.events import split_events
from vllm_conformance.wire.text import as_text

DONE = "[DONE]"

_LISTS = {"content", "tokens", "token_logprobs", "top_logprobs", "text_offset"}
"""What `logprobs` holds: the first on generate and chat, and the others on completions."""
_ONCE = ("finish_reason", "stop_reason", "routed_experts")

Chunk = dict[str, Any]


@dataclass(frozen=True)
class Stream:
    events: list[Any]
    """In order: chunks, error objects and `DONE`."""
    leftover: str = ""

    @classmethod
    def parse(cls, body: str | bytes) -> "Stream":
        """Raises `ValueError` for an event that is not strict JSON."""
        split = split_events(as_text(body))
        parsed = iter(strict_json.loads_each([data for data in split.data if data != DONE]))
        return cls([DONE if data == DONE else next(parsed) for data in split.data], split.leftover)

    @cached_property
    def errors(self) -> list[Chunk]:
        return [event for event in self.events if _is_error(event)]

    @cached_property
    def chunks(self) -> list[Chunk]:
        return [event for event in self.events if event != DONE and not _is_error(event)]

    @cached_property
    def pieces(self) -> dict[int, list[Chunk]]:
        """What the chunks hold for each choice. They must fit their schema."""
        by_index = defaultdict(list)
        for chunk in self.chunks:
            for piece in chunk["choices"]:
                by_index[piece["index"]].append(piece)
        return dict(by_index)

    def joined(self) -> dict[str, Any]:
        """The same answer in the shape that it has when it is not streamed."""
        document: dict[str, Any] = {"choices": [_joined_choice(*each) for each in sorted(self.pieces.items())]}
        for name in ("usage", "prompt_token_ids", "prompt_logprobs"):
            document[name] = _last(self.chunks, name)
        return document


def _is_error(event: Any) -> bool:
    return isinstance(event, dict) and "error" in event


def _last(parts: list[Chunk], name: str) -> Any:
    return next((part[name] for part in reversed(parts) if part.get(name) is not None), None)


def _joined_choice(index: int, pieces: list[Chunk]) -> dict[str, Any]:
    scored = [piece["logprobs"] for piece in pieces if piece.get("logprobs")]
    names = sorted(set().union(*scored) & _LISTS)
    lists = {name: [item for each in scored for item in each.get(name) or ()] for name in names}
    choice = {
        "index": index,
        "token_ids": [token_id for piece in pieces for token_id in piece.get("token_ids") or ()],
        "logprobs": lists if scored else None,
        **{name: _last(pieces, name) for name in _ONCE},
    }
    if (prompt_ids := _last(pieces, "prompt_token_ids")) is not None:
        choice["prompt_token_ids"] = prompt_ids
    if "text" in pieces[0]:
        choice["text"] = "".join(piece.get("text") or "" for piece in pieces)
    if deltas := [piece["delta"] for piece in pieces if "delta" in piece]:
        choice["message"] = {
            name: "".join(delta.get(name) or "" for delta in deltas) for name in ("reasoning", "content")
        }
        if calls := _joined_calls([part for delta in deltas for part in delta.get("tool_calls") or ()]):
            choice["message"]["tool_calls"] = calls
    return choice


def _joined_calls(parts: list[Chunk]) -> list[dict[str, Any]]:
    """As OpenAI's client joins them: by index, with both the name and the arguments in pieces."""
    calls = []
    for index in sorted({part["index"] for part in parts}):
        own = [part for part in parts if part["index"] == index]
        functions = [part.get("function") or {} for part in own]
        function = {name: "".join(each.get(name) or "" for each in functions) for name in ("name", "arguments")}
        calls.append({"id": _last(own, "id"), "type": "function", "function": function})
    return calls
