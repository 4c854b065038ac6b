"""The folders of `--weights` and `--adapter`. They are too large to read whole, or to send to a Ray node."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vllm_conformance.options import AUTO, RunOptions
from vllm_conformance.servers.cache import cache_key


def with_absolute_folders(options: RunOptions) -> RunOptions:
    """A node has another working directory. Those of `--weights` are absolute already."""
    parts = ((each, *each.partition("=")) for each in options.adapters)
    adapters = [f"{name}={_absolute(folder.strip())}" if folder.strip() else each for each, name, _, folder in parts]
    return replace(options, adapters=adapters)


def digests(options: RunOptions) -> dict[str, str]:
    """Of those that are given. A trainer may write its next step into the same folder, so its files count."""
    options = with_absolute_folders(options)
    given = {
        "weights": [(each, _stamps(each)) for each in options.weights],
        "adapter": [(each, _stamps(each.partition("=")[2])) for each in options.adapters],
    }
    return {name: cache_key(values) for name, values in given.items() if values}


def _absolute(folder: str) -> str:
    return str(Path(os.path.expanduser(folder)).absolute())  # noqa: PTH111 (pathlib's raises on an unknown user)


def _stamps(folder: str) -> Sequence[tuple[str, int, int]]:
    """Empty for a folder that only the nodes have."""
    files = filter(Path.is_file, Path(folder).glob("*")) if folder not in (AUTO, "") else ()
    return sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files)
