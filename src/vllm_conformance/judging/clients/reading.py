"""Reads a reply as a client does."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from vllm_conformance.judging.clients.chunks import is_stream, picked, whole
from vllm_conformance.judging.clients.contract import Call, Read
from vllm_conformance.judging.clients.fits import fits
from vllm_conformance.results.words import counted
from vllm_conformance.wire.completion import Reply

_SHOWN_CHARACTERS = 80
_ALIKE = 0.75
"""`token` and `token_id` are, but not `token_ids` and `prompt_token_ids`."""
_CHUNKS = {
    None: "",
    "every": " in every chunk",
    "with_tokens": " in every chunk with tokens",
    "first": " in the first chunk",
    "last": " in the last chunk",
}


@dataclass(frozen=True)
class Misreading:
    field: str
    observed: str
    because: str


@dataclass(frozen=True)
class _Found:
    value: Any
    indexes: tuple[int, ...] = ()
    missing: Misreading | None = None


def misreadings(read: Read, reply: Reply) -> list[str | None]:
    return [each.observed if each else None for each in read_values(read, reply)]


def read_values(read: Read, reply: Reply) -> list[Misreading | None]:
    """For each value of the field, what is wrong with it, if anything. An empty list holds no value."""
    steps = _steps(read.field)
    by_chunk = read.chunks if is_stream(reply) else None
    documents = picked(reply, by_chunk, of_choices=steps[:2] == ["choices", "[]"]) if by_chunk else [whole(reply)]
    return [
        each.missing or _wrong(read, each, document, reply)
        for document in documents
        for each in _walk(document, steps, "", ())
    ]


def is_declined(call: Call, reply: Reply) -> bool:
    """Whether the call is optional, and the server turns out not to have its route."""
    return call.optional and reply.exchange.status == 404 != call.status


def demand(read: Read) -> str:
    """What the client expects of the field. `assumption` names a breach, so its words stay as they are."""
    demands = [
        read.names_token and f"{read.names_token.replace('{}', 'N')}, where N is the token's id",
        read.one_per and f"one item for each {read.one_per.replace('_', ' ')}",
        read.fits and f"a value that fits {json.dumps(read.fits)}",
    ]
    return f"{' and '.join(each for each in demands if each) or 'a value'}{_CHUNKS[read.chunks]}"


def assumption(read: Read) -> str:
    demands = [
        f"fits {json.dumps(read.fits)}" if read.fits else None,
        read.one_per and f"has one item for each {read.one_per.replace('_', ' ')}",
        read.names_token and f"is {read.names_token.replace('{}', 'N')} for token N",
    ]
    return f"{read.field} {' and '.join(filter(None, demands)) or 'is there'}{_CHUNKS[read.chunks]}"


def _steps(field: str) -> list[str]:
    return field.replace("[]", ".[]").strip(".").split(".")


def _walk(value: Any, steps: list[str], place: str, indexes: tuple[int, ...]) -> Iterator[_Found]:
    if not steps:
        yield _Found(value, indexes)
        return
    step, *rest = steps
    if not isinstance(value, list if step == "[]" else dict):
        because = f"{named(place)} is {_shown(value)}"
        yield _Found(None, missing=Misreading(place, f"{place or 'the body'} is {_shown(value)}", because))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _walk(item, rest, f"{place}[]", (*indexes, index))
    elif step in value:
        yield from _walk(value[step], rest, f"{place}.{step}".lstrip("."), indexes)
    else:
        field = f"{place}.{step}".lstrip(".")
        observed = f"`{step}` is missing; {place or 'the body'} has {_clipped(', '.join(value))}"
        alike = "".join(f", which has `{_clipped(each)}`" for each in get_close_matches(step, value, 1, _ALIKE))
        yield _Found(None, missing=Misreading(field, observed, f"`{step}` is missing from {part_of(field)}{alike}"))


def part_of(field: str) -> str:
    """What people call the part of a reply that holds it: `logprobs` for choices[].logprobs.content[].token."""
    holders = [step for step in _steps(field) if step != "[]"][:-1]
    return next((step for step in holders if step != "choices"), "each choice" if holders else "the reply")


def named(field: str) -> str:
    names = [step for step in _steps(field) if step not in ("[]", "")]
    return f"{'an item of ' * field.endswith('[]')}`{names[-1]}` in {part_of(field)}" if names else "the reply"


def _wrong(read: Read, found: _Found, document: dict[str, Any], reply: Reply) -> Misreading | None:
    value = found.value
    holds = fits(read.fits, value) if read.fits else value is not None
    if (
        read.one_per
        and holds
        and isinstance(value, list)
        and len(value) != (due := _count(read, found, document, reply))
    ):
        items = f"{counted(len(value), 'item')} for {counted(due, read.one_per.replace('_', ' '))}"
        return Misreading(read.field, f"it has {len(value)} for {due}", f"{named(read.field)} has {items}")
    if read.one_per:
        holds &= isinstance(value, list)
    if read.names_token:
        ids = _token_ids(found, document)[found.indexes[1] :][:1]
        # A lone {} stands for the id itself, not for its digits.
        holds &= [value] == [
            each if read.names_token == "{}" else read.names_token.replace("{}", str(each)) for each in ids
        ]
    if holds:
        return None
    because = f"{named(read.field)} is {_shown(value)}"
    if read.names_token and value is not None:
        because += f", not {read.names_token.replace('{}', 'N')} for the sampled token N"
    elif read.fits and value is not None:
        because += f", which does not fit {_shown(read.fits)}"
    return Misreading(read.field, f"it is {_shown(value)}", because)


def _count(read: Read, found: _Found, document: dict[str, Any], reply: Reply) -> int:
    if read.one_per == "token":
        return len(_token_ids(found, document))
    prompt: Any = reply.request.prompt
    prompts = prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], list | str) else [prompt]
    samples: int = reply.request.params.get("n") or 1
    if read.one_per == "sample":
        return len(prompts) * samples
    own = prompts[min(found.indexes[0] // samples, len(prompts) - 1) if found.indexes else 0]
    return len(own if own and isinstance(own, list) else reply.echoed_prompt or ())


def _token_ids(found: _Found, document: dict[str, Any]) -> list[Any]:
    ids = document["choices"][found.indexes[0]].get("token_ids")
    return ids if isinstance(ids, list) else []


def _shown(value: Any) -> str:
    return _clipped(json.dumps(value))


def _clipped(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."
