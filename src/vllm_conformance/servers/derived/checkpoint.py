"""Derives a checkpoint in which any one stale tensor shows. Three changes make it:

- The ordinary tokens swap their meanings, so the whole gives other logprobs and routing, yet is as tame as the model.
- The channels between tensors are rescaled, so that no tensor fits its old neighbours.
- Any tensor that the rescaling does not understand gets noise, and a bias that is too small to matter is enlarged.

A seed decides all of it, so `score` and `replay` can derive the same checkpoint again. A stale tensor can still hide if
the answers hardly depend on it: a rare expert, a key's bias without RoPE, attention sinks or learnt positions.
`benchmarks/stale_parts.py` measures how clearly each one shows.
"""

import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vllm_conformance.servers.derived.linear import SAMPLE, blocks_of, size_of
from vllm_conformance.servers.derived.rescaling import Factors, rescaling
from vllm_conformance.servers.derived.source import Source, random_for, signs, writing
from vllm_conformance.servers.tensor_files import (
    FLOATS,
    NOT_LEARNT,
    ROWS_TOGETHER,
    Floats,
    exact_in_bfloat16,
    weight_files,
)

_NOISE = 0.4
_SHIFT_OF_ZEROS, _SHIFT_OF_LOGITS = 0.1, 2.0
_LOGITS = (".sinks", ".dt_bias", ".A_log")
_LEAST_BIAS, _LEAST_IN_A_BLOCK = 0.3, 0.6
"""Relative to what it is added to. A large one in a router would leave some experts unused."""
_MOST_THREADS = 8
_OTHER_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack", ".ot", ".tflite")


def derived_bytes(model: Path) -> int:
    """The disk space that one derived checkpoint takes."""
    return sum(file.stat().st_size for file in [*weight_files(model), *_companions(model)] if file.exists())


def derive_checkpoint(model: Path, folder: Path, seed: int) -> None:
    """Writes a whole model folder, with the model's tensor names, dtypes and shards. The seed decides its numbers."""
    source = Source(model, "Give checkpoints of your own with --weights DIR.")
    write = partial(
        _write, source, folder, seed, rescaling(source, seed), _shifts(source), _swapped_tokens(source, seed)
    )
    with writing(folder, source), ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        for file in _companions(model):
            shutil.copyfile(file, folder / file.name)
        for file in source.files:
            with file.open("rb") as original:
                length = original.read(8)
                (folder / file.name).write_bytes(length + original.read(int.from_bytes(length, "little")))
        list(threads.map(write, source.tensors))


def _companions(model: Path) -> list[Path]:
    """The config, the tokenizer and such."""
    return [file for file in model.glob("*") if file.is_file() and file.suffix not in _OTHER_WEIGHTS]


def _write(
    source: Source,
    folder: Path,
    seed: int,
    plan: dict[str, Factors],
    shifts: dict[str, float],
    swapped: NDArray[np.intp],
    name: str,
) -> None:
    tensor = source.tensors[name]
    with (folder / tensor.file.name).open("r+b") as file:
        file.seek(tensor.start)
        if tensor.dtype not in FLOATS or name.endswith(NOT_LEARNT) or not tensor.size:
            file.write(tensor.raw())
            return
        offset, factors = source.offset_of(name), plan.get(name)
        random = random_for(seed, source.embedding if name == source.head and source.tied else name)
        height = tensor.shape[-2] if len(tensor.shape) > 1 else 1
        rows = np.resize(np.float32(factors.rows) if factors else signs(random, height), tensor.rows)[:, None]
        columns = factors.columns if factors else signs(random, tensor.width)
        for first, values in tensor.blocks():
            here = slice(first, first + len(values))
            if name in source.by_token:
                values = values[swapped[here] - first] if len(tensor.shape) > 1 else values[:, swapped]
            if offset:
                values += offset
            if name in shifts or (len(tensor.shape) == 1 and not values.any()):  # No factor would change zeros.
                values += shifts.get(name, _SHIFT_OF_ZEROS) * signs(random, tensor.width)
            if factors:
                values *= rows[here]
                values *= columns
            elif name not in source.by_token:
                values *= _noise(rows[here] * columns)
            if offset:
                values -= offset
            if tensor.dtype == "F32":
                values = exact_in_bfloat16(values)
            file.write(values.astype(FLOATS[tensor.dtype], copy=False).tobytes())


def _shifts(source: Source) -> dict[str, float]:
    """By how much each number of a bias moves, up or down."""
    shifts = {name: _SHIFT_OF_LOGITS for name in source.tensors if name.endswith(_LOGITS)}
    known = {module.name: module for block in blocks_of(source) for module in block.modules}
    for name, bias in source.tensors.items():
        owner = name[: -len(".bias")]
        weight = source.tensors.get(f"{owner}.weight") or source.tensors.get(owner)
        if not (name.endswith("bias") and weight and {weight.dtype, bias.dtype} <= FLOATS.keys() and bias.size):
            continue
        if owner in known:
            least = _LEAST_IN_A_BLOCK * known[owner].size * (2 if known[owner].kind in ("q_proj", "k_proj") else 1)
        else:
            least = _LEAST_BIAS * size_of(weight.read(0, SAMPLE)) * (weight.width**0.5 if weight.rows > 1 else 1)
        shifts[name] = math.sqrt(max(least**2 - float(np.square(bias.read()).mean()), 0))
    return shifts


def _noise(directions: Floats) -> Floats:
    """Factors that keep a tensor's size, and each number's sign."""
    return np.float32((1 - _NOISE**2) ** 0.5) + _NOISE * directions


def _swapped_tokens(source: Source, seed: int) -> NDArray[np.intp]:
    """For each id, the one whose meaning it takes: a neighbour, which is about as common. Special tokens keep theirs,
    so that outputs still end, and so do the untrained rows beyond the tokenizer's."""
    order, random = np.arange(source.tensors[source.embedding].rows), random_for(seed, "tokens")
    ordinary = np.isin(order, _ordinary_tokens(source))
    for first in range(0, len(order), ROWS_TOGETHER):
        ids = first + np.flatnonzero(ordinary[first : first + ROWS_TOGETHER])
        order[ids] = random.permutation(ids)
    return order


def _ordinary_tokens(source: Source) -> list[int]:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(source.folder / "tokenizer.json"))
    except Exception:  # The library raises no narrower kind. Without the file, only the config names special tokens.
        named = [source.config.get(f"{kind}_token_id") for kind in ("bos", "eos", "pad")]
        special = {each for ids in named for each in (ids if isinstance(ids, list) else [ids])}
        return [each for each in range(source.tensors[source.embedding].rows) if each not in special]
    return list(set(tokenizer.get_vocab().values()) - set(tokenizer.get_added_tokens_decoder()))
