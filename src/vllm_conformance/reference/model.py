"""Loads the reference model, in the best precision that fits."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
import transformers.quantizers
from safetensors import safe_open

from vllm_conformance.errors import ConformanceError
from vllm_conformance.reference.jobs import Orders
from vllm_conformance.reference.placement import Placement, arrange
from vllm_conformance.reference.placement import place as place
from vllm_conformance.servers.room import GIB, free_memory
from vllm_conformance.servers.weight_sizes import parameters_in

_FOR_ONE_CHUNK = GIB
_ALWAYS_FITS = 2048
"""In the headroom that the weights were placed with."""


def load_model(orders: Orders) -> Any:
    folder = Path(orders.location)
    torch.cuda.empty_cache()  # What an earlier checkpoint held would count as taken.
    parameters = parameters_in(folder)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=orders.trust_remote_code)
    if (size := config.get_text_config().vocab_size) != orders.vocab_size:
        raise ConformanceError(f"{folder} has a vocabulary of {size}, but the served model's is {orders.vocab_size}.")
    try:
        placement = _placement(parameters + orders.longest * _cached_per_token(config), orders.device, orders.dtype)
    except ConformanceError:  # The longest sequences are then cut short.
        placement = _placement(parameters, orders.device, orders.dtype)
    takes_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    loader: Any = transformers.AutoModelForImageTextToText if takes_images else transformers.AutoModelForCausalLM
    # Mapped into memory, the files would stay resident beside the weights until loading ends.
    with _explaining_quantisation(config, folder), patch("transformers.modeling_utils.safe_open", _unmapped):
        model, loading = loader.from_pretrained(
            folder,
            dtype=getattr(torch, placement.dtype),
            device_map=placement.device_map,
            max_memory=placement.max_memory,
            trust_remote_code=orders.trust_remote_code,
            use_safetensors=True,
            output_loading_info=True,
        )
        # transformers would fill them with random numbers, and the server would take the blame.
        if missing := sorted(loading["missing_keys"]):
            raise ConformanceError(f"The weights in {folder} lack {len(missing)} tensors, such as {missing[0]}.")
    return model.eval()


def longest_that_fits(model: Any) -> int:
    """The tokens whose cache has room beside the weights. Running out would end the pass, or a server beside it."""
    torch.cuda.empty_cache()  # What torch keeps from the batch before would count as taken.
    weights = Counter[torch.device]()
    for parameter in (each for each in model.parameters() if each.is_cuda):
        weights[parameter.device] += parameter.nbytes
    # A layer's cache lies where its weights do, so the GPU with the most layers may be the first to fill.
    rooms = (
        (torch.cuda.mem_get_info(gpu)[0] - _FOR_ONE_CHUNK) * weights.total() // size for gpu, size in weights.items()
    )
    room = min(rooms) if weights else free_memory() - _FOR_ONE_CHUNK
    return max(room // cache_bytes_per_token(model), _ALWAYS_FITS)


def cache_bytes_per_token(model: Any) -> int:
    return _cached_per_token(model.config) * int(model.dtype.itemsize)


def _cached_per_token(config: Any) -> int:
    """Keys and values in the layers that keep them all, and the copies that attention makes of one layer's."""
    text = config.get_text_config()
    heads = getattr(text, "num_attention_heads", 0) or 1
    size = getattr(text, "head_dim", None) or getattr(text, "hidden_size", 1) // heads
    kinds = getattr(text, "layer_types", None) or ["full_attention"] * getattr(text, "num_hidden_layers", 1)
    layers = sum(kind == "full_attention" for kind in kinds)
    return int(2 * size * ((layers + 1) * (getattr(text, "num_key_value_heads", None) or heads) + heads))


def _placement(parameters: int, device: str, dtype: str) -> Placement:
    """torch counts GPUs that it cannot start, as under a driver that is older than its CUDA."""

    def ask_gpu(index: int) -> int:
        return torch.cuda.mem_get_info(index)[0]

    try:
        placement = arrange(parameters, device, dtype, torch.cuda.device_count(), ask_gpu)
        for index in placement.gpus:
            ask_gpu(index)
    except RuntimeError as error:
        unusable = f"torch cannot use the GPU ({_first_line(error)})."
        if device != "auto":
            raise ConformanceError(f"{unusable} Install a torch that suits the driver, or use the CPU.") from error
        try:
            return arrange(parameters, "cpu", dtype, 0, ask_gpu)
        except ConformanceError as too_large:
            raise ConformanceError(f"{unusable} {too_large}") from error
    return placement


@contextmanager
def _explaining_quantisation(config: Any, folder: Path) -> Iterator[None]:
    parts = (config, config.get_text_config())
    quantisation = next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)
    if not quantisation:
        yield
        return
    try:
        # It would skip an unknown method, and take the quantised numbers for weights.
        if not transformers.quantizers.AutoHfQuantizer.supports_quant_method(quantisation):
            raise ValueError("it does not know the method")
        yield
    except Exception as error:  # Each method fails in its own way without its package or its GPU.
        raise ConformanceError(
            f"The checkpoint in {folder} is quantised ({quantisation.get('quant_method')}), and transformers cannot "
            f"load it here ({_first_line(error)}). Give the unquantised checkpoint as --model."
        ) from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__


def _unmapped(*arguments: Any, **options: Any) -> Any:
    return safe_open(*arguments, **options | {"backend": "pread"})
