"""The calls that load, list and unload LoRA adapters. Loading takes VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."""

from typing import Any

from vllm_conformance.wire.request import Request

LOAD = "/v1/load_lora_adapter"
UNLOAD = "/v1/unload_lora_adapter"
LIST = Request.to("/v1/models", method="GET")


def load(name: str, folder: str, in_place: bool = False) -> Request:
    return Request.to(LOAD, {"model": None, "lora_name": name, "lora_path": folder, "load_inplace": in_place or None})


def unload(name: str) -> Request:
    return Request.to(UNLOAD, {"model": None, "lora_name": name})


def is_an_adapter(card: dict[str, Any]) -> bool:
    return card.get("parent") not in (None, "", card.get("id"))


def listed_in(models: dict[str, Any]) -> list[str]:
    """The adapters' names in the answer to `LIST`."""
    cards = models["data"] if isinstance(models.get("data"), list) else []
    return [str(card.get("id")) for card in cards if isinstance(card, dict) and is_an_adapter(card)]
