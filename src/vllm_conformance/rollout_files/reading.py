"""Tells a file's format by its content, and streams its rollouts."""

import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

from vllm_conformance.errors import ConformanceError
from vllm_conformance.rollout_files import own
from vllm_conformance.rollout_files.fields import Place, UnreadableError, or_damage
from vllm_conformance.rollout_files.jsonl import read_lines
from vllm_conformance.rollout_files.refusals import RECIPES, for_first_bytes, for_no_logprobs
from vllm_conformance.rollout_files.rollout import Damage, Found, Rollout
from vllm_conformance.rollout_files.torch_file import NeedsCodeError, load_torch_file
from vllm_conformance.rollout_files.vime import read_dump

_MOST_BEFORE_A_USABLE_ONE = 10_000


def read_files(paths: Iterable[Path]) -> list[tuple[str, Iterator[Found]]]:
    """Each with its name. A file that is named twice, as by two patterns, is read once."""
    distinct: dict[str, Path] = {}
    for path in paths:
        distinct.setdefault(os.path.realpath(path), path)
    return [(str(path), read_file(path, is_next=not nth)) for nth, path in enumerate(distinct.values())]


def read_file(path: Path, is_next: bool = False) -> Iterator[Found]:
    """Raises `ConformanceError` at once, and not when the rollouts are asked for, if the whole file is of no use."""
    found = _stream(path)
    if is_next or not path.is_file():  # A pipe can be read only once.
        return chain(_up_to_a_usable_one(found, path), found)
    with closing(found):  # There may be thousands of files, so none stays open or in memory until its turn.
        _up_to_a_usable_one(found, path)
    return _stream(path)


def read_records(records: Iterable[Mapping[str, Any]], name: str = "memory") -> Iterator[Found]:
    """Each has the keys of a line of our own format. A value may be a numpy array or a tensor."""
    for line, record in enumerate(records, 1):
        yield from or_damage(own.read_record, record, Place(name, line))


def _stream(path: Path) -> Generator[Found, None, None]:
    try:
        with path.open("rb") as file:
            head = file.peek(4)
            if cause := for_first_bytes(head):
                raise UnreadableError(cause)
            is_zip = head.startswith(b"PK\x03\x04")
            yield from read_dump(load_torch_file(path), str(path)) if is_zip else read_lines(file, str(path))
    except IsADirectoryError as error:
        raise ConformanceError(f"Cannot audit {path}: it is a folder. Name the files in it.") from error
    except OSError as error:
        raise ConformanceError(f"Cannot read {path}: {error.strerror}.") from error
    except NeedsCodeError as error:
        raise ConformanceError(f"Cannot audit {path}: {error}. {RECIPES}.") from error
    except UnreadableError as error:
        raise ConformanceError(f"Cannot audit {path}: {error}.") from error


def _up_to_a_usable_one(found: Iterator[Found], path: Path) -> list[Found]:
    head: list[Found] = []
    for each in found:
        head.append(each)
        if isinstance(each, Rollout) and len(each.logprobs):
            return head
        if len(head) == _MOST_BEFORE_A_USABLE_ONE:
            break
    for each in head:
        if isinstance(each, Rollout) and each.token_ids:
            raise ConformanceError(f"Cannot audit {path}: {for_no_logprobs(each.trainer)}.")
    if first := next((each for each in head if isinstance(each, Damage)), None):
        where = f"its first {len(head):,} lines have" if len(head) == _MOST_BEFORE_A_USABLE_ONE else "it has"
        raise ConformanceError(f"Cannot audit {path}: {where} no usable rollout. Line {first.line}: {first.problem}.")
    raise ConformanceError(f"Cannot audit {path}: {'it has no generated tokens' if head else 'it has no rollouts'}.")
