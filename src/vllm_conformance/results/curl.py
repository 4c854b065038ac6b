"""A command that sends a recorded request again."""

import json
import shlex
from pathlib import Path
from typing import Any


def curl_line(url: str, body: dict[str, Any] | Path, key_variable: str | None) -> str:
    """The API key stays in the environment: the line names its variable only."""
    data = f"@{body}" if isinstance(body, Path) else json.dumps(body, separators=(",", ":"))
    key = f' -H "Authorization: Bearer ${key_variable}"' if key_variable else ""
    return f"curl -sg {shlex.quote(url)} -H 'Content-Type: application/json'{key} -d {shlex.quote(data)}"
