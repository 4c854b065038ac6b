"""One request with its answer, and the files that keep them."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from operator import methodcaller
from pathlib import Path
from typing import Any, Literal

import msgspec

from vllm_conformance.errors import ConformanceError
from vllm_conformance.files import append_line
from vllm_conformance.wire.text import as_bytes

# A probe may be refused without fault, shrinking repeats failures on purpose, and only its sender judges a private one.
Purpose = Literal["check", "probe", "shrink", "private"]

_PIECE = 2**18
_SENDER = re.compile(rb'"sender": "([^"]*)"')


@dataclass(frozen=True)
class Exchange:
    """One request and its answer, as the run folder keeps them."""

    id: str
    sender: str
    """The id of the clause or traffic that sent it."""
    purpose: Purpose
    path: str
    request: dict[str, Any]
    status: int | None
    """`None` when no answer came; `response` then says why."""
    response: str
    """The body as it arrived. Bytes that are not UTF-8 are kept as lone surrogates."""
    started: float
    seconds: float
    method: str = "POST"
    headers: dict[str, str | None] = field(default_factory=dict)
    """Those that the request set or removed. The API key is never among them."""

    @property
    def ended(self) -> float:
        return self.started + self.seconds

    @property
    def response_bytes(self) -> bytes:
        return as_bytes(self.response)


class Recorder:
    """Appends one process's exchanges to its own JSON Lines file."""

    def __init__(self, folder: Path, name: str) -> None:
        self._path = folder / f"{name}.jsonl"
        self._name = name
        self._count = 0

    def next_id(self) -> str:
        self._count += 1
        return f"{self._name}-{self._count}"

    def add(self, exchange: Exchange) -> None:
        append_line(self._path, _in_pieces(exchange) if len(exchange.response) > _PIECE else json.dumps(vars(exchange)))


def _in_pieces(exchange: Exchange) -> Iterator[str]:
    """So that a long reply is never copied whole."""
    others = {name: value for name, value in vars(exchange).items() if name != "response"}
    yield json.dumps(others | {"response": ""}).removesuffix('"}')
    for first in range(0, len(exchange.response), _PIECE):
        yield json.dumps(exchange.response[first : first + _PIECE])[1:-1]
    yield '"}'


def read_exchanges(folder: Path, containing: str = "", every: int = 1) -> Iterator[Exchange]:
    """`containing` skips, without parsing them, the lines that lack that text, and `every` all but each nth."""
    wanted = containing.encode()
    for path in sorted(folder.glob("*.jsonl")):
        yield from _read(path, filter(lambda line: wanted in line, islice(_lines(path), 0, None, every)))


def sample_exchanges(folder: Path, most: int, most_bytes_a_sender: int) -> Iterator[Exchange]:
    """Each nth of a sender's exchanges, so that whether one is taken does not depend on its own reply."""
    paths, sizes, seen, count = sorted(folder.glob("*.jsonl")), Counter[bytes](), Counter[bytes](), 0
    for sender, size in map(lambda line: (_sender_of(line), len(line)), chain.from_iterable(map(_lines, paths))):  # noqa: C417
        sizes[sender] += size
        count += 1

    def is_taken(line: bytes) -> bool:
        seen[sender := _sender_of(line)] += 1
        return (seen[sender] - 1) % math.ceil(max(count / most, sizes[sender] / most_bytes_a_sender)) == 0

    for path in paths:
        yield from _read(path, filter(is_taken, _lines(path)))


def count_exchanges(folder: Path) -> int:
    return sum(1 for path in folder.glob("*.jsonl") for _ in _lines(path))


def _lines(path: Path) -> Iterator[bytes]:
    """A killed process can leave its last line unfinished."""
    with path.open("rb", buffering=_PIECE) as file:
        yield from filter(methodcaller("endswith", b"\n"), file)


def _sender_of(line: bytes) -> bytes:
    return found[1] if (found := _SENDER.search(line)) else b""


def _read(path: Path, lines: Iterable[bytes]) -> Iterator[Exchange]:
    """`map` keeps no line once it has been parsed, as the variable of a loop would."""
    try:
        yield from map(_parsed, lines)
    except (ValueError, TypeError) as error:
        raise ConformanceError(f"{path} is damaged ({error}).") from error


def _parsed(line: bytes) -> Exchange:
    if line.isascii():
        with suppress(msgspec.MsgspecError):  # Only Python's parser takes a lone surrogate, or a request's NaN.
            return msgspec.json.decode(line, type=Exchange)
    return msgspec.convert(json.loads(line.decode("ascii")), Exchange)
