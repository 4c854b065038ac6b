"""First contact: is there a vLLM at this address, will it talk to us, and what does it say about itself?"""

from dataclasses import dataclass
from typing import Any

from vllm_conformance.errors import ConformanceError
from vllm_conformance.wire.address import API_KEY_VARIABLE
from vllm_conformance.wire.connection import Connection
from vllm_conformance.wire.metrics import cache_config
from vllm_conformance.wire.request import PATHS

_GPU_BLOCK_SIZE = 16
_CPU_BLOCK_SIZE = 128


@dataclass(frozen=True)
class Identity:
    served_name: str
    context_length: int
    version: str | None
    metrics: str
    config: dict[str, Any]
    """Empty unless the server runs in dev mode. It can hold secrets, so it is never recorded."""

    def setting(self, section: str, name: str) -> Any:
        settings = self.config.get(section)
        return settings.get(name) if isinstance(settings, dict) else None

    def cache_number(self, name: str) -> int | None:
        value = cache_config(self.metrics).get(name, "")
        return int(value) if value.isdecimal() else None

    @property
    def block_size(self) -> int:
        return self.cache_number("block_size") or _GPU_BLOCK_SIZE

    @property
    def may_be_on_a_cpu(self) -> bool:
        device = self.setting("device_config", "device_type") or self.setting("device_config", "device")
        return bool(device == "cpu" if device else self.cache_number("block_size") in (None, _CPU_BLOCK_SIZE))


def reach(connection: Connection, has_key: bool, model_source: str | None) -> Identity:
    model = _served_model(connection, has_key, model_source)
    _check_generate_route(connection)
    version = connection.ask("/version").json().get("version")
    config = connection.ask("/server_info?config_format=json", seconds=60).json().get("vllm_config")
    return Identity(
        served_name=model["id"],
        context_length=model["max_model_len"],
        version=version if isinstance(version, str) else None,
        metrics=connection.ask("/metrics").text,
        config=config if isinstance(config, dict) else {},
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
