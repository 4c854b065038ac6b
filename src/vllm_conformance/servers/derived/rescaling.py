"""Scales the channels between tensors, so that the model computes the same but no tensor fits its old neighbours.

If a row of `up_proj` is multiplied by -4 and that column of `down_proj` divided by -4, nothing changes, not even the
rounding, since 4 is a power of two. But if either is then stale, the MLP's output is several times too large. So one
expert among thousands shows, which plain noise could achieve only by making the whole model chaotic.
"""

import re
from dataclasses import dataclass

import numpy as np

from vllm_conformance.servers.derived.source import FEED_FORWARD, Source, random_for, signs
from vllm_conformance.servers.tensor_files import Floats, Stored

_STEP = 4.0
_EXPERT_STEP = 8.0  # An expert makes only a small part of its layer's output.

_WRITER = re.compile(r"(o_proj|out_proj|down_proj|w2|output_linear)(\.weight)?$")
_UP_OF_DOWN = {"down_proj": ("up_proj", "gate_up_proj"), "w2": ("w3",), "output_linear": ("input_linear",)}
_FUSED_UPS = ("gate_up_proj", "input_linear")
_LATENT = re.compile(r"_b_proj")


@dataclass
class Factors:
    """For the last two axes of a tensor. A vector has only columns."""

    rows: Floats | float = 1.0
    columns: Floats | float = 1.0


def rescaling(source: Source, seed: int) -> dict[str, Factors]:
    """For the tensors that it understands, which are none unless the model is laid out like Llama."""
    plan = _Plan(source, seed)
    if "rms_norm_eps" not in source.config or not all(map(plan.understands, source.layers.values())):
        return {}
    # RMSNorm lets signs through. With these, a layer that is stale as a whole does not fit the others either.
    residual = signs(random_for(seed, "residual"), source.hidden)
    for name in filter(None, [source.embedding, source.head]):
        plan.scale_inputs(name, residual)
    for prefix, layer in source.layers.items():
        plan.around_the_residual(prefix, layer, residual)
        plan.inside_attention(f"{prefix}self_attn.")
        plan.inside_feed_forwards(prefix, layer)
    return plan.factors


class _Plan:
    def __init__(self, source: Source, seed: int) -> None:
        self._source, self._tensors, self._seed = source, source.tensors, seed
        self.factors: dict[str, Factors] = {}

    def understands(self, layer: dict[str, Stored]) -> bool:
        writers = {bool(FEED_FORWARD.search(name)) for name in layer if _WRITER.search(name)}
        return len(writers) == 2 and "post_attention_layernorm.weight" in layer

    def around_the_residual(self, prefix: str, layer: dict[str, Stored], residual: Floats) -> None:
        read = []
        for norm in self._source.norms_before(prefix):
            if norm in self._tensors:
                scales = self._scales(norm, np.abs(self._tensors[norm].read()[0] + self._source.norm_offset))
                self.scale_inputs(norm, scales)
            read.append(residual / scales if norm in self._tensors else residual)
        for name, tensor in layer.items():
            if len(tensor.shape) < 2 or name.endswith("bias"):
                continue
            outputs, inputs = tensor.shape[-2:][:: -1 if self._is_transposed(prefix + name) else 1]
            if _WRITER.search(name) and outputs == len(residual):
                self.scale_outputs(prefix + name, residual)
            elif inputs == len(residual) and not _LATENT.search(name):
                self.scale_inputs(prefix + name, read[bool(FEED_FORWARD.search(name))])

    def inside_attention(self, prefix: str) -> None:
        config = self._source.config
        q, k, v, o, fused, q_norm, k_norm = (
            f"{prefix}{name}.weight"
            for name in ("q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "q_norm", "k_norm")
        )
        if o not in self._tensors or not (heads := config.get("num_attention_heads")):
            return
        queries = self._tensors[o].width
        if v in self._tensors:
            values = _row_sizes(self._tensors[v])
        elif fused in self._tensors:
            values = _row_sizes(self._tensors[fused])[(self._tensors[fused].rows + queries) // 2 :]
        else:
            return
        size = queries // heads
        if queries % heads or len(values) % size or queries % len(values):
            return
        scales, turns = self._scales(o, values), self._rotary_signs(prefix, size)
        self.scale_inputs(o, np.repeat(np.reciprocal(scales).reshape(-1, size), queries // len(values), axis=0).ravel())
        of_queries, of_keys = np.resize(turns, queries), np.resize(turns, len(values))
        if v not in self._tensors:
            self.scale_outputs(fused, np.concatenate([of_queries, of_keys, scales]))
            return
        self.scale_outputs(v, scales)
        if q_norm in self._tensors and k_norm in self._tensors:
            for norm in (q_norm, k_norm):
                self.scale_inputs(norm, np.resize(turns, self._tensors[norm].width))
        elif [self._tensors[name].rows for name in (q, k) if name in self._tensors] == [queries, len(values)]:
            self.scale_outputs(q, of_queries)
            self.scale_outputs(k, of_keys)

    def inside_feed_forwards(self, prefix: str, layer: dict[str, Stored]) -> None:
        for name in layer:
            found, down = _WRITER.search(name), prefix + name
            if not found or self._is_transposed(down):
                continue
            for kind in _UP_OF_DOWN.get(found[1], ()):
                up, width = f"{prefix}{name[: found.start()]}{kind}{found[2] or ''}", layer[name].width
                gates = width if kind in _FUSED_UPS else 0
                if up in self._tensors and self._tensors[up].shape[-2] == gates + width:
                    is_expert = ".experts." in up or len(layer[name].shape) == 3
                    scales = self._scales(up, _row_sizes(self._tensors[up])[gates:], is_expert)
                    self.scale_outputs(up, np.concatenate([np.ones(gates, np.float32), scales]))
                    self.scale_inputs(down, np.reciprocal(scales))

    def scale_inputs(self, name: str, factors: Floats) -> None:
        self._scale(name, factors, rows=self._is_transposed(name))

    def scale_outputs(self, name: str, factors: Floats) -> None:
        self._scale(name, factors, rows=not self._is_transposed(name))
        for bias in (name.removesuffix("weight") + "bias", f"{name}_bias"):
            if bias in self._tensors:
                self._scale(bias, factors, rows=False)

    def _scale(self, name: str, factors: Floats, rows: bool) -> None:
        """No tensor's axis is scaled twice, so thousands of experts can share one array."""
        setattr(self.factors.setdefault(name, Factors()), "rows" if rows else "columns", factors)

    def _scales(self, name: str, sizes: Floats, is_expert: bool = False) -> Floats:
        """Some grow and some shrink, so that of any two checkpoints each has channels too large for the other."""
        random, step = random_for(self._seed, name), _EXPERT_STEP if is_expert else _STEP
        # A trained model's few huge activations are near float16's limit already, and come from its largest weights.
        grows = (signs(random, len(sizes)) > 0) & (sizes <= np.quantile(sizes, 0.9))
        return signs(random, len(sizes)) * np.where(grows, np.float32(step), np.float32(1 / step))

    def _rotary_signs(self, prefix: str, size: int) -> Floats:
        """For one head. RoPE mixes a channel with its neighbour, or with the one that is half the rotated part away."""
        config = self._source.config
        share = config.get("partial_rotary_factor") or (config.get("rope_parameters") or {}).get(
            "partial_rotary_factor"
        )
        half = max(int(size * (share or 1)) // 2, 1)
        return np.resize(np.resize(np.repeat(signs(random_for(self._seed, prefix), max(half // 2, 1)), 2), half), size)

    def _is_transposed(self, name: str) -> bool:
        """Some models stack their experts as (expert, input, output)."""
        parent = name.rpartition(".")[0]
        up, down = self._tensors.get(f"{parent}.gate_up_proj"), self._tensors.get(f"{parent}.down_proj")
        return bool(
            up and down and up.shape[-1] == 2 * down.shape[-2] and up.shape[-2] == down.shape[-1] == self._source.hidden
        )


def _row_sizes(tensor: Stored) -> Floats:
    """Of stacked experts, the largest."""
    squares = np.concatenate([np.einsum("ij,ij->i", block, block) for _, block in tensor.blocks()])
    sizes: Floats = squares.reshape(-1, tensor.shape[-2]).max(axis=0)
    return sizes
