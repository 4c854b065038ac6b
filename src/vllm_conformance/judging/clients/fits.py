"""A read's `fits`: a JSON Schema in which no keyword may be silently ignored."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from jsonschema import Draft202012Validator

from vllm_conformance.judging.clients.scalars import Kind, settle_scalar
from vllm_conformance.yaml_document import Document, Location, dotted
from vllm_conformance.yaml_file import conform, did_you_mean, explain

MOST_SCHEMAS = 1000

_FORMATS = Draft202012Validator.FORMAT_CHECKER
_META_VALIDATOR = Draft202012Validator(Draft202012Validator.META_SCHEMA, format_checker=_FORMATS)

_ANNOTATIONS = {
    *("title", "description", "default", "example", "examples", "deprecated", "readOnly", "writeOnly"),
    *("$comment", "$schema", "$id", "$anchor"),
}
_UNCHECKED = ("contentEncoding", "contentMediaType", "contentSchema")
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef", "$defs", "definitions")
_OTHER_DIALECTS = {
    "nullable": 'add "null" to `type`',
    "additionalItems": "use `prefixItems` and `items`",
    "dependencies": "use `dependentRequired` or `dependentSchemas`",
}
_BY_TYPE = {
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "string": ("minLength", "maxLength", "pattern"),
    "array": (
        *("items", "prefixItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"),
        *("contains", "minContains", "maxContains"),
    ),
    "object": (
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
        *("required", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
    ),
}
_TYPES = {*_BY_TYPE, "boolean"}
_TYPE_OF = {keyword: name for name, keywords in _BY_TYPE.items() for keyword in keywords}
_PARTNERS = {
    "if": ("then", "else"),
    "then": ("if",),
    "else": ("if",),
    "minContains": ("contains",),
    "maxContains": ("contains",),
}
_KEYWORDS = {*Draft202012Validator.VALIDATORS, *_PARTNERS, *_ANNOTATIONS, *_UNCHECKED} - set(_REFERENCES)

_ON_THE_SAME_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas")
_HOLD_ONE = (
    *("not", "if", "then", "else", "items", "contains", "unevaluatedItems"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
_HOLD_SEVERAL = ("allOf", "anyOf", "oneOf", "prefixItems", "properties", "patternProperties", "dependentSchemas")


def fits(schema: dict[str, Any], value: Any) -> bool:
    return Draft202012Validator(schema, format_checker=_FORMATS).is_valid(value)


def settle_fits(document: Document, root: Location, is_list: bool) -> Iterator[str]:
    """Raises if a part would check nothing. Yields notes on what is valid and yet unchecked."""
    schemas = list(islice(_schemas(document, root, {"array"} if is_list else None), MOST_SCHEMAS + 1))
    if len(schemas) > MOST_SCHEMAS:
        raise document.error(root, f"holds more than {MOST_SCHEMAS:,} schemas, which is the limit.")
    for location, types in schemas:
        for keyword, value in (schema := document[location]).items():
            if problem := _why_ignored(keyword, schema, types):
                raise document.error((*location, keyword), problem)
            if keyword in ("type", "const", "enum"):
                for inner, _ in document.walk((*location, keyword)):
                    yield from _settle_literal(document, inner, keyword, types)
            if keyword in _UNCHECKED or (keyword == "format" and str(value) not in _FORMATS.checkers):
                yield f"{dotted((*location, keyword))} is not checked."
    try:
        errors = conform(document, _META_VALIDATOR, root)
    except OverflowError as overflow:
        raise document.error(root, f"a pattern is no regular expression: {overflow}") from overflow
    for error in errors:
        location, problem = explain(error)
        raise document.error((*root, *location), f"`fits` is no JSON Schema: {problem}")
    if all(map(_is_annotation, document[root])):
        yield f"{dotted(root)} has only annotations, so any value fits, even null."


def _schemas(
    document: Document, location: Location, types: set[str] | None
) -> Iterator[tuple[Location, set[str] | None]]:
    """Each schema, with the types other than null that its value can have. It passes over what is malformed."""
    if not isinstance(schema := document[location], dict):
        return
    if "type" in schema:
        names = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        types = {"number" if name == "integer" else str(name) for name in names if name not in (None, "null")}
    yield location, types
    for keyword, inner in schema.items():
        inner_types = types if keyword in _ON_THE_SAME_VALUE else {"string"} if keyword == "propertyNames" else None
        if keyword in _HOLD_ONE:
            yield from _schemas(document, (*location, keyword), inner_types)
        elif keyword in _HOLD_SEVERAL and isinstance(inner, dict | list):
            for key in inner if isinstance(inner, dict) else range(len(inner)):
                yield from _schemas(document, (*location, keyword, key), inner_types)


def _why_ignored(keyword: str, schema: dict[str, Any], types: set[str] | None) -> str | None:
    if keyword in _REFERENCES:
        return "`fits` must stand alone, with no $ref or $defs. A YAML alias can repeat a part."
    if keyword in _OTHER_DIALECTS:
        return f"JSON Schema 2020-12 ignores it; {_OTHER_DIALECTS[keyword]}."
    if keyword not in _KEYWORDS and not _is_annotation(keyword):
        meant = did_you_mean(keyword, _KEYWORDS)
        advice = f"did you mean {meant}?" if meant else "a field's name goes under `properties`."
        return f"no keyword of JSON Schema, so it would check nothing; {advice}"
    if keyword in _PARTNERS and not schema.keys() & _PARTNERS[keyword]:
        return f"checks nothing without `{'` or `'.join(_PARTNERS[keyword])}`."
    if types and types <= _TYPES and keyword in _TYPE_OF and _TYPE_OF[keyword] not in types:
        return f"checks only the type {_TYPE_OF[keyword]}, which this value cannot have."
    return None


def _settle_literal(document: Document, location: Location, keyword: str, types: set[str] | None) -> Iterator[str]:
    if keyword == "type":
        if document[location] is None and document.bare(location):
            document[location] = "null"
    elif document[location] is not None:
        kinds: list[Kind] = ["string", "boolean", "number"]
        only = (kind for kind in kinds if types == {kind})
        yield from settle_scalar(document, location, next(only, None))


def _is_annotation(keyword: str) -> bool:
    return keyword in _ANNOTATIONS or keyword.startswith("x-")
