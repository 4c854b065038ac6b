"""Derives a LoRA adapter in which any one module left unapplied shows.

Small random changes would not do: on a trained model, some modules then count for nothing while others make it chaotic.
So the adapter takes over the residual stream:

- The first attention writes a large signal there. It leaves the model's own layers little to amplify, and turns their
  inputs into random directions, so that every size follows from the weights.
- Every later attention adds an equal share, which needs all four of its modules.
- In an MLP, each module silences a few neurons that another amplifies. That adds nothing until one is left out.

The outputs are nonsense, but round about as the base model's do. The shares shrink with depth, and no model with more
than 30 layers has been measured; `benchmarks/stale_parts.py` does that.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from vllm_conformance.errors import ConformanceError
from vllm_conformance.servers.derived.linear import LET_THROUGH, SAMPLE, Block, Linear, blocks_of, size_of
from vllm_conformance.servers.derived.source import Source, random_for, writing
from vllm_conformance.servers.pushed_folders import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from vllm_conformance.servers.tensor_files import exact_in_bfloat16

ADAPTER_RANK = 8

_INSTEAD = "Give an adapter of your own with --adapter NAME=DIR."
_SCALING = 2  # Alpha over rank. It is not 1, so that a server which ignores it shows.
_HEADER_BYTES = 1024  # For a module's two entries, and its name in the config.
_GATED = ["gate_proj", "up_proj"]

_VALUE_GAIN = 2.0
"""What is added to an output inside a block, relative to its own size."""
_LEAST_PATTERN_GAIN, _OWN_SCORE = 1.0, 16.0
"""The same for queries and keys, and the attention score that a token should give itself."""
_OVER_THE_MODEL = 2.0
"""All the shares together, relative to all that the model's own blocks add."""
_FIRST = 1.0
"""The large signal, relative to all the shares together."""
_UNSILENCED = 0.6
"""What a module's neurons add if it does not silence them, relative to all the shares together."""

_Matrix = NDArray[np.floating]
_Change = tuple[Linear, _Matrix, _Matrix]
"""A module, and LoRA's A and B for it."""


def derived_adapter_bytes(model: Path, rank: int = ADAPTER_RANK) -> int:
    """The most disk space that one derived adapter takes."""
    modules = (module for block in _blocks(Source(model, _INSTEAD)) for module in block.modules)
    return sum(4 * rank * sum(each.tensor.shape) + _HEADER_BYTES for each in modules)


def derive_adapter(model: Path, folder: Path, seed: int, rank: int = ADAPTER_RANK) -> None:
    """Writes a LoRA adapter in PEFT's format. The seed decides its numbers."""
    source, tensors, targets = Source(model, _INSTEAD), {}, []
    for module, a, b in _changes(source, seed, rank):
        targets.append(module.name)
        tensors[f"base_model.model.{module.name}.lora_A.weight"] = exact_in_bfloat16(a)
        tensors[f"base_model.model.{module.name}.lora_B.weight"] = exact_in_bfloat16(b / _SCALING)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": _SCALING * rank, "target_modules": targets}
    with writing(folder, source):
        save_file(tensors, folder / ADAPTER_WEIGHTS, {"format": "pt"})
        (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))


def _blocks(source: Source) -> list[Block]:
    if blocks := list(blocks_of(source)):
        return blocks
    raise ConformanceError(
        f"No adapter can be derived from {source.folder}, whose modules have unknown names. {_INSTEAD}"
    )


def _changes(source: Source, seed: int, rank: int) -> Iterator[_Change]:
    first, *later = blocks = _blocks(source)
    embeddings = source.tensors[source.embedding].read(0, 8 * SAMPLE)
    own = [size_of(embeddings) * (source.config.get("embedding_multiplier") or 1)]
    own += [each.writer(1 if _can_silence(each, rank) else math.hypot(1, _VALUE_GAIN)).size for each in blocks]
    together = _OVER_THE_MODEL * math.hypot(*own)
    share = together / math.sqrt(sum(not _can_silence(each, rank) for each in later) or 1)
    yield from _adding(source, first, seed, rank, _FIRST * together, embeddings)
    for block in later:
        if _can_silence(block, rank):
            yield from _silencing(block, seed, rank, _UNSILENCED * together)
        else:
            yield from _adding(source, block, seed, rank, share)


def _adding(
    source: Source, block: Block, seed: int, rank: int, size: float, embeddings: _Matrix | None = None
) -> Iterator[_Change]:
    """Queries, keys and values share their directions, so that a token attends mostly to itself and passes on its own
    value. Other tokens' values would average out, and it would no longer matter where it attends."""
    shared, keys = random_for(seed, block.name), block.readers.get("k_proj")
    groups = source.config.get("num_key_value_heads") or source.config.get("num_attention_heads") or 1
    reading = shared.normal(size=(rank, source.hidden))
    of_keys = shared.normal(size=(keys.tensor.rows, rank)) if keys and not keys.tensor.rows % groups else None
    for module in block.readers.values():
        random, (rows, width) = random_for(seed, module.name), module.tensor.shape
        a: _Matrix = random.normal(size=(rank, width))
        b: _Matrix = random.normal(size=(rows, rank))
        if of_keys is not None and width == source.hidden:
            a = reading
            if module.kind in ("q_proj", "k_proj") and not rows % len(of_keys):
                b = np.repeat(of_keys.reshape(groups, -1, rank), rows // len(of_keys), axis=0).reshape(rows, rank)
        gain = _pattern_gain(source, block) if module.kind in ("q_proj", "k_proj") else _VALUE_GAIN
        sizes = np.concatenate([module.outputs(part) for _, part in module.tensor.blocks()])
        order = random.permutation(rank)  # One module's A must not fit another's B.
        yield module, _reading(module, a, embeddings)[order], b[:, order] * (gain * sizes / math.sqrt(rank))[:, None]
    writer = block.writer(math.hypot(1, _VALUE_GAIN))
    random, (rows, width) = random_for(seed, writer.name), writer.tensor.shape
    a = _reading(writer, random.normal(size=(rank, width)))
    yield writer, a, random.normal(size=(rows, rank)) * size / math.sqrt(rank)


def _pattern_gain(source: Source, block: Block) -> float:
    queries, keys = block.readers.get("q_proj"), block.readers.get("k_proj")
    if not (queries and keys):
        return _LEAST_PATTERN_GAIN
    head = queries.tensor.rows / (source.config.get("num_attention_heads") or 1)
    score = queries.size * keys.size * head * (source.config.get("attention_multiplier") or head**-0.5)
    return max(_LEAST_PATTERN_GAIN, math.sqrt(_OWN_SCORE / score))


def _reading(module: Linear, a: _Matrix, embeddings: _Matrix | None = None) -> _Matrix:
    """Scaled so that its outputs have a size of 1. Of `embeddings`, it reads only what tells them apart."""
    if embeddings is None or embeddings.shape[1] != a.shape[1]:
        return a / (size_of(module.inputs) * math.sqrt(a.shape[1]))
    inputs = embeddings / np.sqrt(np.square(embeddings).mean(1, keepdims=True) + 1e-12) * module.inputs
    common = inputs.mean(0) / size_of(inputs.mean(0))
    centred: _Matrix = a - np.outer(a @ common, common) / len(common)
    return centred / size_of(inputs @ centred.T)


def _can_silence(block: Block, rank: int) -> bool:
    return list(block.readers) == _GATED and not block.has_biases and 2 <= rank <= block.last.width // 2


def _silencing(block: Block, seed: int, rank: int, size: float) -> Iterator[_Change]:
    """A neuron gives the product of its gate, its up and its down, so any of the three can silence or amplify it."""
    gate, up, down = block.modules
    count = rank // 2
    neurons = random_for(seed, block.name).permutation(gate.tensor.rows)[: 3 * count]
    gates, ups = (np.concatenate([each.tensor.read(at, at + 1) for at in neurons]) for each in (gate, up))
    downs = np.concatenate([part[:, neurons] for _, part in down.tensor.blocks()]).T
    added = LET_THROUGH * gate.outputs(gates) * up.outputs(ups) * np.sqrt(np.square(downs).mean(1))
    amplified = size / math.sqrt(count) / np.maximum(added, size_of(added) / 8)
    for nth, (module, weights) in enumerate([(gate, gates), (up, ups), (down, downs)]):
        # Of the three groups of neurons, it silences its own and amplifies the one before.
        own, before = (np.arange(count) + count * (each % 3) for each in (nth, nth - 1))
        vectors, places = np.zeros((rank, weights.shape[1])), np.zeros((gate.tensor.rows, rank))
        vectors[: 2 * count] = weights[[*own, *before]]
        places[neurons[[*own, *before]], range(2 * count)] = [*[-1] * count, *amplified[before]]
        yield (module, places.T, vectors.T) if module is down else (module, vectors, places)
