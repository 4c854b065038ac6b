"""Puts a LoRA adapter on the reference model with PEFT, and takes it off again."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vllm_conformance.errors import ConformanceError

_COPY_OF_THE_BASE = re.compile(r"\.(base_layer|embed_tokens|lm_head)\.weight$")
"""PEFT may save the embeddings beside an adapter. vLLM skips them, and loading them would change the base for good."""
_LAYERS_ON_DISK = re.compile(r"(?:^|(?<=^base_model\.model\.))(?:language_model\.)?model\.(?=layers\.)")
"""In a model that takes images, transformers has other names for them than the checkpoint and vLLM have."""


@contextmanager
def adapted(model: Any, folder: Path) -> Iterator[None]:
    """Inside, `model` itself computes with the adapter. Afterwards it is the base again, even if loading failed."""
    if not find_spec("peft"):
        raise ConformanceError('peft is missing; run pip install ".[reference]" in a clone of vllm-conformance.')
    import peft

    config: Any = peft.LoraConfig.from_pretrained(str(folder))
    if config.modules_to_save or config.bias != "none":
        raise ConformanceError(
            f"{folder} replaces weights of the base model (modules_to_save or bias), which vLLM cannot."
        )
    # PiSSA and its like would rewrite the base's weights. A module that the file lacks must add nothing, as in vLLM.
    config.init_lora_weights, config.inference_mode, config.task_type = True, True, None
    decoder = next(name for name, module in model.named_modules() if module is model.get_decoder())
    renamed = partial(_LAYERS_ON_DISK.sub, f"{decoder}.") if decoder.endswith("language_model") else str
    if isinstance(config.target_modules, set):
        config.target_modules = set(map(renamed, config.target_modules))
    tensors = peft.load_peft_weights(str(folder), device="cpu")
    children = [(parent, name, child) for parent in model.modules() for name, child in parent.named_children()]
    try:
        wrapped = peft.PeftModel(model, config).eval()
        own = {renamed(name): each for name, each in tensors.items() if not _COPY_OF_THE_BASE.search(name)}
        loaded: Any = peft.set_peft_model_state_dict(wrapped, own)
        # PEFT would go on without them, and the server would take the blame.
        if unused := loaded.unexpected_keys:
            raise ConformanceError(
                f"{len(unused)} tensors in {folder} fit no module that it targets, such as {unused[0]}."
            )
        yield
    finally:
        for parent, name, child in children:
            setattr(parent, name, child)
        vars(model).pop("peft_config", None)
