"""Decodes server-sent events. Lines end at CR and LF only: JSON may hold U+2028 and U+0085 raw."""

import re
from dataclasses import dataclass

_LINE_END = re.compile(rb"\r\n|\r|\n")
_BOM = b"\xef\xbb\xbf"


@dataclass(frozen=True)
class Events:
    data: list[bytes]
    """Of each whole event that has any."""
    leftover: bytes
    """What follows the last blank line, comments aside. A client that keeps to the standard drops it."""


def decode_events(body: bytes) -> Events:
    *lines, unfinished = _LINE_END.split(body.removeprefix(_BOM))
    events: list[bytes] = []
    pending: list[bytes] = []
    for line in lines:
        if line:
            pending += [] if line.startswith(b":") else [line]
            continue
        fields = [each.partition(b":") for each in pending]
        if data := [value.removeprefix(b" ") for name, _, value in fields if name == b"data"]:
            events.append(b"\n".join(data))
        pending = []
    return Events(events, b"\n".join(filter(None, [*pending, unfinished])))
