"""Splits server-sent events. Lines end at CR and LF only: JSON may hold U+2028 and U+0085 raw."""

import re
from dataclasses import dataclass

_LINE_END = re.compile(r"\r\n|\r|\n")
_BOM = "\ufeff"


@dataclass(frozen=True)
class Events:
    data: list[str]
    """Of each whole event that has any."""
    leftover: str
    """What follows the last blank line, comments aside. A client that keeps to the standard drops it."""


def split_events(body: str) -> Events:
    *lines, unfinished = _LINE_END.split(body.removeprefix(_BOM))
    events: list[str] = []
    pending: list[str] = []
    for line in lines:
        if line:
            pending += [] if line.startswith(":") else [line]
            continue
        fields = [each.partition(":") for each in pending]
        if data := [value.removeprefix(" ") for name, _, value in fields if name == "data"]:
            events.append("\n".join(data))
        pending = []
    return Events(events, "\n".join(filter(None, [*pending, unfinished])))
