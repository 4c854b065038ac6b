"""A YAML file as JSON types, with the line and the spelling of each value."""

import json
import re
import string
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLWarning
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.scanner import Scanner
from ruamel.yaml.tag import Tag

from vllm_conformance.errors import ConformanceError

Location = tuple[str | int, ...]

_TAG = "tag:yaml.org,2002:"
_ANCHOR_CHARACTERS = string.ascii_letters + string.digits + "-_"
_TEXT = re.compile(r"[yYnN]|[-+.]_.*")
_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")


class _Resolver(VersionedResolver):
    """YAML 1.1, in which `yes` and `no` are booleans, also in a request's body. `y` and `n` stay text."""

    processing_version = (1, 1)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if kind is not ScalarNode or not implicit[0]:
            return tag
        if _TEXT.fullmatch(value):
            return self.DEFAULT_SCALAR_TAG
        return Tag(suffix=_TAG + "float") if _EXPONENT.fullmatch(value) else tag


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


class Document:
    """A parsed file that knows the line and the spelling of each value."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: dict[Location, int] = {}
        self.nodes: dict[Location, Node] = {}
        text = _read_text(path)
        try:
            with warnings.catch_warnings(action="ignore", category=YAMLWarning):  # It frowns on `1e-3`.
                self.content = self._parse(text)
        except MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            start = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
            context = f" ({error.context}{start})" if error.context else ""
            raise ConformanceError(
                f"{path}, line {line}: not valid YAML: {error.problem}{context}{_whitespace_hint(text, line)}"
            ) from error
        except ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise ConformanceError(f"{path}, line {line}: remove the character U+{error.character:04X}") from error
        except RecursionError as error:
            raise ConformanceError(f"{path}: a value contains itself, or is nested too deeply") from error

    def error(self, location: Location, problem: str) -> ConformanceError:
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).removeprefix(".")
        place = f"{self.path}, line {self.lines.get(location, 1)}"
        return ConformanceError(f"{place}: {key}: {problem}" if key else f"{place}: {problem}")

    def _parse(self, text: str) -> Any:
        yaml = _Yaml(typ="safe", pure=True)
        yaml.Resolver, yaml.Scanner = _Resolver, _Scanner
        if (root := yaml.compose(text.replace("\x85", "\n"))) is None:
            raise ConformanceError(f"{self.path} is empty.")
        for location, node in self._index(root, (), root):
            if isinstance(node, MappingNode):
                node.tag = _TAG + "map"
                self._keys_as_text(node, location)
            elif isinstance(node, SequenceNode):
                node.tag = _TAG + "seq"
            elif node.tag == _TAG + "timestamp":
                node.tag = _TAG + "str"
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
            if key.tag != _TAG + "merge":
                # A new node, since an alias may use this one as a value.
                mapping.value[nth] = ScalarNode(_TAG + "str", key.value, key.start_mark, key.end_mark), value


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConformanceError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConformanceError(f"{path}, line {line}: not UTF-8 or UTF-16 text. Save the file as UTF-8.") from error


def _whitespace_hint(text: str, line: int) -> str:
    nearby = "".join(text.splitlines()[max(0, line - 2) : line])
    return ". Replace tabs and no-break spaces with plain spaces." if re.search("[\t\xa0]", nearby) else ""
