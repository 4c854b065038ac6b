"""The file of `--prompts`: every line is checked, and at most `MOST_LINES` are kept."""

import io
import json
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, Self

from vllm_conformance.errors import ConformanceError
from vllm_conformance.strategies.tokens import prose

MOST_LINES = 1000
MOST_BYTES = 256 * 2**20
PROMPT_KEYS = {
    "token_ids": "A list of ids, sent to `/inference/v1/generate`.",
    "prompt": "Text or ids, sent to `/v1/completions`. A list of messages here counts as `messages`.",
    "messages": "A conversation without images, sent to `/v1/chat/completions`.",
}
"""A line has exactly one of these."""
CHAT_KEYS = ("tools", "chat_template_kwargs")
"""What a line with `messages` may have beside them."""
HIDDEN_GRAMMAR = "masks the logits with a grammar, under which replies cannot be judged"

_HIGHEST_ID = 2**31 - 1
_MOST_EXPLAINED, _MOST_LISTED, _MOST_IGNORED = 10, 30, 20
_TOO_LARGE = f"is larger than {MOST_BYTES // 2**20} MiB. Take a sample: shuf -n {MOST_LINES} FILE > sample.jsonl"


@dataclass(frozen=True, order=True)
class Line:
    number: int
    content: bytes
    """As JSON, since a list of ids takes five times the room."""

    @property
    def fields(self) -> dict[str, Any]:
        """One of `token_ids`, `prompt` and `messages`, the last perhaps with `CHAT_KEYS`."""
        fields: dict[str, Any] = json.loads(self.content)
        return fields


@dataclass
class Prompts:
    name: str
    lines: list[Line] = field(default_factory=list)
    total: int = 0
    """Of the file's prompts, of which `lines` may be a sample."""
    ignored_keys: set[str] = field(default_factory=set)

    @classmethod
    def built_in(cls) -> Self:
        """For `--sampling` alone."""
        chats = ({"messages": [{"role": "user", "content": text}]} for text in prose())
        return cls(
            "the built-in prompts", [Line(nth, _encoded(each)) for nth, each in enumerate(chats, 1)], len(prose())
        )

    @classmethod
    def read(cls, path: Path, seed: int) -> Self:
        prompts, draws = cls(str(path)), random.Random(seed)
        bad: list[int] = []
        reasons: list[str] = []
        for number, text in _numbered(path):
            try:
                prompts._add(number, _object_in(text), draws)
            except ValueError as error:
                bad.append(number)
                if len(bad) <= _MOST_EXPLAINED:
                    reasons.append(f"{path}, line {number}: {error}.")
                elif not prompts.total and len(bad) > MOST_LINES:
                    raise ConformanceError("\n".join([*reasons, "It does not look like JSON Lines."])) from None
        if others := bad[_MOST_EXPLAINED:]:
            reasons.append(f"Also bad: {line_numbers(others)}.")
        if reasons or not prompts.total:
            raise ConformanceError("\n".join(reasons) or f"{path} has no prompts.")
        prompts.lines.sort()
        return prompts

    def _add(self, number: int, row: dict[str, Any], draws: random.Random) -> None:
        """Each prompt so far has the same chance of being among `lines`."""
        line = Line(number, _encoded(fields := _prompt_in(row)))
        if len(self.ignored_keys) < _MOST_IGNORED:
            self.ignored_keys |= row.keys() - {*fields, *PROMPT_KEYS}
        self.total += 1
        if len(self.lines) < MOST_LINES:
            self.lines.append(line)
        elif (place := draws.randrange(self.total)) < MOST_LINES:
            self.lines[place] = line


def line_numbers(numbers: Iterable[int]) -> str:
    ordered = sorted(numbers)
    more = f" and {len(ordered) - _MOST_LISTED} more" if len(ordered) > _MOST_LISTED else ""
    return f"line{'s' * (len(ordered) > 1)} {', '.join(map(str, ordered[:_MOST_LISTED]))}{more}"


def _numbered(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank. A pipe has no size, so what is read is counted too."""
    left = MOST_BYTES
    try:
        with path.open("rb") as raw:
            if path.stat().st_size > MOST_BYTES:
                raise ConformanceError(f"{path} {_TOO_LARGE}")
            file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), errors="surrogateescape")
            for number in count(1):
                if not (text := file.readline(left + 1)):
                    return
                if (left := left - len(text)) < 0:
                    raise ConformanceError(f"{path} {_TOO_LARGE}")
                if text := text.removeprefix("\ufeff").strip():  # Each of several joined files may have its own mark.
                    yield number, text
    except OSError as error:
        raise ConformanceError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise ConformanceError(f"{path} is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from error


def _object_in(text: str) -> dict[str, Any]:
    """A null counts as absent, since that is how a dataset's export fills its unused columns."""
    try:
        row = json.loads(text)
    except json.JSONDecodeError as error:
        row = [] if text == "[" else error
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if isinstance(row, json.JSONDecodeError):
        raise ValueError(f"it is not JSON ({row.msg.removesuffix(' at')} at column {row.colno})")
    if not isinstance(row, dict):
        advice = ". For a file that is one JSON list, use jq -c '.[]'" * isinstance(row, list)
        raise ValueError(f'a line is one object, such as {{"prompt": "..."}}{advice}')
    return {name: value for name, value in row.items() if value is not None}


def _prompt_in(row: dict[str, Any]) -> dict[str, Any]:
    given = [name for name in (*PROMPT_KEYS, "prompt_token_ids") if name in row]
    if len(given) > 1:
        raise ValueError(f"it has {' and '.join(given)}; keep the one that is the prompt")
    if not set(given) & set(PROMPT_KEYS):
        found = ", ".join(json.dumps(name[:40]) for name in list(row)[:8]) or "nothing"
        raise ValueError(f"it needs token_ids, prompt or messages, and has {found}")
    key, value = given[0], row[given[0]]
    if not isinstance(value, str | list):
        raise ValueError(f"{key} is {_shown(value)}, not {'text' if key == 'prompt' else 'a list'}")
    if not value:
        raise ValueError(f"{key} is empty")
    if key == "prompt" and isinstance(value, str):
        return {key: value}
    # Trainers' datasets have a conversation as `prompt`.
    if key == "messages" or (key == "prompt" and isinstance(value[0], dict)):
        return _chat(value, {name: row[name] for name in CHAT_KEYS if name in row})
    if isinstance(value, str):
        raise ValueError(f"{key} is text, not a list")
    if set(map(type, value)) != {int} or min(value) < 0 or max(value) > _HIGHEST_ID:
        odd = next(each for each in value if type(each) is not int or not 0 <= each <= _HIGHEST_ID)
        raise ValueError(f"{key} holds {_shown(odd)}, which is no token id")
    return {key: value}


def _chat(messages: str | list[Any], others: dict[str, Any]) -> dict[str, Any]:
    if isinstance(messages, str):
        raise ValueError("messages is text, not a list")
    for nth, message in enumerate(messages, 1):
        if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
            raise ValueError(f"message {nth} is not an object with a role")
        content = message.get("content")
        if content is None and message["role"] != "assistant":
            raise ValueError(f"message {nth} has no content")
        if not (
            content is None or isinstance(content, str) or (isinstance(content, list) and all(map(_is_text, content)))
        ):
            raise ValueError(f"the content of message {nth} is not text. Images and other media cannot be judged")
    for name, kind in zip(CHAT_KEYS, (list, dict), strict=True):
        if not isinstance(others.get(name, kind()), kind):
            raise ValueError(f"{name} is {_shown(others[name])}, not {'a list' if kind is list else 'an object'}")
    if has_a_strict_tool(others.get("tools", ())):
        raise ValueError(f"a strict tool {HIDDEN_GRAMMAR}")
    return {"messages": messages} | {name: value for name, value in others.items() if value}


def has_a_strict_tool(tools: Iterable[Any]) -> bool:
    functions = (tool.get("function") for tool in tools if isinstance(tool, dict))
    return any(isinstance(function, dict) and function.get("strict") for function in functions)


def _is_text(part: Any) -> bool:
    return isinstance(part, str) or (isinstance(part, dict) and part.get("type") == "text")


def _encoded(fields: dict[str, Any]) -> bytes:
    try:
        return json.dumps(fields, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
    except UnicodeError:
        raise ValueError("it is not UTF-8 text. Save the file as UTF-8") from None
    except ValueError:
        raise ValueError("it holds NaN or an infinity, which cannot be sent") from None


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 40 else f"{text[:37]}..."
