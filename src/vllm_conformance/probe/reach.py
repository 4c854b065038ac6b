"""First contact: is there a vLLM at this address, will it talk to us, and what does it say about itself?"""

import re
from dataclasses import dataclass
from typing import Any

from vllm_conformance.errors import ConformanceError
from vllm_conformance.wire.address import API_KEY_VARIABLE
from vllm_conformance.wire.connection import Connection
from vllm_conformance.wire.request import PATHS

_GPU_BLOCK_SIZE = 16
_BLOCK_SIZE = re.compile(r'^vllm:cache_config_info\{(?:.*,)?block_size="([1-9][0-9]{0,6})"', re.MULTILINE)


@dataclass(frozen=True)
class Identity:
    served_name: str
    context_length: int
    version: str | None
    block_size: int
    model_config: dict[str, Any]
    """Empty unless the server runs in dev mode. It can hold secrets, so it is never recorded."""


def reach(connection: Connection, has_key: bool, model_source: str | None) -> Identity:
    model = _served_model(connection, has_key, model_source)
    _check_generate_route(connection)
    version = connection.ask("/version").json().get("version")
    block_size = _BLOCK_SIZE.search(connection.ask("/metrics").text)
    config = connection.ask("/server_info?config_format=json", seconds=60).json().get("vllm_config")
    return Identity(
        served_name=model["id"],
        context_length=model["max_model_len"],
        version=version if isinstance(version, str) else None,
        block_size=int(block_size[1]) if block_size else _GPU_BLOCK_SIZE,
        model_config=(config.get("model_config") or {}) if isinstance(config, dict) else {},
    )


def _served_model(connection: Connection, has_key: bool, model_source: str | None) -> dict[str, Any]:
    url = connection.url
    answer = connection.ask("/v1/models")
    if answer.status is None:
        raise ConformanceError(f"Cannot reach {url}: {answer}. Is the server up, and is that its host and port?")
    if answer.status in (401, 403):
        advice = (
            f"It refused the API key in {API_KEY_VARIABLE}." if has_key else f"Put its API key in {API_KEY_VARIABLE}."
        )
        raise ConformanceError(f"{url} answered HTTP {answer.status}. {advice}")
    if answer.status >= 500:
        raise ConformanceError(f"{url} is not ready, or is not a vLLM server: GET /v1/models gave {answer}")
    listed = answer.json().get("data")
    cards = [card for card in listed if isinstance(card, dict)] if isinstance(listed, list) else []
    models = [
        card
        for card in cards
        if isinstance(card.get("id"), str) and isinstance(card.get("max_model_len"), int) and card["max_model_len"] > 0
    ]
    if not models:
        lacks = "no model with a max_model_len" if answer.status == 200 else f"HTTP {answer.status}"
        raise ConformanceError(f"{url} is not a vLLM server: GET /v1/models gave {lacks}.")
    return next((card for card in models if model_source in (card["id"], card.get("root"))), models[0])


def _check_generate_route(connection: Connection) -> None:
    # An empty body costs the engine nothing: a route that is on refuses it with 400.
    answer = connection.ask(PATHS["generate"], {})
    if answer.status in (403, 404, 405, 501):
        raise ConformanceError(
            f"{connection.url} has {PATHS['generate']} switched off (HTTP {answer.status}). "
            "From vLLM 0.30 on, start the server with --enable-scale-out."
        )
    if answer.status == 401:
        raise ConformanceError(f"{connection.url} wants another API key for generate. Put it in {API_KEY_VARIABLE}.")
