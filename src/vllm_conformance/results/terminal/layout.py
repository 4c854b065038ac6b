"""Text into lines of a given width. Outside text is never at the start of a line, where scripts look for labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size

from vllm_conformance.results.text import for_a_log, printable

INDENT = "  "
_LABEL = 10
_WORD = re.compile(r"(?:`[^`]*`|(?<!\w)'[/~.][^']*'|\S)+")
"""Code in backticks and a quoted path stay in one piece, so that they can be pasted."""
_ENDS_IN_A_COMMAND = re.compile(r"(.*?)`((?:vllm-conformance|vllm|curl|pip|pytest) [^`]*)`\.?")


@dataclass(frozen=True)
class Room:
    """The defaults are for a log, and the most that a terminal gets."""

    width: int = 120
    height: int = 39

    def wrap(self, lead: str, text: str, most: int | None = None, hanging: int | None = None) -> list[str]:
        """`lead` is ours. After `most` lines the rest is cut off."""
        indent = " " * (len(lead) if hanging is None else hanging)
        lines = [lead]
        for nth, word in enumerate(_WORD.findall(for_a_log(text))):
            if nth == 0 or cell_len(lines[-1]) + 1 + cell_len(word) <= self.width:
                lines[-1] += " " * (nth > 0) + word
            else:
                lines.append(for_a_log(indent + word))
        if most is not None:
            lines[most - 1 :] = [" ".join([line, *map(str.lstrip, lines[most:])]) for line in lines[most - 1 : most]]
            lines = list(map(self.clip, lines))
        return [line.rstrip() for line in lines]

    def clip(self, line: str) -> str:
        if cell_len(line) <= self.width:
            return line
        kept = set_cell_size(line, self.width - 3)
        whole_words = kept.rpartition(" ")[0]
        return (whole_words if len(whole_words) > 0.7 * len(kept) else kept).rstrip(" ,;:.") + "..."

    def labelled(self, label: str, text: str, most: int | None = None) -> list[str]:
        return self.wrap((f"{label}: " if label else "").ljust(_LABEL), text, most)

    def headed(self, heading: str, text: str, most: int | None = None) -> list[str]:
        return self.wrap(f"{heading}: ", text, most, len(heading) - len(heading.lstrip()) + len(INDENT))

    def item(self, text: str, most: int | None = None) -> list[str]:
        return self.wrap(f"{INDENT}- ", text, most)

    def item_ending_in(self, text: str, ending: str) -> list[str]:
        """One line, in which the text gives way to the ending. If little would be left of it, the ending goes below."""
        ending = for_a_log(ending)
        if (left := self.width - cell_len(ending) - 1) < min(0.6 * self.width, cell_len(text) + 2 * len(INDENT)):
            return [*self.item(text, 1), *self.wrap(2 * INDENT, ending, 2)]
        return [f"{Room(left).item(text, 1)[0]} {ending}".rstrip()]

    def step(self, text: str) -> list[str]:
        """A command at its end gets a line of its own, however long."""
        if not (found := _ENDS_IN_A_COMMAND.fullmatch(printable(text))):
            return self.item(text)
        return [*self.item(found[1]), for_a_log(f"{3 * INDENT}{found[2]}")]

    def listing(self, heading: str, names: Sequence[str], most: int) -> list[str]:
        """As many as fit in `most` lines, and at least one. The rest are counted."""
        lines: list[str] = []
        for shown in range(len(names), 0, -1):
            rest = f" and {len(names) - shown} more" * (shown < len(names))
            if len(lines := self.headed(heading, ", ".join(names[:shown]) + rest)) <= most:
                break
        return lines


def paragraphs(*blocks: Sequence[str]) -> list[str]:
    """With an empty line between those that have any."""
    return [line for block in blocks if block for line in ("", *block)][1:]
