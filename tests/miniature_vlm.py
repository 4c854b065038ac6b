"""SmolVLM's architecture, processor and chat template, with a few random weights and pictures of 64 by 64."""

import json
import shutil
from pathlib import Path

from vllm_conformance.servers.cache import cache_folder, cache_key
from vllm_conformance.servers.catalog import resolve_model

_SIDE, _PATCH, _SHUFFLE = 64, 8, 2
_HIDDEN = 128


def miniature_vlm():
    """Its folder in the cache."""
    entry = resolve_model("smolvlm")
    folder = cache_folder("miniatures") / f"mini-vlm-{cache_key(entry.revision, Path(__file__).read_bytes())}"
    if not folder.is_dir():
        _build(entry, draft := folder.with_suffix(".draft"))
        draft.rename(folder)
    return folder


def _build(entry, folder):
    import torch
    from huggingface_hub import snapshot_download
    from transformers import AutoConfig, AutoModelForImageTextToText

    source = snapshot_download(entry.source, revision=entry.revision, allow_patterns=["*.json", "*.txt", "*.jinja"])
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
    small = {"hidden_size": _HIDDEN, "intermediate_size": 2 * _HIDDEN, "num_hidden_layers": 2, "num_attention_heads": 2}
    edge = {"longest_edge": _SIDE}
    _edit(folder / "config.json", {"scale_factor": _SHUFFLE})
    _edit(folder / "config.json", small | {"num_key_value_heads": 2, "head_dim": 64}, "text_config")
    _edit(folder / "config.json", small | {"image_size": _SIDE, "patch_size": _PATCH}, "vision_config")
    _edit(folder / "preprocessor_config.json", {"do_image_splitting": False, "size": edge, "max_image_size": edge})
    _edit(folder / "processor_config.json", {"image_seq_len": (_SIDE // _PATCH // _SHUFFLE) ** 2})

    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))
    # Default initialisation gives flat logits, in which a wrong picture would not show.
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            torch.nn.init.normal_(weight, std=(3 if "lm_head" in name else 1) * weight[0].numel() ** -0.5)
    model.to(torch.bfloat16).save_pretrained(scratch := folder / "saved")
    (scratch / "model.safetensors").rename(folder / "model.safetensors")
    shutil.rmtree(scratch)


def _edit(path, changes, section=None):
    document = json.loads(path.read_bytes())
    (document[section] if section else document).update(changes)
    path.write_text(json.dumps(document))
