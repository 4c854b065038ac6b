"""The files that keep each sender's cases: one list of requests, or of steps, a line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_conformance.errors import ConformanceError
from vllm_conformance.files import append_line
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.steps import Step, Steps

AnyCase = list[Request] | Steps


def case_text(case: AnyCase) -> str:
    return json.dumps(case, default=vars)


def case_from_json(data: list[dict[str, Any]]) -> AnyCase:
    """Its types are not checked, since some cases are invalid on purpose."""
    if any("action" in each for each in data):
        return [Step(**{**step, "requests": _requests(step.get("requests", []))}) for step in map(dict, data)]
    return _requests(data)


def _requests(data: list[dict[str, Any]]) -> list[Request]:
    return [Request(**request) for request in data]


def requests_in(case: AnyCase) -> list[Request]:
    return [request for each in case for request in (each.requests if isinstance(each, Step) else [each])]


def add_case(folder: Path, sender: str, case: AnyCase) -> None:
    folder.mkdir(exist_ok=True)
    append_line(folder / f"{sender}.jsonl", case_text(case))


def read_cases(folder: Path, sender: str) -> Iterator[AnyCase]:
    path = folder / f"{sender}.jsonl"
    try:
        yield from (case_from_json(json.loads(line)) for line in stored_texts(folder, sender))
    except (ValueError, TypeError) as error:
        raise ConformanceError(f"{path} is damaged ({error}).") from error


def stored_texts(folder: Path, sender: str) -> Iterator[str]:
    if (path := folder / f"{sender}.jsonl").exists():
        with path.open(encoding="ascii", errors="replace") as file:
            yield from (line[:-1] for line in file if line.endswith("\n"))
