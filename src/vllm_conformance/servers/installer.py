"""Runs uv, which does all the installing."""

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import Requirement
from uv import find_uv_bin

from vllm_conformance.errors import ConformanceError
from vllm_conformance.progress import TICK_SECONDS, working
from vllm_conformance.servers.process import ProcessGroup, Say, killing
from vllm_conformance.servers.room import GIB, free_disk, nearest_existing, require_disk
from vllm_conformance.wire.address import without_passwords

_CUDA_LIBRARIES = 4 * GIB  # torch with NVIDIA's libraries takes more than this
_LINES_SHOWN = 20
_DOWNLOADING = r"Downloading (\S+) \(([\d.]+)([KMG])iB\)"
_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30}


def run_uv(requirement: Requirement, say: Say, *arguments: str | Path) -> list[str]:
    """Returns its output, in which no URL has credentials."""
    said: list[str] = []
    title = f"Installing {without_passwords(requirement)}"

    # uv applies the settings and overrides of whatever project it finds above its directory.
    # An empty project stops that search, and the user's own uv.toml, with its index, still counts.
    with tempfile.TemporaryDirectory() as project, working(say, title, opening="") as work:
        Path(project, "pyproject.toml").write_text("[tool.uv.workspace]\n", encoding="utf-8")
        status = ProcessGroup(
            [find_uv_bin(), "--color", "never", "--no-progress", *arguments],
            env={**os.environ, "UV_NO_WRAP": "1"},  # In a URL that is cut in two, the token would not be masked.
            cwd=Path(project),
            on_line=lambda line: said.append(without_passwords(line)),
        ).finish(lambda _: work.report(*how_far(said[:])), TICK_SECONDS)
    if status:
        cause = f"{how}." if (how := killing(status)) else "\n  ".join(["says:", *said[-_LINES_SHOWN:]])
        raise ConformanceError(f"Cannot install {without_passwords(requirement)}. uv {cause}")
    return said


def how_far(said: Sequence[str]) -> tuple[str, float | None]:
    """uv names each large wheel with its size as it begins to fetch it, and again when it has arrived."""
    text = "\n".join(said)
    sizes = {name: float(size) * _UNITS[unit] for name, size, unit in re.findall(_DOWNLOADING, text)}
    arrived = sum(sizes.get(name, 0) for name in set(re.findall(r"Downloaded (\S+)", text)))
    if arrived >= (total := sum(sizes.values())) or re.search(r"^Prepared \d", text, re.MULTILINE):
        return said[-1].strip() if said else "", 1.0 if total else None
    return f"{arrived / 1e6:,.0f} of {total / 1e6:,.0f} MB", arrived / total


def require_disk_for(folder: Path, requirement: Requirement, say: Say, *pip_install: str | Path) -> None:
    """uv unpacks into its cache, and links from there if it can. So what is cached may need no room at all."""
    downloads = Path(run_uv(requirement, say, "cache", "dir")[-1])
    if min(free_disk(downloads), free_disk(folder)) >= _CUDA_LIBRARIES:
        return
    plan = "\n".join(run_uv(requirement, say, *pip_install, "--dry-run"))
    if "+ nvidia-" not in plan:
        return
    counts = {verb: int(count) for verb, count in re.findall(r"Would (download|install) (\d+)", plan)}
    purpose = f"Installing {without_passwords(requirement)}"
    uncached = counts.get("download", 0) / counts.get("install", 1)
    require_disk(downloads, uncached * _CUDA_LIBRARIES, purpose, "UV_CACHE_DIR")
    if nearest_existing(downloads).stat().st_dev != folder.stat().st_dev:
        require_disk(folder.parent, _CUDA_LIBRARIES, purpose, "VLLM_CONFORMANCE_CACHE")
