"""Holds documents against the files in `schemas/`."""

import json
import math
import re
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import jsonschema_rs
from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.protocols import Validator

from vllm_conformance.resources import SCHEMAS

Schema = dict[str, Any]

_MOST_OUTLINES = 2000
_NESTING = (dict, list)
_TOKEN_KEY = re.compile(r"(token_id:)?[0-9]+")
_sound_outlines: dict[Hashable, frozenset[str]] = {}

_TYPES = {
    "array": "a list",
    "boolean": "a boolean",
    "integer": "an integer",
    "null": "null",
    "number": "a finite number",
    "object": "an object",
    "string": "a string",
}
_BOUNDS = {
    "minimum": "at least {}",
    "maximum": "at most {}",
    "exclusiveMinimum": "more than {}",
    "exclusiveMaximum": "less than {}",
    "minItems": "a length of at least {}",
    "maxItems": "a length of at most {}",
    "minLength": "a length of at least {}",
    "maxLength": "a length of at most {}",
    "maxProperties": "at most {} keys",
    "pattern": "a string matching {}",
}


@dataclass(frozen=True)
class SchemaProblem:
    """One place where a document breaks its schema. The path of the document itself is `(body)`."""

    path: str
    expected: str
    observed: str


def first_problem(name: str, document: Any) -> SchemaProblem | None:
    """The first place where `document` breaks the schema `name`, or None if it conforms."""
    error = next(_validator(name).iter_errors(document), None)
    return None if error is None else _describe(_most_specific(error))


def unknown_fields(name: str, document: Any) -> set[str]:
    """The paths, without indexes, of the fields in `document` that the schema `name` does not list."""
    return set(_unknown([load(name)], document, ""))


def check(name: str, document: Any) -> SchemaProblem | frozenset[str]:
    """The first problem or, if there is none, the unknown fields. `document` must be strict JSON.

    The compiled validator is a hundred times faster, but takes 1.0 for an integer and says nothing of unknown fields.
    Both depend only on where each type of value stands, so the slow one sees each such outline once.
    """
    mode = document.get("output_mode") if isinstance(document, dict) else None  # It picks a branch of the schema.
    key = (name, repr(mode), _outline(document))
    if (unknown := _sound_outlines.get(key)) is not None:
        with suppress(ValueError):  # a lone surrogate
            if _compiled(name).is_valid(document):
                return unknown
    if problem := first_problem(name, document):
        return problem
    if len(_sound_outlines) == _MOST_OUTLINES:
        _sound_outlines.clear()
    return _sound_outlines.setdefault(key, frozenset(unknown_fields(name, document)))


def _outline(value: Any) -> object:
    if type(value) is list:
        return list, frozenset([_outline(item) if type(item) in _NESTING else type(item) for item in value])
    if type(value) is not dict:
        return type(value)
    members = [_outline(member) if type(member) in _NESTING else type(member) for member in value.values()]
    keyed_by_token = value and not next(iter(value)).isidentifier() and all(map(_TOKEN_KEY.fullmatch, value))
    return frozenset(members) if keyed_by_token else (*value, *members)


@cache
def _compiled(name: str) -> jsonschema_rs.Draft202012Validator:
    return jsonschema_rs.Draft202012Validator(load(name))


@cache
def load(name: str) -> Schema:
    """The schema `name` with its references inlined, which spares a lookup for each value validated. Read-only."""
    schema: Schema = _inline(_read(f"{name}.schema.json"), f"{name}.schema.json")
    return schema


def applicable(schemas: Iterable[Schema], value: Any) -> list[Schema]:
    """`schemas` and those of their subschemas that describe `value` itself, not its members."""
    found = []
    for schema in schemas:
        nested = [*schema.get("allOf", ()), *schema.get("anyOf", ())]
        if "if" in schema:
            nested.append(schema.get("then" if _StrictValidator(schema["if"]).is_valid(value) else "else", {}))
        found += [schema, *applicable(nested, value)] if nested else [schema]
    return found


def _is_integer(_checker: object, value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _is_number(checker: object, value: Any) -> bool:
    return math.isfinite(value) if isinstance(value, float) else _is_integer(checker, value)


_StrictValidator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    type_checker=Draft202012Validator.TYPE_CHECKER.redefine_many({"integer": _is_integer, "number": _is_number}),
)


@cache
def _validator(name: str) -> Validator:
    validator: Validator = _StrictValidator(load(name))
    return validator


@cache
def _read(file: str) -> Any:
    return json.loads((SCHEMAS / file).read_text(encoding="utf-8"))


def _inline(node: Any, file: str) -> Any:
    if isinstance(node, list):
        return [_inline(item, file) for item in node]
    if not isinstance(node, dict):
        return node
    # On meeting `$schema`, jsonschema would switch back to its own lenient type checker.
    own = {key: _inline(value, file) for key, value in node.items() if key not in ("$ref", "$defs", "$schema")}
    if "$ref" not in node:
        return own
    target_file, _, pointer = node["$ref"].partition("#")
    target = _read(target_file or file)
    for step in pointer.split("/")[1:]:
        target = target[step]
    target = _inline(target, target_file or file)
    if own.keys() <= {"title", "description"}:
        return target | own
    return own | {"allOf": [target, *own.get("allOf", ())]}


def _most_specific(error: ValidationError) -> ValidationError:
    """Follow an `anyOf` into the alternative that the value comes closest to."""
    closer = [cause for cause in error.context or () if cause.path or cause.validator != "type"]
    return _most_specific(max(closer, key=lambda cause: len(cause.path))) if closer else error


def _describe(error: ValidationError) -> SchemaProblem:
    steps = list(error.absolute_path)
    if error.validator == "required":
        required: Any = error.validator_value
        present: Any = error.instance
        missing = next(field for field in required if field not in present)
        return SchemaProblem(_path([*steps, missing]), "present", "missing")
    expected = _expected(error)
    if "propertyNames" in error.absolute_schema_path:
        expected = f"every key to be {expected}"
    return SchemaProblem(_path(steps), expected, _show(error.instance))


def _expected(error: ValidationError) -> str:
    rule: Any = error.validator_value
    match str(error.validator):
        case "type":
            return " or ".join(_TYPES[name] for name in ([rule] if isinstance(rule, str) else rule))
        case "const":
            return _show(rule)
        case "enum":
            return "one of " + ", ".join(map(_show, rule))
        case "anyOf":
            return " or ".join(dict.fromkeys(map(_expected, error.context or ())))
        case keyword if keyword in _BOUNDS:
            # The schemas end patterns with `$(?!\n)` because Python's `$` also matches before a newline.
            return _BOUNDS[keyword].format(rule).removesuffix(r"(?!\n)")
        case keyword:
            return f"{keyword} {_show(rule)}"


def _path(steps: Iterable[str | int]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).removeprefix(".") or "(body)"


def _show(value: Any) -> str:
    text = json.dumps(value, default=repr)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _unknown(schemas: list[Schema], value: Any, path: str) -> Iterator[str]:
    schemas = applicable(schemas, value)
    if isinstance(value, list):
        items = [schema["items"] for schema in schemas if "items" in schema]
        for item in value if items else ():
            if isinstance(item, dict | list):
                yield from _unknown(items, item, f"{path}[]")
    elif isinstance(value, dict):
        listed = [schema["properties"] for schema in schemas if "properties" in schema]
        # An object whose keys are data, such as token ids, has one schema for all of its values.
        mapped = [rest for schema in schemas if isinstance(rest := schema.get("additionalProperties"), dict)]
        prefix = f"{path}." if path else ""
        for key, member in value.items():
            known = [fields[key] for fields in listed if key in fields]
            if listed and not known and not mapped:
                yield prefix + key
            elif isinstance(member, dict | list) and (known or mapped):
                yield from _unknown(known or mapped, member, prefix + (key if known else "*"))
