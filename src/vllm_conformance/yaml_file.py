"""Reads a YAML file that a person wrote, and checks it against a JSON Schema."""

import codecs
import difflib
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml
from jsonschema import Draft202012Validator, ValidationError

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


class _Loader(yaml.SafeLoader):
    """Also reads `1e-3` as a number, as YAML 1.2 does."""


_Loader.add_implicit_resolver(_TAG + "float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789"))


def load_yaml(path: Path, schema_path: Path) -> Any:
    """Return the file's content as JSON types, or raise an error that names the line and key at fault.

    Keys and dates are text. Where the schema's type is `string`, a bare number or boolean keeps its
    spelling, so that the revision `0012345` is not read as octal. A keyword may have any letter case.
    """
    validator = Draft202012Validator(json.loads(schema_path.read_text(encoding="utf-8")))
    document = _Document(path)
    content = document.content()
    errors = list(validator.iter_errors(content))
    document.respelt = {tuple(error.absolute_path): respell for error in errors if (respell := _respelling(error))}
    if document.respelt:
        content = document.content()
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
    """A parsed file that knows the line of each value."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: dict[_Location, int] = {}
        self.respelt: dict[_Location, Callable[[str], str]] = {}

    def content(self) -> Any:
        text = _read_text(self.path)
        try:
            root = yaml.compose(text, _Loader)
            if root is None:
                raise ConformanceError(f"{self.path} is empty.")
            return self._value(root, ())
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            start = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
            context = f" ({error.context}{start})" if error.context else ""
            raise ConformanceError(
                f"{self.path}, line {line}: not valid YAML: {error.problem}{context}{_whitespace_hint(text, line)}"
            ) from error
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise ConformanceError(f"{self.path}, line {line}: remove the character U+{error.character:04X}") from error
        except RecursionError as error:
            raise ConformanceError(f"{self.path}: a value contains itself, or is nested too deeply") from error

    def error(self, location: _Location, problem: str) -> ConformanceError:
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).removeprefix(".")
        place = f"{self.path}, line {self.lines.get(location, 1)}"
        return ConformanceError(f"{place}: {key}: {problem}" if key else f"{place}: {problem}")

    def _value(self, node: yaml.Node, location: _Location) -> Any:
        self.lines.setdefault(location, node.start_mark.line + 1)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, location)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*location, index)) for index, item in enumerate(node.value)]
        if location in self.respelt or node.tag in (_TAG + "str", _TAG + "timestamp"):
            return self.respelt.get(location, str)(node.value)
        try:
            return _Loader("").construct_object(node)
        except (ValueError, KeyError) as error:
            raise self.error(location, f"cannot read {node.value!r}; put it in quotes") from error

    def _mapping(self, node: yaml.MappingNode, location: _Location) -> dict[str, Any]:
        seen: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self.error(location, "a key must be plain text")
            line = self.lines[(*location, key.value)] = key.start_mark.line + 1
            if key.value in seen:
                raise self.error((*location, key.value), f"duplicate key, first given on line {seen[key.value]}")
            seen[key.value] = line
        inherited: dict[str, Any] = {}
        for key, value in node.value:
            if key.tag == _TAG + "merge":
                for parent in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(parent, yaml.MappingNode):
                        raise self.error(location, "`<<` takes a mapping")
                    inherited = self._mapping(parent, location) | inherited
        own = {key.value: value for key, value in node.value if key.tag != _TAG + "merge"}
        self.lines |= {(*location, key): line for key, line in seen.items()}
        return inherited | {key: self._value(value, (*location, key)) for key, value in own.items()}


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConformanceError(f"Cannot read {path}: {error.strerror}.") from error
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    try:
        return data.decode(encoding)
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
