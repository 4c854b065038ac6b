"""Reads a long reply a slice of its logprobs at a time. Parsed whole, it would take five times its own size."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.json import decode

from vllm_conformance.wire import strict_json
from vllm_conformance.wire.logprobs import read_logprobs
from vllm_conformance.wire.request import Route
from vllm_conformance.wire.schemas import SchemaProblem, check
from vllm_conformance.wire.table import Table

_ENTRIES_A_SLICE = 1024
_LEVELS_ABOVE_AN_ENTRY = 5

Json = dict[str, Any]


@dataclass(frozen=True)
class Sliced:
    document: Json
    """Each choice's `logprobs` is a `Table` in it."""
    abridged: Json
    unknown_fields: frozenset[str]


def abridged(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: abridged(member) for key, member in value.items()}
    return [*map(abridged, value[:2])] if isinstance(value, list) else value


def read_in_slices(body: str, route: Route, schema: str) -> Sliced | None:
    """`None` for a body that is not plainly sound, whose fault is then named by reading it whole."""
    with suppress(msgspec.MsgspecError, ValueError, KeyError, RecursionError):
        return _Reader(route, schema).read(body)
    return None


@dataclass
class _Reader:
    route: Route
    schema: str
    unknown: set[str] = field(default_factory=set)
    colons: int = 0
    """In what has been read. A duplicate key, which msgspec drops, would leave some of the body's uncounted."""

    def read(self, body: str) -> Sliced | None:
        members = decode(body, type=dict[str, Raw])
        choices = decode(members["choices"], type=list[dict[str, Raw]])
        document = self._without("choices", members)
        document["choices"] = [self._without("logprobs", choice) for choice in choices]
        self._check(document)
        short = abridged(document)
        for nth, (raw, choice) in enumerate(zip(choices, document["choices"], strict=True)):
            short_choice = abridged(choice)
            tables: list[Table] = []
            for logprobs in self._slices(raw["logprobs"]):
                self._check(short | {"choices": [short_choice | {"logprobs": logprobs}]})
                if nth < len(short["choices"]) and not tables:
                    short["choices"][nth]["logprobs"] = abridged(logprobs)
                tables.append(read_logprobs(self.route, logprobs))
            choice["logprobs"] = Table.joined(tables)
        return Sliced(document, short, frozenset(self.unknown)) if self.colons == body.count(":") else None

    def _slices(self, logprobs: Raw) -> Iterator[Json]:
        members = decode(logprobs, type=dict[str, Raw])
        if self.route == "completions":  # Its parallel lists are small enough for one choice.
            yield self._without(None, members)
            return
        others = self._without("content", members)
        entries = decode(members["content"], type=list[Raw])
        for first in range(0, len(entries) or 1, _ENTRIES_A_SLICE):
            yield others | {"content": self._parsed(entries[first : first + _ENTRIES_A_SLICE])}

    def _without(self, name: str | None, members: dict[str, Raw]) -> Json:
        """That member is left null, and unread."""
        self.colons += len(members)
        others = {key: raw for key, raw in members.items() if key != name}
        return dict.fromkeys(members) | dict(zip(others, self._parsed([*others.values()]), strict=True))

    def _parsed(self, values: Sequence[Raw]) -> list[Any]:
        text = f"[{b','.join(values).decode()}]"
        self.colons += text.count(":")
        parsed: list[Any] = strict_json.loads_each([text], strict_json.MAX_DEPTH - _LEVELS_ABOVE_AN_ENTRY)[0]
        return parsed

    def _check(self, document: Json) -> None:
        if isinstance(found := check(self.schema, document), SchemaProblem):
            raise ValueError(found)
        self.unknown |= found
