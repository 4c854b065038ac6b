"""Reads a YAML file that a person wrote, and checks it against a JSON Schema."""

import difflib
import functools
import json
import math
import operator
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLWarning
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.resolver import VersionedResolver

from vllm_conformance.errors import ConformanceError

_Location = tuple[str | int, ...]

_TAG = "tag:yaml.org,2002:"
_TYPE_NAMES = {
    "object": "a mapping of keys to values",
    "array": "a list",
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
}


class _Resolver(VersionedResolver):
    """YAML 1.1, in which `yes` and `no` are booleans, also in a request's body. `y`, `n` and dates stay text."""

    processing_version = (1, 1)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        return self.DEFAULT_SCALAR_TAG if value in ("y", "Y", "n", "N") or tag == _TAG + "timestamp" else tag


def load_yaml(path: Path, schema_path: Path) -> Any:
    """Return the file's content as JSON types, or raise an error that names the line and key at fault.

    Keys and dates are text. Where the schema's type is `string`, a bare number or boolean keeps its
    spelling, so that the revision `0012345` is not read as octal. A keyword may have any letter case.
    """
    validator = Draft202012Validator(json.loads(schema_path.read_text(encoding="utf-8")))
    document = _Document(path)
    content = document.content
    for error in list(validator.iter_errors(content)):
        if (respell := _respelling(error)) and (location := tuple(error.absolute_path)):
            functools.reduce(operator.getitem, location[:-1], content)[location[-1]] = respell(
                document.nodes[location].value
            )
    errors = list(validator.iter_errors(content))
    # A misspelt key also makes a required one go missing, and is the better clue.
    errors = [error for error in errors if error.validator == "additionalProperties"] or errors
    problems = [*map(_explain, errors), *_non_finite(content, ())]
    if problems:
        location, problem = min(problems, key=lambda found: document.lines.get(found[0], 1))
        raise document.error(location, problem)
    return content


def _respelling(error: ValidationError) -> Callable[[str], str] | None:
    """How to read a scalar's own text, if that is all that is wrong with it."""
    allowed: Any = error.validator_value
    if error.validator == "type" and allowed == "string" and isinstance(error.instance, int | float):
        return str
    is_keyword = error.validator == "enum" and isinstance(error.instance, str) and error.instance.lower() in allowed
    return str.lower if is_keyword else None


class _Document:
    """A parsed file that knows the line and the spelling of each value."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: dict[_Location, int] = {}
        self.nodes: dict[_Location, Node] = {}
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

    def error(self, location: _Location, problem: str) -> ConformanceError:
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).removeprefix(".")
        place = f"{self.path}, line {self.lines.get(location, 1)}"
        return ConformanceError(f"{place}: {key}: {problem}" if key else f"{place}: {problem}")

    def _parse(self, text: str) -> Any:
        yaml = YAML(typ="safe", pure=True)
        yaml.Resolver = _Resolver
        if (root := yaml.compose(text)) is None:
            raise ConformanceError(f"{self.path} is empty.")
        for location, node in self._index(root, (), root):
            if isinstance(node, MappingNode):
                self._keys_as_text(node, location)
            elif isinstance(node, ScalarNode):
                try:
                    json.dumps(yaml.constructor.construct_object(node))
                except (ValueError, LookupError, TypeError) as error:
                    raise self.error(location, f"cannot read {node.value!r}; put it in quotes") from error
        content = yaml.constructor.construct_document(root)
        self.nodes = dict(self._index(root, (), root))  # Merged keys are in their places now.
        try:
            return json.loads(json.dumps(content))  # What an alias shares is then apart.
        except TypeError as error:
            raise self.error((), f"remove the !! tag: {error}") from error

    def _index(self, node: Node, location: _Location, key: Node) -> Iterator[tuple[_Location, Node]]:
        """Every value, with its line noted: that of its key, if it has one."""
        self.lines[location] = key.start_mark.line + 1
        yield location, node
        if isinstance(node, MappingNode):
            for name, value in node.value:
                yield from self._index(value, (*location, name.value), name)
        elif isinstance(node, SequenceNode):
            for index, item in enumerate(node.value):
                yield from self._index(item, (*location, index), item)

    def _keys_as_text(self, mapping: MappingNode, location: _Location) -> None:
        """The library would let a duplicate through beside a merge."""
        seen: dict[str, int] = {}
        for key, _ in mapping.value:
            if not isinstance(key, ScalarNode):
                raise self.error(location, "a key must be plain text")
            line = self.lines[*location, key.value] = key.start_mark.line + 1
            if key.value in seen:
                raise self.error((*location, key.value), f"duplicate key, first given on line {seen[key.value]}")
            seen[key.value] = line
            if key.tag != _TAG + "merge":
                key.tag = _TAG + "str"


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


def _explain(error: ValidationError) -> tuple[_Location, str]:
    location = tuple(error.absolute_path)
    schema: Any = error.schema
    instance: Any = error.instance
    if error.validator == "additionalProperties" and "patternProperties" not in schema:
        known = list(schema.get("properties", ()))
        key = next(key for key in instance if key not in known)
        close = difflib.get_close_matches(key.lower(), known, n=1)
        advice = f"did you mean {close[0]}?" if close else f"the keys here are {', '.join(known)}"
        return (*location, key), f"unknown key; {advice}"
    if error.validator == "type" and (wanted := _TYPE_NAMES.get(str(error.validator_value))):
        found = "nothing" if instance is None else f"{instance!r:.60}"
        return location, f"expected {wanted}, found {'the text ' * isinstance(instance, str)}{found}"
    if error.validator in ("not", "oneOf", "anyOf", "pattern") and "description" in schema:
        return location, schema["description"]
    return location, error.message


def _non_finite(value: Any, location: _Location) -> Iterator[tuple[_Location, str]]:
    """JSON has no NaN or infinity, and a schema's bounds let NaN through."""
    if isinstance(value, float) and not math.isfinite(value):
        yield location, f"expected a finite number, found {value}"
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _non_finite(item, (*location, key))
