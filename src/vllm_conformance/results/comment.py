"""Markdown that GitHub takes as one comment, and in which text from outside does nothing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_conformance.results.outline import CODE
from vllm_conformance.results.text import printable

_LONGEST_COMMENT = 60_000  # GitHub takes 65,536 characters.
_LONGEST_TEXT = 400

_WORD = re.compile(r"(?:`[^`]+`|\[[^][`]*\]|\{[^{}`]*\}|[^ ])+")
_PUNCTUATED = re.compile(r"""([("']*)((?:\w\([^()]*\)|.)*?)((?:'s)?[)"',.:;?!]*)""")
_PLAIN = re.compile(r"[a-z\d]+(?:[-'/][a-z\d]+)*|-?\d+(?:[.,]\d+)*(?:e-?\d+|%)?|[·→]|", re.IGNORECASE | re.ASCII)
_LINKED = re.compile(r"[a-z]-\d|\b[\da-f]{7,}\b|^GHSA-|www$", re.IGNORECASE)
"""GitHub also links words such as GH-12, a ticket's key or a commit's hash."""
_NUMBERED = re.compile(r"\d+[.)]")


@dataclass(frozen=True)
class Bullets:
    heading: str
    items: Sequence[str]
    folded: bool = False
    """Its heading then stands in HTML, so it may hold only our own words."""

    def within(self, room: int) -> str:
        lines: list[str] = []
        for item in self.items:
            if (room := room - len(item) - 3) < 0:
                lines.append(f"- and {len(self.items) - len(lines)} more in the HTML report")
                break
            lines.append(f"- {item}")
        body = "\n".join(lines)
        if body and self.folded:
            return f"<details><summary>{self.heading}</summary>\n\n{body}\n\n</details>"
        return body and f"{self.heading}\n\n{body}".lstrip()


Block = str | Bullets


def comment(blocks: Sequence[Block]) -> str:
    """Every list is cut to the same length, until the whole fits."""
    room = 8000
    while True:
        shown = (each if isinstance(each, str) else each.within(room) for each in blocks)
        whole = "\n\n".join(filter(None, shown)) + "\n"
        if len(whole) < _LONGEST_COMMENT or not room:
            return whole
        room = room * 3 // 4


def code(value: object, longest: int = _LONGEST_TEXT) -> str:
    """A code span is the one place where GitHub makes no mention, link or emoji: backslashes do not stop those."""
    # Renderers limit the length of a fence, so long runs of backticks are spelled out.
    shown = re.sub("`{8,}", lambda run: r"\x60" * len(run[0]), printable(str(value)[: longest + 1]))
    shown = shown if len(shown) <= longest else f"{shown[: longest - 1]}…"
    if "`" not in shown:
        return f"`{shown or ' '}`"
    fence = "`" * (1 + max(map(len, re.findall("`+", shown))))
    return f"{fence} {shown} {fence}"


def prose(words: str, longest: int = 1000) -> str:
    """The same words, in which backticks mark code. Any that is not plainly harmless becomes code too."""
    shown: list[str] = []
    room = longest
    for word in _WORD.findall(printable(words[: 2 * longest])):
        if room <= 0:
            return " ".join([*shown, "…"])
        starts_a_list = not shown and _NUMBERED.fullmatch(word)
        shown.append(code(word) if starts_a_list else _inert(word, longest))
        room -= len(shown[-1]) + 1
    return " ".join(shown)


def _inert(word: str, longest: int) -> str:
    parts = _PUNCTUATED.fullmatch(word)
    assert parts
    before, core, after = parts.groups()
    if marked := CODE.fullmatch(core):
        return before + code(marked[1], longest) + after
    if _PLAIN.fullmatch(core) and not _LINKED.search(core):
        return word
    return before + code(core, longest) + after
