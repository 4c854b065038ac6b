"""The values that omitted sampling fields take. A field that is not known for certain is left out."""

from typing import Any

from vllm_conformance.contract.target import Target
from vllm_conformance.wire.connection import Connection
from vllm_conformance.wire.rendering import COMPLETIONS_RENDER, RENDER
from vllm_conformance.wire.request import NEUTRAL
from vllm_conformance.wire.strict_json import loads


def probe_defaults(connection: Connection, target: Target) -> dict[str, dict[str, int | float]]:
    """By route. Render fills in the model's and the server's defaults, and reaches no engine."""
    defaults: dict[str, dict[str, int | float]] = {}
    # Generate takes none of those in any release so far, and `sampling.defaults` allows that a later one may.
    if target.frontend == "python" and target.is_at_least("0.21") and not target.is_at_least("0.36"):
        defaults["generate"] = dict(NEUTRAL)
    asked: dict[str, tuple[str, dict[str, Any]]] = {
        "completions": (COMPLETIONS_RENDER, {"prompt": target.text_ids[:1]})
    }
    if target.has("chat"):
        asked["chat"] = RENDER, {"messages": target.chat("Go").messages}
    for route, (path, body) in asked.items() if target.has("render") else ():
        answer = connection.ask(path, {"model": target.served_name, "max_tokens": 1, **body})
        if answer.status == 200 and (found := _rendered(answer.text)):
            defaults[route] = found
    return defaults


def _rendered(text: str) -> dict[str, int | float]:
    try:
        document = loads(text)
    except ValueError:
        return {}
    match document:
        case {"sampling_params": dict(params)} | [{"sampling_params": dict(params)}]:
            values = {name: params.get(name, neutral) for name, neutral in NEUTRAL.items()}
            if all(isinstance(value, int | float) for value in values.values()):
                # At temperature 0 render drops the filters, which another temperature would bring back.
                return values if values["temperature"] else {"temperature": 0.0}
    return {}
