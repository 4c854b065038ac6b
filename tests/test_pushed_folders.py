"""The folders of `--weights DIR` and `--adapter NAME=DIR`: what is refused, and how the reference applies one."""

import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from vllm_conformance.errors import ConformanceError
from vllm_conformance.servers.catalog import resolve_model
from vllm_conformance.servers.model_facts import model_location
from vllm_conformance.servers.pushed_folders import ADAPTER_CONFIG, ADAPTER_WEIGHTS, require_adapter, require_checkpoint

UP, HEAD, WEIGHTS = "model.layers.0.mlp.up_proj.weight", "lm_head.weight", "model.safetensors"
CONFIG = {"vocab_size": 8, "num_hidden_layers": 1, "tie_word_embeddings": True}
MODULE = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{MODULE}.lora_A.weight", f"{MODULE}.lora_B.weight"
LORA = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": ["q_proj"]}
HALVES = {A: (2, 128), B: (256, 2)}


def folder_of(folder, files):
    """A safetensors file is given by its tensors' shapes."""
    folder.mkdir()
    for name, content in files.items():
        if isinstance(content, bytes):
            (folder / name).write_bytes(content)
        elif name.endswith(".json"):
            (folder / name).write_text(json.dumps(content))
        else:
            random = np.random.default_rng(0)
            tensors = {key: random.normal(size=shape).astype(np.float32) / 8 for key, shape in content.items()}
            save_file(tensors, folder / name)
    return folder


def refusing(why):
    return pytest.raises(ConformanceError, match=why) if why else nullcontext()


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({WEIGHTS: {UP: (4, 2), "model.norm.weight": (2,)}}, None),
        ({WEIGHTS: {"model.layers.0.mlp.stacked": (1, 4, 2), "model.norm.weight": (2,)}}, None),
        ({}, "there is no .safetensors file"),
        ({WEIGHTS: {}}, "there is no tensor"),
        ({"pytorch_model.bin": b""}, "only as pickles"),
        ({ADAPTER_CONFIG: LORA, ADAPTER_WEIGHTS: HALVES}, "holds an adapter"),
        ({WEIGHTS: b"\x40" + bytes(9)}, "cut short or damaged"),
        ({"model.safetensors.index.json": {"weight_map": {UP: "gone.safetensors"}}}, "Cannot read .*gone.safetensors"),
        ({WEIGHTS: {"model.norm.weight": (2,)}}, f"lacks 1 of the model's tensors, such as {UP}"),
        ({WEIGHTS: {UP: (2, 2)}}, rf"another model: its {UP} is \(2, 2\)"),
        ({WEIGHTS: {UP: (4, 2)}, "config.json": {"vocab_size": 9}}, "another model: its vocab_size is 9"),
        ({WEIGHTS: {UP: (4, 2)}, "config.json": b"{"}, "config.json is damaged"),
    ],
)
def test_a_checkpoint_must_hold_the_whole_of_the_served_model(tmp_path, files, why):
    never_saved = {HEAD: (8, 2), "model.layers.1.eh_proj.weight": (2, 4), "model.rotary_emb.inv_freq": (2,)}
    served = {"config.json": CONFIG, WEIGHTS: {UP: (4, 2), "model.norm.weight": (2,)} | never_saved}
    with refusing(why):
        require_checkpoint(folder_of(tmp_path / "given", files), folder_of(tmp_path / "model", served))


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({WEIGHTS: {UP: (4, 2)}}, "has no adapter_config.json. It holds a checkpoint"),
        ({ADAPTER_CONFIG: {"peft_type": "IA3"}}, "of type IA3"),
        ({ADAPTER_CONFIG: LORA | {"r": 0}}, r"damaged.*\$\.r"),
        ({ADAPTER_CONFIG: LORA}, "there is no adapter_model.safetensors"),
        ({ADAPTER_CONFIG: LORA, "adapter_model.bin": b""}, "only as pickles"),
        ({ADAPTER_CONFIG: LORA, ADAPTER_WEIGHTS: b"x"}, "cut short or damaged"),
        ({ADAPTER_CONFIG: LORA, ADAPTER_WEIGHTS: {UP: (4, 2)}}, "no tensor named lora_A"),
        ({ADAPTER_CONFIG: LORA, ADAPTER_WEIGHTS: {A: (2, 128)}}, f"lacks {B}"),
        ({ADAPTER_CONFIG: LORA | {"r": 4}, ADAPTER_WEIGHTS: HALVES}, "has rank 2, but adapter_config.json says 4"),
    ],
)
def test_a_folder_that_holds_no_sound_adapter_is_refused(tmp_path, files, why):
    with refusing(why):
        require_adapter(folder_of(tmp_path / "given", files))


def test_a_path_that_is_no_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with refusing("does not exist"):
        require_adapter(tmp_path / "missing")
    with refusing("is a file; give its folder"):
        require_checkpoint(tmp_path / "file", tmp_path)


def test_the_largest_rank_counts(tmp_path):
    files = {ADAPTER_CONFIG: LORA | {"rank_pattern": {"v_proj": 32}}, ADAPTER_WEIGHTS: HALVES}
    assert require_adapter(folder_of(tmp_path / "given", files)) == 32


@pytest.fixture
def base():
    import transformers

    folder = Path(model_location(resolve_model("mini-qwen3")))
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")


def logits(model):
    import torch

    with torch.no_grad():
        return model(torch.arange(8)[None]).logits.numpy()


@pytest.mark.parametrize("config", [{}, {"lora_dropout": 0.5, "init_lora_weights": "olora"}])
def test_the_reference_adds_the_adapters_product_and_nothing_else(base, tmp_path, config):
    from vllm_conformance.reference.adapter import adapted

    tensors = HALVES | {"base_model.model.model.embed_tokens.weight": (1664, 128)}
    folder, before = folder_of(tmp_path / "a", {ADAPTER_CONFIG: LORA | config, ADAPTER_WEIGHTS: tensors}), logits(base)
    with adapted(base, folder):
        inside = logits(base)
    assert np.array_equal(logits(base), before)
    halves = load_file(folder / ADAPTER_WEIGHTS)
    base.model.layers[0].self_attn.q_proj.weight.data.numpy()[:] += 3 * halves[B] @ halves[A]
    assert np.abs(inside - logits(base)).max() < 1e-3 < 0.1 < np.abs(inside - before).max()


@pytest.mark.parametrize(
    ("config", "tensors", "why"),
    [
        ({"target_modules": ["k_proj"]}, HALVES, "2 tensors in .* fit no module"),
        ({}, HALVES | {B: (64, 2)}, "size mismatch"),
        ({"modules_to_save": ["lm_head"]}, HALVES, "replaces weights of the base"),
    ],
)
def test_an_adapter_that_does_not_fit_is_an_error_and_leaves_the_base_alone(base, tmp_path, config, tensors, why):
    from vllm_conformance.reference.adapter import adapted

    folder = folder_of(tmp_path / "a", {ADAPTER_CONFIG: LORA | config, ADAPTER_WEIGHTS: tensors})
    before = list(base.named_modules())
    with pytest.raises((ConformanceError, RuntimeError), match=why), adapted(base, folder):
        pass
    assert list(base.named_modules()) == before
