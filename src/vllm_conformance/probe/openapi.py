"""The request fields that the server declares."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from vllm_conformance.wire.connection import Connection
from vllm_conformance.wire.request import ROUTES

_NESTED = ("sampling_params",)


def request_fields(connection: Connection) -> dict[str, str]:
    """Each with its type. None if the server has no such page, or one of another form."""
    page = connection.ask("/openapi.json").json()
    fields: dict[str, str] = {}
    for path, route in ROUTES.items():
        with suppress(KeyError, TypeError, AttributeError, RecursionError):
            body = page["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
            fields |= dict(_fields(body, page, f"{route} request: "))
    return fields


def _fields(schema: Any, page: Any, prefix: str) -> Iterator[tuple[str, str]]:
    for name, member in _resolved(schema, page).get("properties", {}).items():
        yield prefix + name, " or ".join(sorted(set(_types(member, page))))
        if name in _NESTED:
            yield from _fields(member, page, f"{prefix}{name}.")


def _types(schema: Any, page: Any) -> Iterator[str]:
    schema = _resolved(schema, page)
    if "anyOf" in schema:
        yield from (name for each in schema["anyOf"] for name in _types(each, page))
    else:
        yield str(schema.get("type", "any"))


def _resolved(schema: Any, page: Any) -> Any:
    return page["components"]["schemas"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
