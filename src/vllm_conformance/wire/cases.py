"""The files that keep each sender's cases: one list of requests a line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_conformance.errors import ConformanceError
from vllm_conformance.files import append_line
from vllm_conformance.wire.request import Request


def case_text(case: list[Request]) -> str:
    return json.dumps([vars(request) for request in case])


def case_from_json(data: list[dict[str, Any]]) -> list[Request]:
    """Its types are not checked, since some cases are invalid on purpose."""
    return [Request(**request) for request in data]


def add_case(folder: Path, sender: str, case: list[Request]) -> None:
    folder.mkdir(exist_ok=True)
    append_line(folder / f"{sender}.jsonl", case_text(case))


def read_cases(folder: Path, sender: str) -> Iterator[list[Request]]:
    path = folder / f"{sender}.jsonl"
    try:
        yield from (case_from_json(json.loads(line)) for line in stored_texts(folder, sender))
    except (ValueError, TypeError) as error:
        raise ConformanceError(f"{path} is damaged ({error}).") from error


def stored_texts(folder: Path, sender: str) -> Iterator[str]:
    if (path := folder / f"{sender}.jsonl").exists():
        with path.open(encoding="ascii", errors="replace") as file:
            yield from (line[:-1] for line in file if line.endswith("\n"))
