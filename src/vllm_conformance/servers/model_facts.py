"""Reads a model's facts from its config and tokenizer."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from vllm_conformance.contract.model_facts import ModelFacts
from vllm_conformance.errors import ConformanceError
from vllm_conformance.files import read_json, replace_file
from vllm_conformance.servers.cache import cache_folder, cache_key
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.servers.hub import WORKER, ask_worker
from vllm_conformance.servers.miniature import miniature_folder
from vllm_conformance.servers.process import Say


def model_location(entry: ModelEntry) -> str:
    """The Hugging Face id or folder to load. A miniature is built on first use."""
    if entry.miniature:
        return str(miniature_folder(entry.miniature))
    if not entry.on_hub and not Path(entry.source).is_dir():
        problem = "is a file; give the model's folder" if Path(entry.source).exists() else "does not exist"
        raise ConformanceError(f"The model {entry.source} {problem}.")
    return entry.source


def load_model_facts(entry: ModelEntry, texts: Sequence[str], say: Say = lambda line: None) -> ModelFacts:
    """Read the config and tokenizer, without the weights, and encode `texts` with no special tokens added."""
    location = model_location(entry)
    asked = {
        "revision": entry.revision,
        "texts": list(texts),
        "trust_remote_code": "--trust-remote-code" in entry.flags,
    }
    if not (entry.miniature or (entry.on_hub and re.fullmatch("[0-9a-f]{40}", entry.revision or ""))):
        return ModelFacts(**ask_worker("facts", location, say, **asked))
    # These files cannot change, and importing transformers takes seconds.
    key = cache_key(location, asked, metadata.version("transformers"), WORKER.read_bytes())
    path = cache_folder("facts") / f"{key}.json"
    with suppress(ConformanceError):
        return read_json(path, ModelFacts)
    answer = ask_worker("facts", location, say, **asked)
    with suppress(OSError):
        replace_file(path, json.dumps(answer).encode())
    return ModelFacts(**answer)
