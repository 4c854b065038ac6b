"""A command that sends a recorded request again."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def curl_line(
    url: str,
    body: dict[str, Any] | Path | None,
    key_variable: str | None,
    headers: Mapping[str, str | None] | None = None,
) -> str:
    """The API key stays in the environment: the line names its variable only. Without a body it is a GET."""
    headers = headers or {}
    words = ["curl -sg", shlex.quote(url), "-H 'Content-Type: application/json'"]
    if key_variable and "Authorization" not in headers:
        words.append(f'-H "Authorization: Bearer ${key_variable}"')
    words += [f"-H {shlex.quote(f'{name}: {value}')}" for name, value in headers.items() if value is not None]
    if body is not None:
        data = f"@{body}" if isinstance(body, Path) else json.dumps(body, separators=(",", ":"))
        words.append(f"-d {shlex.quote(data)}")
    return " ".join(words)
