"""Other checkpoints of a model. Every machine builds the same ones, so recorded rollouts keep fitting them."""

import shutil
import tempfile
from pathlib import Path

import numpy as np

from vllm_conformance.servers.cache import cache_folder, cache_key
from vllm_conformance.servers.catalog import resolve_model
from vllm_conformance.servers.derived import derive_checkpoint
from vllm_conformance.servers.derived.source import random_for, signs
from vllm_conformance.servers.hub import download_weights
from vllm_conformance.servers.model_facts import model_location
from vllm_conformance.servers.tensor_files import FLOATS, exact_in_bfloat16, stored_in, weight_files

STEPS = {"steps": 0.06, "step": 0.02, "tiny-step": 0.005}
"""How far each weight moves, as a share of its matrix's typical weight."""


def checkpoint(model, name=None):
    """The folder of the model itself, of `far`, which has nothing in common with it, or of one of `STEPS`."""
    entry = resolve_model(model)
    own = Path(download_weights(entry.source, entry.revision, print).folder if entry.on_hub else model_location(entry))
    if name is None:
        return own
    folder = cache_folder("test-checkpoints") / cache_key(own.name, STEPS.get(name)) / name
    if not folder.is_dir():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, name)
            if name == "far":
                derive_checkpoint(own, draft, seed=1)
            else:
                _take_a_step(own, draft, STEPS[name])
            if not folder.is_dir():  # Another process may have finished first.
                draft.rename(folder)
    return folder


def _take_a_step(own, folder, size):
    """Like Adam's first step, it moves all weights of a matrix equally far, up or down."""
    shutil.copytree(own, folder, copy_function=shutil.copyfile)
    for name, tensor in stored_in(*weight_files(folder)).items():
        if len(tensor.shape) > 1:
            values = tensor.read()
            directions = signs(random_for(0, name), values.size).reshape(values.shape)
            moved = exact_in_bfloat16(values + np.float32(size) * np.median(np.abs(values)) * directions)
            with tensor.file.open("r+b") as file:
                file.seek(tensor.start)
                file.write(moved.astype(FLOATS[tensor.dtype]).tobytes())
