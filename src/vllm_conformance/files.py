"""Files that are read and written whole, even on a full disk or when the process is killed."""

import errno
import json
import time
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import TypeVar

import msgspec

from vllm_conformance.errors import ConformanceError

Content = TypeVar("Content")


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def replace_file(path: Path, content: bytes) -> None:
    """A reader, or a run that is killed, sees the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.{time.monotonic_ns()}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_json(path: Path, kind: type[Content]) -> Content:
    try:
        return msgspec.convert(json.loads(path.read_bytes()), kind)
    except OSError as error:
        raise ConformanceError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ConformanceError(f"{path} is damaged ({error}).") from error


def append_line(path: Path, line: str | Iterable[str]) -> None:
    """All of it or, on a full disk, none: a part would spoil the line after it. A long one may come in pieces."""
    with path.open("ab", buffering=0) as file:
        end = file.tell()
        try:
            for piece in [line + "\n"] if isinstance(line, str) else chain(line, "\n"):
                content = piece.encode("ascii")
                while content:
                    content = content[file.write(content) :]
        except BaseException:
            file.truncate(end)
            raise
