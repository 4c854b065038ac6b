"""Small pieces of English."""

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
