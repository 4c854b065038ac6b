"""How deep a YAML file may be, and how much its aliases may repeat."""

from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from vllm_conformance.errors import ConformanceError

MOST_LEVELS = 64
MOST_REPEATED_VALUES = 100_000
MOST_REPEATED_CHARACTERS = 10_000_000
TOO_DEEP = f"a value contains itself, or is nested more than {MOST_LEVELS} levels deep"


class _Size(NamedTuple):
    values: int
    characters: int
    levels: int


def require_within_limits(root: Node, path: Path) -> None:
    """Measures each anchor once, so that a file is refused before its aliases are expanded."""
    sizes: dict[int, _Size] = {}
    repeated_values = repeated_characters = 0

    def measure(node: Node, parent: Node, level: int) -> _Size:
        nonlocal repeated_values, repeated_characters
        size = sizes.get(id(node))
        place = f"{path}, line {parent.start_mark.line + 1}"
        if level + (size.levels if size else 0) > MOST_LEVELS:
            raise ConformanceError(f"{place}: {TOO_DEEP}.")
        if size:
            repeated_values += size.values
            repeated_characters += size.characters
            if repeated_values > MOST_REPEATED_VALUES or repeated_characters > MOST_REPEATED_CHARACTERS:
                raise ConformanceError(
                    f"{place}: its aliases repeat too much. The limit is {MOST_REPEATED_VALUES:,} values "
                    f"and {MOST_REPEATED_CHARACTERS:,} characters."
                )
            return size
        if isinstance(node, ScalarNode):
            size = _Size(1, len(node.value), 0)
        else:
            members = chain.from_iterable(node.value) if isinstance(node, MappingNode) else node.value
            inner = [measure(member, node, level + 1) for member in members]
            size = _Size(
                1 + sum(each.values for each in inner),
                sum(each.characters for each in inner),
                1 + max((each.levels for each in inner), default=0),
            )
        return sizes.setdefault(id(node), size)

    measure(root, root, 0)
