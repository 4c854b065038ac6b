"""First contact: is there a vLLM at this address, will it talk to us, and what does it say about itself?"""

from dataclasses import dataclass
from typing import Any

from vllm_conformance.errors import ConformanceError
from vllm_conformance.wire.adapters import is_an_adapter
from vllm_conformance.wire.address import API_KEY_VARIABLE
from vllm_conformance.wire.connection import Connection
from vllm_conformance.wire.losses import got
from vllm_conformance.wire.metrics import cache_config
from vllm_conformance.wire.rendering import NO_SUCH_ROUTE
from vllm_conformance.wire.request import PATHS

_GPU_BLOCK_SIZE = 16
_CPU_BLOCK_SIZE = 128
_RUST_OWNER = "vllm-frontend-rs"
_DYNAMO_OWNER = "nvidia"


@dataclass(frozen=True)
class Identity:
    served_name: str
    context_length: int
    version: str | None
    metrics: str
    config: dict[str, Any]
    """Empty unless the server runs in dev mode. It can hold secrets, so it is never recorded."""
    handler: str = "python"
    """What implements generate: `python`, `rust` or `dynamo`."""
    behind_router: bool = False
    root: str | None = None
    """Where the server says that it has the model from."""
    serves_adapters: bool = False
    chooses_runner_v2: bool | None = None
    """`VLLM_USE_V2_MODEL_RUNNER`, if the server shows that it is set."""

    @property
    def frontend(self) -> str:
        return "router" if self.behind_router else self.handler

    def setting(self, section: str, name: str) -> Any:
        settings = self.config.get(section)
        return settings.get(name) if isinstance(settings, dict) else None

    def cache_number(self, name: str) -> int | None:
        value = cache_config(self.metrics).get(name, "")
        return int(value) if value.isdecimal() else None

    @property
    def block_size(self) -> int:
        # Only Python's handler shows the size. The end of a CPU's block is also the end of a GPU's.
        return self.cache_number("block_size") or (_GPU_BLOCK_SIZE if self.handler == "python" else _CPU_BLOCK_SIZE)

    @property
    def device(self) -> Any:
        return self.setting("device_config", "device_type") or self.setting("device_config", "device")

    @property
    def may_be_on_a_cpu(self) -> bool:
        return bool(self.device == "cpu" if self.device else self.cache_number("block_size") in (None, _CPU_BLOCK_SIZE))


def reach(connection: Connection, has_key: bool, model_source: str | None) -> Identity:
    cards = _model_cards(connection, has_key)
    models = list(filter(_is_a_model, cards))
    models = [card for card in models if not is_an_adapter(card)] or models
    model = next((card for card in models if model_source in (card["id"], card.get("root"))), models[0])
    versions = connection.ask("/version").json()
    handler = _handler(model, versions)
    _check_generate_route(connection, handler)
    # Dynamo's own version would say nothing of the vLLM in its workers.
    version = versions.get("version") if handler != "dynamo" else None
    info = connection.ask("/server_info?config_format=json", seconds=60).json()
    config, environment = info.get("vllm_config"), info.get("vllm_env")
    runner = environment.get("VLLM_USE_V2_MODEL_RUNNER") if isinstance(environment, dict) else None
    return Identity(
        served_name=model["id"],
        context_length=_context_length(model),
        version=version if isinstance(version, str) else None,
        metrics=connection.ask("/metrics").text,
        config=config if isinstance(config, dict) else {},
        handler=handler,
        behind_router=listed_workers(connection) is not None,
        root=root if isinstance(root := model.get("root"), str) and root else None,
        serves_adapters=any(map(is_an_adapter, cards)),
        chooses_runner_v2=runner if isinstance(runner, bool) else None,
    )


def listed_workers(connection: Connection) -> list[str] | None:
    """What vllm-router says is behind it; `None` from anything else. It passes /version on, so that cannot tell."""
    urls = connection.ask("/list_workers").json().get("urls")
    return [str(url) for url in urls] if isinstance(urls, list) else None


def _handler(card: dict[str, Any], versions: dict[str, Any]) -> str:
    if card.get("owned_by") == _RUST_OWNER or "rust_frontend_version" in versions:
        return "rust"
    return "dynamo" if _is_dynamos(card) else "python"


def _is_dynamos(card: dict[str, Any]) -> bool:
    return card.get("owned_by") == _DYNAMO_OWNER and "max_model_len" not in card


def _context_length(card: dict[str, Any]) -> int:
    length = card.get("context_window" if _is_dynamos(card) else "max_model_len")
    return length if isinstance(length, int) else 0


def _model_cards(connection: Connection, has_key: bool) -> list[dict[str, Any]]:
    url = connection.url
    answer = connection.ask("/v1/models")
    if answer.status is None:
        raise ConformanceError(f"Cannot reach {url}: {answer}. Is the server up, and is that its host and port?")
    if answer.status in (401, 403):
        wish = f"refused the API key in {API_KEY_VARIABLE}" if has_key else "wants an API key"
        raise ConformanceError(
            f"The server at {url} {wish} (HTTP {answer.status}). Put the key of its --api-key in {API_KEY_VARIABLE}."
        )
    if answer.status >= 500:
        raise ConformanceError(f"{url} is not ready, or is not a vLLM server: {got('GET /v1/models', answer)}")
    listed = answer.json().get("data")
    cards = [card for card in listed if isinstance(card, dict)] if isinstance(listed, list) else []
    models = list(filter(_is_a_model, cards))
    if not models and any(map(_is_dynamos, cards)):
        raise ConformanceError(
            f"{url} looks like Dynamo, but GET /v1/models gave no context_window. The clauses need a release that does."
        )
    if not models:
        lacks = "no model with a max_model_len" if answer.status == 200 else f"HTTP {answer.status}"
        raise ConformanceError(f"{url} is not a vLLM server: GET /v1/models gave {lacks}.")
    return cards


def _is_a_model(card: dict[str, Any]) -> bool:
    return isinstance(card.get("id"), str) and _context_length(card) > 0


def _check_generate_route(connection: Connection, handler: str) -> None:
    # An empty body costs the engine nothing: a route that is on refuses it with 400.
    answer = connection.ask(PATHS["generate"], {})
    if answer.status in NO_SUCH_ROUTE:
        advice = (
            "Start Dynamo with DYN_VLLM_ENABLE_INFERENCE_V1_GENERATE=1."
            if handler == "dynamo"
            else "From vLLM 0.30 on, start the server with --enable-scale-out."
        )
        raise ConformanceError(
            f"{connection.url} has {PATHS['generate']} switched off (HTTP {answer.status}). {advice}"
        )
    if answer.status == 401:
        raise ConformanceError(f"{connection.url} wants another API key for generate. Put it in {API_KEY_VARIABLE}.")
