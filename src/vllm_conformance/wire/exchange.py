"""One request with its answer, and the files that keep them."""

import json
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice
from operator import methodcaller
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from vllm_conformance.errors import ConformanceError
from vllm_conformance.files import append_line
from vllm_conformance.wire.policy import Span
from vllm_conformance.wire.text import as_bytes

# A probe may be refused without fault, shrinking repeats failures on purpose, and only its sender judges a private one.
Purpose = Literal["check", "probe", "shrink", "private"]

NO_SECOND_TRY = {"x-conformance-retry": "no"}
"""If the answer to a call with this header breaks off on a live server, its sender gets it as `BROKE_OFF`."""

BROKE_OFF = "the answer broke off"

_PIECE = 2**18
_Parsed = TypeVar("_Parsed")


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
    policies: list[Span] = field(default_factory=list)
    """What should have generated its tokens, where a clause changed weights or named an adapter."""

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
        is_long = len(exchange.response) > _PIECE
        append_line(self._path, _in_pieces(exchange) if is_long else json.dumps(exchange, default=vars))


def _in_pieces(exchange: Exchange) -> Iterator[str]:
    """So that a long reply is never copied whole."""
    others = {name: value for name, value in vars(exchange).items() if name != "response"}
    yield json.dumps(others | {"response": ""}, default=vars).removesuffix('"}')
    for first in range(0, len(exchange.response), _PIECE):
        yield json.dumps(exchange.response[first : first + _PIECE])[1:-1]
    yield '"}'


def read_exchanges(
    folder: Path, containing: str = "", every: int = 1, needs_response: Callable[[Exchange], bool] | None = None
) -> Iterator[Exchange]:
    """`containing` skips, without parsing them, the lines that lack that text, and `every` all but each nth. One
    that `needs_response` turns down comes with an empty response, which saves memory."""
    wanted = containing.encode()

    def parsed(line: bytes) -> Exchange:
        return _parsed(line) if not needs_response or needs_response(bare := _without_response(line)) else bare

    for path in _files(folder):
        yield from _read(path, parsed, filter(lambda line: wanted in line, islice(_lines(path), 0, None, every)))


def read_requests(folder: Path) -> Iterator[tuple[Exchange, int]]:
    """Each exchange with an empty response, and the bytes that it takes whole."""
    for path in _files(folder):
        yield from _read(path, lambda line: (_without_response(line), len(line)), _lines(path))


def read_numbered(folder: Path, numbers: Container[int]) -> Iterator[Exchange]:
    """They count from 0, in the order in which the others read them."""
    counter = count()
    for path in _files(folder):
        yield from _read(path, _parsed, filter(lambda line: next(counter) in numbers, _lines(path)))


def count_exchanges(folder: Path) -> int:
    total = 0
    for path in _files(folder):
        with path.open("rb") as file:
            total += sum(piece.count(b"\n") for piece in iter(partial(file.read, _PIECE), b""))
    return total


def _files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.jsonl"))


def _lines(path: Path) -> Iterator[bytes]:
    """A killed process can leave its last line unfinished."""
    with path.open("rb", buffering=_PIECE) as file:
        yield from filter(methodcaller("endswith", b"\n"), file)


def _read(path: Path, parse: Callable[[bytes], _Parsed], lines: Iterable[bytes]) -> Iterator[_Parsed]:
    """`map` keeps no line once it has been parsed, as the variable of a loop would."""
    try:
        yield from map(parse, lines)
    except (ValueError, TypeError) as error:
        raise ConformanceError(f"{path} is damaged ({error}).") from error


def _without_response(line: bytes) -> Exchange:
    if len(line) > _PIECE:
        with suppress(msgspec.MsgspecError):
            line = msgspec.json.encode(msgspec.json.decode(line, type=dict[str, msgspec.Raw]) | {"response": ""})
    return replace(_parsed(line), response="")


def _parsed(line: bytes) -> Exchange:
    if line.isascii():
        with suppress(msgspec.MsgspecError):  # Only Python's parser takes a lone surrogate, or a request's NaN.
            return msgspec.json.decode(line, type=Exchange)
    return msgspec.convert(json.loads(line.decode("ascii")), Exchange)
