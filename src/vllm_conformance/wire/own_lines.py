"""How a request says that it is a line of the user's own prompts. The mark is recorded, and so survives a replay."""

from collections.abc import Mapping

from vllm_conformance.wire.completion import Reply

LINE_HEADER = "X-Prompt-Line"
_REFUSALS = (400, 413, 422)


def line_of(headers: Mapping[str, str | None]) -> int | None:
    number = headers.get(LINE_HEADER)
    return int(number) if number and number.isdecimal() else None


def is_refused_line(reply: Reply) -> bool:
    """The user's error, not the server's fault. A stream may be refused after its headers."""
    if line_of(reply.exchange.headers) is None:
        return False
    errors = [event["error"] for event in reply.stream.errors] if reply.stream and not reply.completions else []
    codes = [reply.exchange.status, *(error.get("code") for error in errors if isinstance(error, dict))]
    return any(code in _REFUSALS for code in codes)
