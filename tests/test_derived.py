"""Derived checkpoints and adapters: what is written, and that any one part of them shows."""

import json
import runpy
import shutil
import subprocess
import sys
import tracemalloc
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from vllm_conformance.errors import ConformanceError
from vllm_conformance.servers.catalog import resolve_model
from vllm_conformance.servers.derived import (
    derive_adapter,
    derive_checkpoint,
    derived_adapter_bytes,
    derived_bytes,
    require_adapter,
    require_checkpoint,
)
from vllm_conformance.servers.model_facts import model_location
from vllm_conformance.servers.tensor_files import INDEX, stored_in, weight_files

CLEARLY = 1.5
"""Times the limit that a healthy server is held to."""
TINY = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
}
ARCHITECTURES = {
    "llama": TINY | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "qwen2": TINY,
    "phi3": TINY,
    "olmo2": TINY,
    "glm4": TINY,
    "gpt_neox": TINY,
    "gemma3": {"text_config": TINY | {"query_pre_attn_scalar": 16}, "vision_config": VISION, "mm_tokens_per_image": 4},
}


def miniature(name="mini-qwen3"):
    return Path(model_location(resolve_model(name)))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def model_of(folder, tensors, **config):
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@cache
def benchmark():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "stale_parts.py")))


def in_both_precisions(folder):
    import torch

    torch.set_num_threads(1)
    return benchmark().load(folder, torch.float32), benchmark().load(folder, torch.bfloat16)


@pytest.fixture
def model(request, tmp_path):
    """The default initialisation gives flat logits, in which nothing shows."""
    if request.param not in ARCHITECTURES:
        return miniature(request.param)
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(request.param, **ARCHITECTURES[request.param])
    loader = (
        transformers.AutoModelForImageTextToText if request.param == "gemma3" else transformers.AutoModelForCausalLM
    )
    built = loader.from_config(config)
    for name, each in built.named_parameters():
        gain = 3 if "lm_head" in name or "embed" in name else 1
        each.data = (
            torch.randn_like(each) * gain / each.shape[-1] ** 0.5
            if each.dim() > 1
            else each + 0.1 * torch.randn_like(each)
        )
        if name.endswith("model.norm.weight"):  # With tied embeddings, it would only repeat its input.
            each.data = torch.randn_like(each).sign() - float(request.param == "gemma3")
    built.to(torch.bfloat16).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def each_model(*quick):
    names = ["mini-qwen3", "mini-qwen3-moe", *ARCHITECTURES]
    models = [pytest.param(name, marks=() if name in quick else pytest.mark.extended) for name in names]
    return pytest.mark.parametrize("model", models, indirect=True)


@each_model("mini-qwen3", "llama")
def test_any_one_stale_tensor_shows_and_rounding_stays_tame(model, tmp_path):
    derive_checkpoint(model, derived := tmp_path / "derived", 1)
    (original, old), (reference, server) = in_both_precisions(model), in_both_precisions(derived)
    trial = benchmark().Trial(reference, server, 4, replay="moe" in reference.config.model_type)
    assert trial.rounding < 1.5 * benchmark().Trial(original, old, 4).rounding
    assert trial.judge(server).share < 1
    assert [each for each in benchmark().stale(trial, server, old) if each.share < CLEARLY] == []


@each_model("mini-qwen3", "gemma3")
def test_any_one_unapplied_module_shows_and_rounding_stays_tame(model, tmp_path):
    from vllm_conformance.reference.adapter import adapted

    derive_adapter(model, tmp_path / "derived", 1, rank=16)
    reference, server = in_both_precisions(model)
    with adapted(reference, tmp_path / "derived"), adapted(server, tmp_path / "derived"):
        trial = benchmark().Trial(reference, server, 4)
        assert trial.rounding < 0.06
        outcomes = benchmark().unapplied(trial, server)
    linear = [name for name, each in benchmark().parts(server) if ".layers." in name and each.dim() == 2]
    assert len(outcomes) == len([name for name in linear if "experts" not in name and ".gate." not in name])
    assert [each for each in outcomes if each.share < CLEARLY] == []


@pytest.mark.parametrize("derive", [derive_checkpoint, derive_adapter])
def test_the_seed_decides_the_files(derive, tmp_path):
    for name, seed in {"first": 1, "again": 1, "other": 2}.items():
        derive(miniature(), tmp_path / name, seed)
    assert contents(tmp_path / "first") == contents(tmp_path / "again") != contents(tmp_path / "other")


def test_every_tensor_differs_between_any_two_checkpoints_and_is_exact_in_bfloat16(tmp_path):
    for seed in (1, 2):
        derive_checkpoint(miniature("mini-qwen3-moe"), tmp_path / str(seed), seed)
    folders = miniature("mini-qwen3-moe"), tmp_path / "1", tmp_path / "2"
    original, first, second = (load_file(each / "model.safetensors") for each in folders)
    for name, values in first.items():
        assert len({each[name].tobytes() for each in (original, first, second)}) == 3, name
        assert np.array_equal(values, values.astype(ml_dtypes.bfloat16)), name


def test_a_checkpoint_keeps_its_shards_and_takes_the_space_that_was_announced(tmp_path):
    model = Path(shutil.copytree(miniature(), tmp_path / "model"))
    tensors = {name: each.astype(np.float16) for name, each in load_file(model / "model.safetensors").items()}
    tensors["model.steps"] = np.arange(3)
    shards = {name: f"part-{nth % 2}.safetensors" for nth, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: each for name, each in tensors.items() if shards[name] == shard}, model / shard)
    (model / INDEX).write_text(json.dumps({"weight_map": shards}))
    derive_checkpoint(model, derived := tmp_path / "derived", 1)
    require_checkpoint(derived, model)
    assert sum(map(len, contents(derived).values())) == derived_bytes(model)
    assert contents(derived).keys() == contents(model).keys() - {"model.safetensors"}
    assert stored_in(*weight_files(derived))["model.steps"].raw() == tensors["model.steps"].tobytes()


@pytest.mark.parametrize("rank", [1, 7, 64, 256])
def test_an_adapter_has_its_rank_and_fits_the_space_that_was_announced(tmp_path, rank):
    derive_adapter(miniature(), tmp_path, 1, rank)
    assert require_adapter(tmp_path) == rank
    assert sum(map(len, contents(tmp_path).values())) <= derived_adapter_bytes(miniature(), rank)


def test_a_tied_head_that_is_stored_too_stays_tied(tmp_path):
    tensors = load_file(miniature() / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    model = model_of(tmp_path / "model", tensors, **json.loads((miniature() / "config.json").read_text()))
    derive_checkpoint(model, tmp_path / "derived", 1)
    derived = load_file(tmp_path / "derived" / "model.safetensors")
    assert np.array_equal(derived["lm_head.weight"], derived["model.embed_tokens.weight"])


def test_a_large_tensor_is_never_in_memory_whole(tmp_path):
    large = np.ones((2**16, 256), np.float16)
    tensors = {"model.embed_tokens.weight": np.ones((8, 256), np.float16), "model.layers.0.large.weight": large}
    model = model_of(tmp_path / "model", tensors)
    tracemalloc.start()
    derive_checkpoint(model, tmp_path / "derived", 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < large.nbytes / 3


def test_deriving_needs_no_torch(tmp_path):
    script = (
        "import sys, pathlib; sys.modules['torch'] = None; from vllm_conformance.servers import derived; "
        "folders = list(map(pathlib.Path, sys.argv[1:])); "
        "derived.derive_checkpoint(*folders, 1); derived.derive_adapter(*folders, 1)"
    )
    subprocess.run([sys.executable, "-c", script, miniature(), tmp_path], check=True)


EMBEDDING = {"model.embed_tokens.weight": np.ones((8, 4), np.float32)}


@pytest.mark.parametrize(
    ("derive", "tensors", "config", "why"),
    [
        (derive_checkpoint, EMBEDDING, {"quantization_config": {"quant_method": "awq"}}, "quantised.*--weights DIR"),
        (derive_adapter, EMBEDDING, {"quantization_config": {"quant_method": "awq"}}, "quantised.*--adapter NAME"),
        (derive_checkpoint, {"scale": np.ones(4, np.float32)}, {}, "no token embeddings"),
        (derive_adapter, EMBEDDING, {}, "modules have unknown names"),
    ],
)
def test_a_model_that_nothing_can_be_derived_from_is_refused(tmp_path, derive, tensors, config, why):
    with pytest.raises(ConformanceError, match=why):
        derive(model_of(tmp_path / "model", tensors, **config), tmp_path / "derived", 1)


def test_the_model_itself_is_never_overwritten(tmp_path):
    model = model_of(tmp_path / "model", EMBEDDING)
    with pytest.raises(ConformanceError, match="holds the model itself"):
        derive_checkpoint(model, model, 1)
