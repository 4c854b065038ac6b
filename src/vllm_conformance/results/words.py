"""Small pieces of English."""

import re
from collections.abc import Iterable


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(names: Iterable[str], most: int = 3) -> str:
    """As in "a, b and c", or "a, b, c and 2 others"."""
    shown = list(dict.fromkeys(names))
    if len(shown) > most + 1:
        shown = [*shown[:most], f"{len(shown) - most} others"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def as_a_sentence(words: str) -> str:
    return f"{words[:1].upper()}{words[1:].removesuffix('.')}."


def first_sentence(text: str) -> str:
    """Fit to stand inside another: with no full stop, and no capital unless it begins with a name."""
    first = re.split(r"(?<=\.)\s+(?=[A-Z])", text.strip())[0].removesuffix(".")
    return re.sub(r"^[A-Z](?=[a-z]*[ ,:]|[a-z]*$)", lambda letter: letter[0].lower(), first)


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1].rstrip()}…"
