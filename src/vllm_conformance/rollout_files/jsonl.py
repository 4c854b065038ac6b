"""Streams a JSONL file. Each line says by its keys whose format it has."""

import io
import json
from collections.abc import Iterator
from typing import IO, Any

import msgspec

from vllm_conformance.rollout_files import nemo_rl, own, prime_rl
from vllm_conformance.rollout_files.fields import Place, UnreadableError, or_damage
from vllm_conformance.rollout_files.refusals import for_text_only
from vllm_conformance.rollout_files.rollout import Damage, Found, Rollout

LONGEST_LINE = 2**27
"""In characters."""
_LONGEST_SKIPPED = 8 * LONGEST_LINE
_READERS = {
    "prompt_token_ids": own.read_line,
    "traces": prime_rl.read_traces,
    "nodes": prime_rl.read_traces,
    "inference_logprobs": prime_rl.read_token_export,
    "generation_logprobs": nemo_rl.read_step_log,
    "input_lengths": nemo_rl.read_step_log,
    "token_ids": own.read_line,
}


def read_lines(file: io.BufferedReader, name: str) -> Iterator[Found]:
    # Windows PowerShell writes UTF-16. A bad byte of UTF-8 is kept, so that it spoils only its own line.
    is_utf16 = file.peek(4).startswith((b"\xff\xfe{\x00", b"\xfe\xff\x00{"))
    encoding, errors = ("utf-16", "replace") if is_utf16 else ("utf-8", "surrogateescape")
    with io.TextIOWrapper(file, encoding, errors, newline="\n") as text:
        for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE + 1), ""), 1):
            if len(line) > LONGEST_LINE and not line.endswith("\n"):
                too_long = f"longer than the limit of {LONGEST_LINE >> 20} MiB"
                if not _skip_rest_of_line(text):
                    raise UnreadableError(f"line {number} is far {too_long}")
                yield Damage(name, number, f"it is {too_long}")
            elif content := line.lstrip("\ufeff").strip():
                yield from or_damage(_read_line, content, Place(name, number))


def _skip_rest_of_line(text: IO[str], piece: int = 2**20) -> bool:
    pieces = (text.readline(piece) for _ in range(_LONGEST_SKIPPED // piece))
    return any(not each or each.endswith("\n") for each in pieces)


def _read_line(line: str, place: Place) -> Iterator[Rollout]:
    if not isinstance(record := _parsed(line), dict):
        raise UnreadableError("it is not a JSON object. The file needs one object on each line")
    if not (read := next((read for key, read in _READERS.items() if key in record), None)):
        raise UnreadableError(for_text_only(record))
    return read(record, place)


def _parsed(line: str) -> Any:
    try:
        try:
            return msgspec.json.decode(line)
        except msgspec.DecodeError:  # Python writes NaN and -Infinity, which only its own, slower parser reads.
            return json.loads(line)
    except UnicodeEncodeError as error:
        raise UnreadableError("it is not UTF-8 text") from error
    except json.JSONDecodeError as error:
        if "}\r{" in line:
            raise UnreadableError("it has records that only CR separates. Save the file with LF or CRLF") from error
        if line == "[":
            raise UnreadableError("it begins a JSON array. The file needs one object on each line") from error
        if line.startswith("{") and not line.endswith("}"):
            raise UnreadableError("it is cut short. The file needs one whole JSON object on each line") from error
        raise UnreadableError(f"it is not JSON ({error.msg.lower()} at column {error.colno})") from error
    except RecursionError as error:
        raise UnreadableError("it is nested too deeply") from error
    except ValueError as error:
        raise UnreadableError("it has a number with too many digits") from error
