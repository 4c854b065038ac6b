"""Tells whether a trainer has written its next adapter into a folder that a run is checking."""

import hashlib
from pathlib import Path

from vllm_conformance.servers.pushed_folders import ADAPTER_WEIGHTS


def adapter_digest(folder: Path) -> str | None:
    """`None` if its weights cannot be read."""
    try:
        with (folder / ADAPTER_WEIGHTS).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
