"""Reads a YAML file that a person wrote, and checks it against a JSON Schema."""

import difflib
import functools
import json
import math
import operator
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, ValidationError

from vllm_conformance.yaml_document import Document, Location

_TYPE_NAMES = {
    "object": "a mapping of keys to values",
    "array": "a list",
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
}


def load_yaml(path: Path, schema_path: Path) -> Any:
    """Return the file's content as JSON types, or raise an error that names the line and key at fault.

    Keys and dates are text. Where the schema's type is `string`, a bare number or boolean keeps its
    spelling, so that the revision `0012345` is not read as octal. A keyword may have any letter case.
    """
    validator = Draft202012Validator(json.loads(schema_path.read_text(encoding="utf-8")))
    document = Document(path)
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


def _explain(error: ValidationError) -> tuple[Location, str]:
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


def _non_finite(value: Any, location: Location) -> Iterator[tuple[Location, str]]:
    """JSON has no NaN or infinity, and a schema's bounds let NaN through."""
    if isinstance(value, float) and not math.isfinite(value):
        yield location, f"expected a finite number, found {value}"
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _non_finite(item, (*location, key))
