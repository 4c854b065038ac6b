"""Whether the NVIDIA driver can run a build. Only CUDA's major version counts: a driver runs all the minor ones."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from vllm_conformance.errors import ConformanceError
from vllm_conformance.servers.gpus import nvidia_smi


def too_old_for(cuda: int | None) -> str | None:
    """The driver's CUDA version, if it is known to be below that one."""
    # With NVIDIA's compatibility libraries, an old driver runs newer builds.
    compatible = os.environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").strip().lower() in ("1", "true")
    if cuda is None or compatible or "compat" in os.environ.get("LD_LIBRARY_PATH", ""):
        return None
    found = re.search(r"CUDA (?:UMD )?Version\s*: ((\d+)\.\d+)", "\n".join(nvidia_smi()))
    return found[1] if found and int(found[2]) < cuda else None


def require_driver(build: str, cuda: int | None) -> None:
    if driver := too_old_for(cuda):
        raise ConformanceError(
            f"{build} is built for CUDA {cuda}, and this machine's NVIDIA driver supports only CUDA {driver}. "
            f"Update the driver, or give --vllm a wheel or an environment for CUDA {driver.partition('.')[0]}. "
            "If the cuda-compat package is installed, put its folder in LD_LIBRARY_PATH."
        )


def cuda_of_torch(packages: Iterable[Path]) -> int | None:
    """Of the torch in one of these folders, without importing it. None for one that is not built for CUDA."""
    for file in filter(Path.is_file, (folder / "torch" / "version.py" for folder in packages)):
        found = re.search(r"^cuda\b.*= *['\"](\d+)", file.read_text(encoding="utf-8"), re.MULTILINE)
        return int(found[1]) if found else None
    return None
