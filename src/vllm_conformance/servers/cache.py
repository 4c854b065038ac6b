"""The folder that keeps installed vLLMs and miniature models between runs."""

import hashlib
import os
from pathlib import Path

from vllm_conformance.errors import ConformanceError


def cache_folder(name: str) -> Path:
    """Return the named part of the cache, creating it if needed."""
    shared = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    root = Path(os.environ.get("VLLM_CONFORMANCE_CACHE") or Path(shared, "vllm-conformance"))
    folder = (root.expanduser() / name).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(folder, error) from error
    return folder


def cache_key(*parts: object) -> str:
    """A short name for whatever is built from these parts."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def unwritable(folder: Path, error: OSError) -> ConformanceError:
    return ConformanceError(
        f"Cannot write to the cache at {folder}: {error.strerror}. Set VLLM_CONFORMANCE_CACHE to another folder."
    )
