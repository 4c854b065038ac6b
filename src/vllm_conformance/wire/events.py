"""Splits server-sent events. Lines end at CR and LF only: JSON may hold U+2028 and U+0085 raw."""

import re
from dataclasses import dataclass

_LINE_END = re.compile(r"\r\n?")
_USUAL_START = "data: "
_BOM = "\ufeff"


@dataclass(frozen=True)
class Events:
    data: list[str]
    """Of each whole event that has any."""
    leftover: str
    """What follows the last blank line, comments aside. A client that keeps to the standard drops it."""


def split_events(body: str) -> Events:
    body = body.removeprefix(_BOM)
    *blocks, rest = (_LINE_END.sub("\n", body) if "\r" in body else body).split("\n\n")
    events: list[str] = []
    for block in blocks:
        if block.startswith(_USUAL_START) and "\n" not in block:
            events.append(block[len(_USUAL_START) :])
            continue
        fields = [line.partition(":") for line in block.split("\n")]
        if data := [value.removeprefix(" ") for name, _, value in fields if name == "data"]:
            events.append("\n".join(data))
    *lines, unfinished = rest.split("\n")
    pending = [line for line in lines if not line.startswith(":")]
    return Events(events, "\n".join(filter(None, [*pending, unfinished])))
