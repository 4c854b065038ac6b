"""Reads a YAML file that a person wrote, and checks it against a JSON Schema."""

import difflib
import json
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, ValidationError

from vllm_conformance.errors import ConformanceError
from vllm_conformance.yaml_document import Document, Location
from vllm_conformance.yaml_document.dialect import BOOLEANS

_TYPE_NAMES = {
    "object": "a mapping of keys to values",
    "array": "a list",
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def load_yaml(path: Path, schema_path: Path) -> Any:
    """Return the file's content as JSON types, or raise an error that names the line and key at fault."""
    require_finite(document := read_document(path, schema_path))
    return document.content


def read_document(path: Path, schema_path: Path) -> Document:
    """Keys and dates are text. Each other value is read as the schema wants it, where that has only one meaning."""
    schema = json.loads(schema_path.read_text(encoding="utf-8"))
    document = Document(path)
    # A blank file may be a failed copy, whereas comments show that a person left it so.
    if document.content is None and ("default" not in schema or ("required" in schema and not document.text.strip())):
        raise ConformanceError(f"{path} is empty.")
    errors = conform(document, Draft202012Validator(schema))
    # A misspelt key also makes a required one go missing, and is the better clue.
    errors = [error for error in errors if error.validator == "additionalProperties"] or errors
    if problems := [*map(explain, errors)]:
        raise document.error(*min(problems, key=lambda found: document.lines.get(found[0], 1)))
    return document


def conform(document: Document, validator: Draft202012Validator, under: Location = ()) -> list[ValidationError]:
    """Rereads the values that do not fit. Returns what is still wrong, located relative to `under`."""
    while True:
        errors = list(validator.iter_errors(document[under]))
        meant = {}
        for error in errors:
            location = (*under, *error.absolute_path)
            if (value := _as_meant(error, document.bare(location))) is not None:
                meant[location] = value
        if not meant:
            return errors
        for location, value in meant.items():
            document[location] = value
            if isinstance(value, list) and value and location in document.nodes:
                document.nodes[*location, 0] = document.nodes[location]


def require_finite(document: Document) -> None:
    """JSON has no NaN or infinity, and a schema's bounds let NaN through."""
    for location, value in document.walk():
        if isinstance(value, float) and not math.isfinite(value):
            raise document.error(location, f"expected a finite number, found {value}")


def did_you_mean(word: str, known: Collection[str]) -> str | None:
    by_lower_case = {each.lower(): each for each in known}
    return next(map(by_lower_case.get, difflib.get_close_matches(word.lower(), by_lower_case, n=1)), None)


def _as_meant(error: ValidationError, bare: str | None) -> Any:
    """The value that was meant, or None."""
    value: Any = error.instance
    wanted: Any = error.validator_value
    schema: Any = error.schema
    text = value.strip().lower() if isinstance(value, str) else ""
    if error.validator == "enum":
        return next((each for each in wanted if str(each).replace("_", "-") == re.sub("[ _]", "-", text)), None)
    if error.validator != "type" or isinstance(value, dict | list):
        return None
    if value is None and wanted in ("array", "object"):
        return schema.get("default")
    match wanted:
        case "string":  # The revision `0012345` keeps its zeros. After a key, `null` means that there is none.
            return bare if bare and (value is not None or isinstance(error.path[-1], int)) else None
        case "array":
            return [value] if isinstance(items := schema.get("items"), dict) and _holds_text(items) else None
        case "boolean":
            return (BOOLEANS | {"y": True, "n": False}).get(text)
        case "integer" | "number" if _NUMBER.fullmatch(text):
            return int(number) if (number := float(text)).is_integer() else number
    return None


def _holds_text(schema: dict[str, Any]) -> bool:
    return schema.get("type") == "string" or "enum" in schema


def explain(error: ValidationError) -> tuple[Location, str]:
    location = tuple(error.absolute_path)
    schema: Any = error.schema
    instance: Any = error.instance
    if error.validator == "additionalProperties" and "patternProperties" not in schema:
        known = list(schema.get("properties", ()))
        key = next(key for key in instance if key not in known)
        close = did_you_mean(key, known)
        advice = f"did you mean {close}?" if close else f"the keys here are {', '.join(known)}"
        return (*location, key), f"unknown key; {advice}"
    if error.validator == "type" and (wanted := _TYPE_NAMES.get(str(error.validator_value))):
        found = "nothing" if instance is None else f"{instance!r:.60}"
        return location, f"expected {wanted}, found {'the text ' * isinstance(instance, str)}{found}"
    if error.validator in ("not", "oneOf", "anyOf", "pattern") and "description" in schema:
        return location, schema["description"]
    return location, error.message
