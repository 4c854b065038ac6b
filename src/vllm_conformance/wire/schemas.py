"""Holds documents against the files in `schemas/`."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, repeat
from typing import Any, Self

import jsonschema_rs
from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.protocols import Validator

from vllm_conformance.resources import SCHEMAS

Schema = dict[str, Any]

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

_COSMETIC = {"id", "request_id", "object", "created", "model", "usage", "metrics", "service_tier", "system_fingerprint"}
"""The top-level fields of a reply that no trainer makes training data from."""
_ESSENTIALS = " without its cosmetic fields"
"""After a schema's name, it names another schema."""


@dataclass(frozen=True)
class SchemaProblem:
    """One place where a document breaks its schema. The path of the document itself is `(body)`."""

    path: str
    expected: str
    observed: str


def is_cosmetic(path: str) -> bool:
    return re.split(r"[.\[]", path)[0] in _COSMETIC


def first_problem(name: str, document: Any) -> SchemaProblem | None:
    """The first place where `document` breaks the schema `name`, or None if it conforms."""
    error = next(_validator(name).iter_errors(document), None)
    return None if error is None else _describe(_most_specific(error))


def unknown_fields(name: str, document: Any) -> set[str]:
    """The paths, without indexes, of the fields in `document` that the schema `name` does not list."""
    return _Survey.of(name, [document]).unknown


def check(name: str, document: Any) -> SchemaProblem | frozenset[str]:
    """The first problem or, if there is none, the unknown fields. `document` must be strict JSON."""
    return check_all(name, [document])


def check_all(name: str, documents: list[Any]) -> SchemaProblem | frozenset[str]:
    """The compiled validator is a hundred times faster, but takes 1.0 for an integer and says nothing of unknown
    fields. A survey sees to both, so the slow one gets only a document that is in doubt."""
    if (unknown := _plainly_sound(name, documents)) is not None:
        return unknown
    for document in documents:
        if _plainly_sound(name, [document]) is None and (problem := first_problem(name, document)):
            return problem
    return frozenset(_Survey.of(name, documents).unknown)


def check_reply(name: str, parts: list[Any]) -> SchemaProblem | frozenset[str]:
    """As `check_all`, but a problem in a cosmetic field does not hide a later one that matters."""
    found = check_all(name, parts)
    if isinstance(found, SchemaProblem) and is_cosmetic(found.path):
        graver = check_all(name + _ESSENTIALS, parts)
        return graver if isinstance(graver, SchemaProblem) else found
    return found


def _plainly_sound(name: str, documents: list[Any]) -> frozenset[str] | None:
    with suppress(ValueError):  # a lone surrogate
        if all(map(_compiled(name).is_valid, documents)) and not (survey := _Survey.of(name, documents)).in_doubt:
            return frozenset(survey.unknown)
    return None


@cache
def _compiled(name: str) -> jsonschema_rs.Draft202012Validator:
    return jsonschema_rs.Draft202012Validator(load(name))


@cache
def load(name: str) -> Schema:
    """The schema `name` with its references inlined, which spares a lookup for each value validated. Read-only."""
    if name.endswith(_ESSENTIALS):
        return _essentials(load(name.removesuffix(_ESSENTIALS)))
    schema: Schema = _inline(_read(f"{name}.schema.json"), f"{name}.schema.json")
    return schema


def _essentials(schema: Schema) -> Schema:
    kept = schema | {key: _essentials(schema[key]) for key in ("then", "else") if key in schema}
    kept |= {key: [*map(_essentials, schema[key])] for key in ("allOf", "anyOf") if key in schema}
    kept["required"] = [name for name in schema.get("required", ()) if name not in _COSMETIC]
    kept["properties"] = {name: {} if name in _COSMETIC else its for name, its in schema.get("properties", {}).items()}
    return kept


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
        missing = next(name for name in required if name not in present)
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


@dataclass
class _Survey:
    """Goes through a schema with all the values that stand at one path at once, so its steps do not grow with them."""

    unknown: set[str] = field(default_factory=set)
    in_doubt: bool = False
    """Whether a float stands where an integer is due."""

    @classmethod
    def of(cls, name: str, documents: list[Any]) -> Self:
        (survey := cls())._visit([load(name)], documents, "")
        return survey

    def _visit(self, schemas: list[Schema], values: list[Any], path: str) -> None:
        types = set(map(type, values))
        if not schemas or types.isdisjoint((dict, list, float)):
            return
        for describing, alike in _by_branch([], schemas, values):
            if float in types:
                self.in_doubt |= any(map(_wants_an_integer, describing))
            if list in types:
                lists = alike if len(types) == 1 else [each for each in alike if type(each) is list]
                items = [schema["items"] for schema in describing if "items" in schema]
                self._visit(items, [*chain.from_iterable(lists)], f"{path}[]")
            if dict in types:
                objects = alike if len(types) == 1 else [each for each in alike if type(each) is dict]
                self._visit_members(describing, objects, f"{path}." if path else "")

    def _visit_members(self, schemas: list[Schema], objects: list[dict[str, Any]], prefix: str) -> None:
        listed = [schema["properties"] for schema in schemas if "properties" in schema]
        # An object whose keys are data, such as token ids, has one schema for all of its values.
        mapped = [rest for schema in schemas if isinstance(rest := schema.get("additionalProperties"), dict)]
        if not listed:
            self._visit(mapped, [*chain.from_iterable(map(dict.values, objects))], f"{prefix}*")
            return
        for key in set().union(*objects):
            known = [fields[key] for fields in listed if key in fields]
            if known or mapped:
                self._visit(known or mapped, [*map(dict.get, objects, repeat(key))], prefix + (key if known else "*"))
            else:
                self.unknown.add(prefix + key)


def _by_branch(done: list[Schema], todo: list[Schema], values: list[Any]) -> Iterator[tuple[list[Schema], list[Any]]]:
    """Groups the values by what is `applicable` to them."""
    if not todo:
        yield done, values
        return
    schema, *rest = todo
    done, rest = [*done, schema], [*schema.get("allOf", ()), *schema.get("anyOf", ()), *rest]
    if "if" not in schema:
        yield from _by_branch(done, rest, values)
        return
    meets = [*map(_condition(json.dumps(schema["if"])), values)]
    for met in set(meets):
        alike = [value for value, its in zip(values, meets, strict=True) if its == met]
        yield from _by_branch(done, [schema.get("then" if met else "else", {}), *rest], alike)


@cache
def _condition(schema: str) -> Callable[[Any], bool]:
    compiled, careful = (kind(json.loads(schema)) for kind in (jsonschema_rs.Draft202012Validator, _StrictValidator))

    def is_met(value: Any) -> bool:
        try:
            return bool(compiled.is_valid(value))
        except ValueError:  # a lone surrogate
            return bool(careful.is_valid(value))

    return is_met


def _wants_an_integer(schema: Schema) -> bool:
    types = schema.get("type", ())
    return "integer" in types and "number" not in types
