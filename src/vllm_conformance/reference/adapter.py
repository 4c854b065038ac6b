"""Puts a LoRA adapter on the reference model with PEFT, and takes it off again."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def adapted(model: Any, folder: Path) -> Iterator[None]:
    """Inside, `model` itself computes with the adapter."""
    import peft

    wrapped = peft.PeftModel.from_pretrained(model, str(folder))
    try:
        yield
    finally:
        wrapped.unload()
