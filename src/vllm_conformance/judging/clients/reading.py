"""Reads a reply as a client does."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vllm_conformance.judging.clients.contract import Read
from vllm_conformance.judging.clients.fits import fits
from vllm_conformance.wire.completion import Reply

_SHOWN_CHARACTERS = 80


@dataclass(frozen=True)
class _Found:
    value: Any
    indexes: tuple[int, ...] = ()
    missing: str | None = None


def misreadings(read: Read, reply: Reply) -> list[str | None]:
    """For each value of the field, what is wrong with it, if anything. An empty list holds no value."""
    found = _walk(reply.document, _steps(read.field), "", ())
    return [each.missing or _wrong(read, each, reply) for each in found]


def assumption(read: Read) -> str:
    demands = [
        f"fits {json.dumps(read.fits)}" if read.fits else None,
        read.one_per and f"has one item for each {read.one_per.replace('_', ' ')}",
        read.names_token and f"is {read.names_token.replace('{}', 'N')} for token N",
    ]
    return f"{read.field} {' and '.join(filter(None, demands)) or 'is there'}"


def _steps(field: str) -> list[str]:
    return field.replace("[]", ".[]").strip(".").split(".")


def _walk(value: Any, steps: list[str], place: str, indexes: tuple[int, ...]) -> Iterator[_Found]:
    if not steps:
        yield _Found(value, indexes)
        return
    step, *rest = steps
    if not isinstance(value, list if step == "[]" else dict):
        yield _Found(None, missing=f"{place or 'the body'} is {_shown(value)}")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _walk(item, rest, f"{place}[]", (*indexes, index))
    elif step in value:
        yield from _walk(value[step], rest, f"{place}.{step}".lstrip("."), indexes)
    else:
        yield _Found(None, missing=f"`{step}` is missing; {place or 'the body'} has {_clipped(', '.join(value))}")


def _wrong(read: Read, found: _Found, reply: Reply) -> str | None:
    value = found.value
    holds = fits(read.fits, value) if read.fits else value is not None
    if read.one_per and holds and isinstance(value, list) and len(value) != (due := _count(read, found, reply)):
        return f"it has {len(value)} for {due}"
    if read.one_per:
        holds &= isinstance(value, list)
    if read.names_token:
        ids = _token_ids(found, reply)[found.indexes[1] :][:1]
        # A lone {} stands for the id itself, not for its digits.
        holds &= [value] == [
            each if read.names_token == "{}" else read.names_token.replace("{}", str(each)) for each in ids
        ]
    return None if holds else f"it is {_shown(value)}"


def _count(read: Read, found: _Found, reply: Reply) -> int:
    if read.one_per == "token":
        return len(_token_ids(found, reply))
    prompt: Any = reply.request.prompt
    prompts = prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], list | str) else [prompt]
    samples: int = reply.request.params.get("n") or 1
    if read.one_per == "sample":
        return len(prompts) * samples
    own = prompts[min(found.indexes[0] // samples, len(prompts) - 1) if found.indexes else 0]
    return len(own if own and isinstance(own, list) else reply.echoed_prompt or ())


def _token_ids(found: _Found, reply: Reply) -> list[Any]:
    ids = reply.document["choices"][found.indexes[0]].get("token_ids")
    return ids if isinstance(ids, list) else []


def _shown(value: Any) -> str:
    return _clipped(json.dumps(value))


def _clipped(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."
