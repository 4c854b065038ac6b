"""`$from` and `$join`, with which a call's body takes parts of earlier replies."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Self

from vllm_conformance.yaml_document import Document, Location
from vllm_conformance.yaml_file import did_you_mean

FROM, JOIN = "$from", "$join"

_STEP = re.compile(r"\.([^.\[\]]+)|\[(-?[0-9]{1,9})\]")
_REFERENCE = re.compile(rf"([\w-]+)((?:{_STEP.pattern})+)")
_EXAMPLE = f'{{{FROM}: "turn1.choices[0].token_ids"}}'


@dataclass(frozen=True)
class Reference:
    call: str
    field: str
    """As written, such as `choices[0].token_ids`."""

    @classmethod
    def parse(cls, text: Any) -> Self | None:
        found = _REFERENCE.fullmatch(text) if isinstance(text, str) else None
        return cls(found[1], found[2][1:]) if found and found[2].startswith(".") else None

    @property
    def as_read(self) -> str:
        return re.sub(r"\[-?[0-9]+\]", "[]", self.field)

    def is_part_of(self, read: str) -> bool:
        """Whether a read of that field shows that this one is there."""
        return read == self.as_read or read.startswith((f"{self.as_read}.", f"{self.as_read}["))

    def value(self, earlier: Mapping[str, Any], may_be_null: bool) -> Any:
        value = earlier[self.call]
        for key, index in _STEP.findall(f".{self.field}"):
            if not isinstance(value, dict if key else list):
                raise UnusableError(self, "it is missing")
            try:
                value = value[key or int(index)]
            except LookupError:
                raise UnusableError(self, "it is missing") from None
        if value is None and not may_be_null:
            raise UnusableError(self, "it is null")
        try:
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
        except ValueError:
            raise UnusableError(self, "it holds a number or a character that JSON cannot carry") from None
        return value


class UnusableError(Exception):
    """An earlier reply does not hold what a call takes from it."""

    def __init__(self, reference: Reference, observed: str) -> None:
        self.reference, self.observed = reference, observed
        self.assumption = f"{reference.field} of {reference.call} can be sent on"


def reference_of(value: Any) -> Reference | None:
    return Reference.parse(value[FROM]) if isinstance(value, dict) and value.keys() == {FROM} else None


def is_join(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {JOIN} and isinstance(value[JOIN], list)


def references_in(value: Any) -> Iterator[Reference]:
    if reference := reference_of(value):
        yield reference
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from references_in(member)


def joined(parts: list[Any]) -> str | list[Any]:
    if all(isinstance(part, str) for part in parts):
        return "".join(parts)
    return [item for part in parts for item in (part if isinstance(part, list) else [part])]


def check_references(document: Document, nth: int) -> None:
    """Refuses what, in the call of that number, could never be filled in."""
    calls, body = document.content["calls"], ("calls", nth, "body")
    names = [call.get("name") for call in calls]
    if names[nth] and names[nth] in names[:nth]:
        raise document.error(("calls", nth, "name"), f"an earlier call is also named {names[nth]}.")
    for location, value in document.walk(body) if "body" in calls[nth] else ():
        key = location[-1]
        if key in (FROM, JOIN) and (len(document[location[:-1]]) > 1 or location[:-1] == body):
            raise document.error(location, f"it must be the only key in the value of a field, as in {_EXAMPLE}.")
        if key == FROM:
            _check_source(document, location, nth)
        elif key == JOIN:
            if not (isinstance(value, list) and value and None not in value):
                raise document.error(location, "it takes a list of parts, none of them null.")
        elif str(key).startswith("$") and (meant := get_close_matches(str(key).lower(), (FROM, JOIN), 1, 0.8)):
            raise document.error(location, f"it would be sent as it stands. Did you mean {meant[0]}?")
        elif (text := _meant_as_reference(value)) and text.call in names:
            raise document.error(location, f'it would be sent as text. Write {{{FROM}: "{text.call}.{text.field}"}}.')


def _meant_as_reference(value: Any) -> Reference | None:
    return Reference.parse(value[1:].strip("{}")) if isinstance(value, str) and value.startswith("$") else None


def _check_source(document: Document, location: Location, nth: int) -> None:
    if (reference := Reference.parse(document[location])) is None:
        raise document.error(
            location, f"it takes a call's name and a field, with a number in each [], as in {_EXAMPLE}."
        )
    calls = document.content["calls"]
    places = {call["name"]: place for place, call in reversed(list(enumerate(calls))) if "name" in call}
    if reference.call not in places:
        meant = did_you_mean(reference.call, places)
        advice = f"Did you mean {meant}?" if meant else f"Give an earlier call `name: {reference.call}`."
        raise document.error(location, f"no call is named {reference.call}. {advice}")
    if (place := places[reference.call]) >= nth:
        which = "this very call" if place == nth else "a later call"
        raise document.error(location, f"{reference.call} is {which}, and only an earlier one has a reply by then.")
    fields = [read["field"] for read in calls[place].get("reads", ())]
    if not any(map(reference.is_part_of, fields)):
        meant = did_you_mean(reference.as_read, fields)
        raise document.error(
            location,
            f"{reference.call} has no field {reference.as_read} among its `reads`. "
            + (f"Did you mean {meant}? If not, add" if meant else "Add")
            + " it there, to say what its absence does to the client.",
        )
