"""The folders of `--weights` and `--adapter`. They are too large to read whole, or to send to a Ray node."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vllm_conformance.options import RunOptions
from vllm_conformance.servers.cache import cache_key


def with_absolute_folders(options: RunOptions) -> RunOptions:
    """A node has another working directory."""
    return replace(
        options,
        weights=[_absolute(each) if _is_folder(each) else each for each in options.weights],
        adapters=[
            f"{name}={_absolute(folder)}" if folder.strip() else each
            for each in options.adapters
            for name, _, folder in [each.partition("=")]
        ],
    )


def digests(options: RunOptions) -> dict[str, str]:
    """Of those that are given. A trainer may write its next step into the same folder, so its files count."""
    options = with_absolute_folders(options)
    given = {
        "weights": [(each, _stamps(each)) for each in options.weights],
        "adapter": [(each, _stamps(each.partition("=")[2])) for each in options.adapters],
    }
    return {name: cache_key(values) for name, values in given.items() if values}


def _is_folder(given: str) -> bool:
    return given.strip().lower() not in ("auto", "")


def _absolute(folder: str) -> str:
    return str(Path(os.path.expanduser(folder)).absolute())  # noqa: PTH111 (pathlib's raises on an unknown user)


def _stamps(folder: str) -> Sequence[tuple[str, int, int]]:
    """Empty for a folder that only the nodes have."""
    files = filter(Path.is_file, Path(folder).glob("*")) if _is_folder(folder) else ()
    return sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files)
