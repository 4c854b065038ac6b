"""One request with its answer, and the files that keep them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import msgspec

from vllm_conformance.errors import ConformanceError
from vllm_conformance.files import append_line
from vllm_conformance.wire.text import as_bytes

# A probe may be refused without fault, shrinking repeats failures on purpose, and only its sender judges a private one.
Purpose = Literal["check", "probe", "shrink", "private"]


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
        append_line(self._path, json.dumps(vars(exchange)))


def read_exchanges(folder: Path, containing: str = "", every: int = 1) -> Iterator[Exchange]:
    """`containing` skips, without parsing them, the lines that lack that text, and `every` all but each nth."""
    for path in sorted(folder.glob("*.jsonl")):
        with path.open(encoding="ascii") as file:
            try:
                # A killed process can leave its last line unfinished.
                lines = (line for line in islice(file, 0, None, every) if containing in line and line.endswith("\n"))
                yield from (msgspec.convert(json.loads(line), Exchange) for line in lines)
            except (ValueError, TypeError) as error:
                raise ConformanceError(f"{path} is damaged ({error}).") from error


def count_exchanges(folder: Path) -> int:
    count = 0
    for path in folder.glob("*.jsonl"):
        with path.open("rb") as file:
            count += sum(line.endswith(b"\n") for line in file)
    return count
