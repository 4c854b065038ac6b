"""A YAML file as JSON types, with the line and the spelling of each value."""

import functools
import json
import operator
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml.error import MarkedYAMLError, YAMLWarning
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from vllm_conformance.errors import ConformanceError
from vllm_conformance.yaml_document.dialect import TAG, new_parser
from vllm_conformance.yaml_document.limits import TOO_DEEP, require_within_limits

Location = tuple[str | int, ...]


class Document:
    """A parsed file that knows the line and the spelling of each value. An empty one has the content None."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: dict[Location, int] = {}
        self.nodes: dict[Location, Node] = {}
        self.text = text = read_text(path)
        try:
            with warnings.catch_warnings(action="ignore", category=YAMLWarning):  # It frowns on `1e-3`.
                self.content = self._parse(text)
        except MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            start = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
            context = f" ({error.context}{start})" if error.context else ""
            raise ConformanceError(
                f"{path}, line {line}: not valid YAML: {error.problem}{context}{_hint(text, line)}"
            ) from error
        except ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise ConformanceError(f"{path}, line {line}: remove the character U+{error.character:04X}") from error
        except RecursionError as error:
            raise ConformanceError(f"{path}: {TOO_DEEP}.") from error

    def __getitem__(self, location: Location) -> Any:
        return functools.reduce(operator.getitem, location, self.content)

    def __setitem__(self, location: Location, value: Any) -> None:
        if location:
            self[location[:-1]][location[-1]] = value
        else:
            self.content = value

    def walk(self, location: Location = ()) -> Iterator[tuple[Location, Any]]:
        """The value there, and every value inside it."""
        yield location, (value := self[location])
        if isinstance(value, dict | list):
            for key in value if isinstance(value, dict) else range(len(value)):
                yield from self.walk((*location, key))

    def bare(self, location: Location) -> str | None:
        """The spelling of a scalar that has no quotes."""
        node = self.nodes.get(location)
        return node.value if isinstance(node, ScalarNode) and not node.style else None

    def error(self, location: Location, problem: str) -> ConformanceError:
        line = self.lines.get(location) or self.lines.get(location[:-1], 1)
        return ConformanceError(": ".join(filter(None, [f"{self.path}, line {line}", dotted(location), problem])))

    def require_distinct(self, location: Location) -> None:
        """For a mapping whose keys are names that match in any letter case."""
        seen: dict[str, str] = {}
        for name in self[location]:
            if (twin := seen.setdefault(name.strip().lower(), name)) != name:
                raise self.error((*location, name), f"differs from {twin} only in letter case or spaces")

    def _parse(self, text: str) -> Any:
        yaml = new_parser()
        if (root := yaml.compose(text.replace("\x85", "\n"))) is None:
            return None
        require_within_limits(root, self.path)
        for location, node in self._index(root, (), root):
            if isinstance(node, MappingNode):
                node.tag = TAG + "map"
                self._keys_as_text(node, location)
            elif isinstance(node, SequenceNode):
                node.tag = TAG + "seq"
            elif node.tag in (TAG + "timestamp", TAG + "merge"):
                node.tag = TAG + "str"
            else:
                try:
                    json.dumps(yaml.constructor.construct_object(node))
                except (ValueError, LookupError, TypeError) as error:
                    raise self.error(location, f"cannot read {node.value!r}; put it in quotes") from error
        content = yaml.constructor.construct_document(root)
        self.nodes = dict(self._index(root, (), root))  # Merged keys are in their places now.
        return json.loads(json.dumps(content))  # What an alias shares is then apart.

    def _index(self, node: Node, location: Location, key: Node) -> Iterator[tuple[Location, Node]]:
        """Every value, with its line noted: that of its key, if it has one."""
        self.lines[location] = key.start_mark.line + 1
        yield location, node
        if isinstance(node, MappingNode):
            for name, value in node.value:
                yield from self._index(value, (*location, name.value), name)
        elif isinstance(node, SequenceNode):
            for index, item in enumerate(node.value):
                yield from self._index(item, (*location, index), item)

    def _keys_as_text(self, mapping: MappingNode, location: Location) -> None:
        """The library would let a duplicate through beside a merge."""
        seen: dict[str, int] = {}
        for nth, (key, value) in enumerate(mapping.value):
            if not isinstance(key, ScalarNode):
                raise self.error(location, "a key must be plain text")
            line = self.lines[*location, key.value] = key.start_mark.line + 1
            if key.value in seen:
                raise self.error((*location, key.value), f"duplicate key, first given on line {seen[key.value]}")
            seen[key.value] = line
            if key.tag != TAG + "merge":
                # A new node, since an alias may use this one as a value.
                mapping.value[nth] = ScalarNode(TAG + "str", key.value, key.start_mark, key.end_mark), value


def dotted(location: Location) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).removeprefix(".")


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConformanceError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConformanceError(f"{path}, line {line}: not UTF-8 or UTF-16 text. Save the file as UTF-8.") from error


def _hint(text: str, line: int) -> str:
    nearby = "".join(text.splitlines()[max(0, line - 2) : line])
    if "```" in nearby:
        return ". Remove the Markdown fences around it."
    return ". Replace tabs and no-break spaces with plain spaces." if re.search("[\t\xa0]", nearby) else ""
