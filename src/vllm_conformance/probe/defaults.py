"""The values that omitted sampling fields take. A field that is not known for certain is left out."""

from typing import Any

from vllm_conformance.contract.target import Target
from vllm_conformance.wire.connection import Connection
from vllm_conformance.wire.rendering import COMPLETIONS_RENDER, RENDER
from vllm_conformance.wire.request import NEUTRAL
from vllm_conformance.wire.strict_json import loads

_LEAST_CAP = 512
"""A lower one is not taken for a setting, so `finish.omitted-max-tokens` reports it."""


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


def probe_output_cap(connection: Connection, target: Target) -> int | None:
    """A `max_new_tokens` in the model's files or in `--override-generation-config`. Where the run cannot read both,
    render shows it."""
    if target.output_cap or (target.model and target.has("dev_routes")):
        return target.output_cap
    path, body = RENDER, dict[str, Any](messages=target.chat("Go").messages)
    if not target.has("chat"):
        path, body = COMPLETIONS_RENDER, {"prompt": target.text_ids[:1], "max_tokens": target.context_length - 1}
    match _document(connection.ask(path, {"model": target.served_name, **body}).text):
        case {"token_ids": list(prompt), "sampling_params": {"max_tokens": int(cap)}}:
            return cap if _LEAST_CAP <= cap < target.context_length - len(prompt) else None
    return None


def _document(text: str) -> Any:
    """Completions renders a list, with an item for each prompt."""
    try:
        document = loads(text)
    except ValueError:
        return None
    return document[0] if isinstance(document, list) and document else document


def _rendered(text: str) -> dict[str, int | float]:
    match _document(text):
        case {"sampling_params": dict(params)}:
            values = {name: params.get(name, neutral) for name, neutral in NEUTRAL.items()}
            if all(isinstance(value, int | float) for value in values.values()):
                # At temperature 0 render drops the filters, which another temperature would bring back.
                return values if values["temperature"] else {"temperature": 0.0}
    return {}
