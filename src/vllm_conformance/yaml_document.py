"""A YAML file as JSON types, with the line and the spelling of each value."""

import functools
import json
import operator
import re
import string
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLWarning
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import Reader, ReaderError
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.scanner import Scanner
from ruamel.yaml.tag import Tag

from vllm_conformance.errors import ConformanceError

Location = tuple[str | int, ...]

MOST_LEVELS = 64
MOST_REPEATED_VALUES = 100_000
MOST_REPEATED_CHARACTERS = 10_000_000

PADDED_NUMBER = re.compile(r"[-+]?0[0-9][0-9_]*")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

_TAG = "tag:yaml.org,2002:"
_ANCHOR_CHARACTERS = string.ascii_letters + string.digits + "-_"
_TEXT = re.compile(r"[yYnN=]|[-+.]_.*|.*:.*")
_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
_TAB_TO_KEEP = re.compile(r"(?P<kept>(?<![^\r\n]) *\t[ \t]*+(?=[^#\r\n\0])|\\\t)|\t")
_INDENT_AND_KEY = re.compile(r"^[ \xa0]*(-[ \xa0]+)*([\w.-]+:[ \xa0]+)?", re.MULTILINE)
_TOO_DEEP = f"a value contains itself, or is nested more than {MOST_LEVELS} levels deep"


class _Resolver(VersionedResolver):
    """YAML 1.1, in which `yes` and `no` are booleans. `y`, `n`, `=` and `12:30` stay text."""

    processing_version = (1, 1)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if kind is not ScalarNode or not implicit[0]:
            return tag
        if _TEXT.fullmatch(value):
            return self.DEFAULT_SCALAR_TAG
        if PADDED_NUMBER.fullmatch(value):
            return Tag(suffix=_TAG + "int")
        return Tag(suffix=_TAG + "float") if _EXPONENT.fullmatch(value) else tag


class _Constructor(SafeConstructor):
    def construct_yaml_int(self, node: Any) -> int:
        """`010` is ten: nobody counts GPUs or tokens in octal."""
        return int(node.value) if PADDED_NUMBER.fullmatch(node.value) else super().construct_yaml_int(node)


_Constructor.add_constructor(_TAG + "int", _Constructor.construct_yaml_int)


class _Reader(Reader):
    """Shows the scanner a space for a tab that does not indent, as YAML allows, and for a no-break space in front of
    a value, as a web page leaves them. Values keep both."""

    @functools.cached_property
    def _spaced(self) -> str:
        text = _INDENT_AND_KEY.sub(lambda match: match[0].replace("\xa0", " "), self.buffer)
        return _TAB_TO_KEEP.sub(lambda match: match["kept"] or " ", text)

    def peek(self, index: int = 0) -> str:
        return self._spaced[self.pointer + index]


class _Scanner(Scanner):
    """Also takes `{stop:[a]}`, with no space after the colon, and `*alias: 1`, with none before it."""

    def scan_plain(self) -> Any:
        with self._ending_between(":", "[]{}," if self.flow_level else ""):
            return super().scan_plain()

    def scan_anchor(self, TokenClass: Any) -> Any:
        with self._ending_between(_ANCHOR_CHARACTERS, ":"):
            return super().scan_anchor(TokenClass)

    @contextmanager
    def _ending_between(self, before: str, after: str) -> Iterator[None]:
        peek = self.reader.peek
        self.reader.peek = lambda at=0: " " if at and peek(at - 1) in before and peek(at) in after else peek(at)
        try:
            yield
        finally:
            del self.reader.peek


class _Yaml(YAML):
    # The resolver's holds, whatever a `%YAML` line says.
    version = None  # type: ignore[override]


class _Size(NamedTuple):
    values: int
    characters: int
    levels: int


class Document:
    """A parsed file that knows the line and the spelling of each value. An empty one has the content None."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: dict[Location, int] = {}
        self.nodes: dict[Location, Node] = {}
        self.text = text = _read_text(path)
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
            raise ConformanceError(f"{path}: {_TOO_DEEP}.") from error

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
        yaml = _Yaml(typ="safe", pure=True)
        yaml.Reader, yaml.Scanner, yaml.Resolver, yaml.Constructor = _Reader, _Scanner, _Resolver, _Constructor
        if (root := yaml.compose(text.replace("\x85", "\n"))) is None:
            return None
        self._require_within_limits(root)
        for location, node in self._index(root, (), root):
            if isinstance(node, MappingNode):
                node.tag = _TAG + "map"
                self._keys_as_text(node, location)
            elif isinstance(node, SequenceNode):
                node.tag = _TAG + "seq"
            elif node.tag in (_TAG + "timestamp", _TAG + "merge"):
                node.tag = _TAG + "str"
            else:
                try:
                    json.dumps(yaml.constructor.construct_object(node))
                except (ValueError, LookupError, TypeError) as error:
                    raise self.error(location, f"cannot read {node.value!r}; put it in quotes") from error
        content = yaml.constructor.construct_document(root)
        self.nodes = dict(self._index(root, (), root))  # Merged keys are in their places now.
        return json.loads(json.dumps(content))  # What an alias shares is then apart.

    def _require_within_limits(self, root: Node) -> None:
        """Measures each anchor once, so that a file is refused before its aliases are expanded."""
        sizes: dict[int, _Size] = {}
        repeated_values = repeated_characters = 0

        def measure(node: Node, parent: Node, level: int) -> _Size:
            nonlocal repeated_values, repeated_characters
            size = sizes.get(id(node))
            place = f"{self.path}, line {parent.start_mark.line + 1}"
            if level + (size.levels if size else 0) > MOST_LEVELS:
                raise ConformanceError(f"{place}: {_TOO_DEEP}.")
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
            if key.tag != _TAG + "merge":
                # A new node, since an alias may use this one as a value.
                mapping.value[nth] = ScalarNode(_TAG + "str", key.value, key.start_mark, key.end_mark), value


def dotted(location: Location) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).removeprefix(".")


def _read_text(path: Path) -> str:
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
