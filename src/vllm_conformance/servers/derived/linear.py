"""The linear modules that a LoRA adapter can change, and how large the signals through them are.

A size is a root mean square. It is estimated from the weights, for an input that points in a random direction.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from vllm_conformance.servers.derived.source import FEED_FORWARD, Source
from vllm_conformance.servers.tensor_files import FLOATS, Floats, Stored

SAMPLE = 256
"""Rows that stand for a whole matrix."""

LET_THROUGH = 0.6
"""About what attention's averaging, or an activation function, leaves of a signal."""
_LINEAR = re.compile(r"\w*_proj\w*|w[123o]|wqkv|fc[12]|dense\w*|query_key_value")
_WRITER = re.compile(r"o_proj|out_proj|down_proj|w[2o]|fc2|dense|dense_4h_to_h")
_CARRIER = re.compile(r"\w*(v|gate|up)_proj|w[13]|wqkv|fc1|dense_h_to_4h|query_key_value")


def size_of(values: ArrayLike) -> float:
    return float(np.sqrt(np.mean(np.square(values)))) or 1.0


@dataclass(frozen=True)
class Linear:
    name: str
    tensor: Stored
    inputs: Floats
    """The size of each."""

    @property
    def kind(self) -> str:
        return self.name.rpartition(".")[2]

    def outputs(self, rows: Floats) -> Floats:
        """The size of what each of those rows gives."""
        sizes: Floats = np.sqrt(np.square(rows) @ np.square(self.inputs))
        return sizes

    @cached_property
    def size(self) -> float:
        """Of its output. In a fused module, that of the values, which come last."""
        return size_of(self.outputs(self.tensor.read(max(self.tensor.rows - SAMPLE, 0))))


@dataclass(frozen=True)
class Block:
    """A layer's attention, or an MLP."""

    name: str
    readers: dict[str, Linear]
    """By kind. They read the residual stream."""
    last: Stored
    last_name: str
    has_biases: bool

    @property
    def modules(self) -> list[Linear]:
        return [*self.readers.values(), self.writer()]

    def writer(self, growth: float = 1.0) -> Linear:
        """It adds to the residual stream. `growth` is by how much an adapter enlarges the readers' outputs."""
        carriers = (each for kind, each in self.readers.items() if _CARRIER.fullmatch(kind))
        size = np.prod([(growth * each.size) ** (1 + ("gate_up" in each.kind)) for each in carriers])
        return Linear(self.last_name, self.last, np.full(self.last.width, LET_THROUGH * size, np.float32))


def blocks_of(source: Source) -> Iterator[Block]:
    """In the order in which they run. Routed experts are left out, since not every server can adapt them."""
    for prefix, layer in source.layers.items():
        parents: dict[str, dict[str, Stored]] = {}
        for name, tensor in sorted(layer.items()):
            parent, _, kind = f"{prefix}{name}".removesuffix(".weight").rpartition(".")
            if (
                _LINEAR.fullmatch(kind)
                and len(tensor.shape) == 2
                and tensor.dtype in FLOATS
                and ".experts." not in name
            ):
                parents.setdefault(parent, {})[kind] = tensor
        for parent in sorted(parents, key=lambda each: _feeds_forward(parents[each], each)):
            tensors = parents[parent]
            last = next((kind for kind in tensors if _WRITER.fullmatch(kind)), None)
            if last and len(tensors) > 1:
                norm = source.tensors.get(source.norms_before(prefix)[_feeds_forward(tensors, parent)])
                readers = {
                    kind: Linear(f"{parent}.{kind}", tensor, _normed(source, norm, tensor.width))
                    for kind, tensor in tensors.items()
                    if kind != last
                }
                has_biases = any(f"{parent}.{kind}.bias" in source.tensors for kind in tensors)
                yield Block(parent, readers, tensors[last], f"{parent}.{last}", has_biases)


def _feeds_forward(tensors: dict[str, Stored], parent: str) -> bool:
    return "fc1" in tensors or bool(FEED_FORWARD.search(parent))


def _normed(source: Source, norm: Stored | None, width: int) -> Floats:
    if norm is None or norm.shape != (width,):
        return np.ones(width, np.float32)
    weights: Floats = norm.read()[0] + np.float32(source.norm_offset)
    return weights
