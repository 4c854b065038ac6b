"""The folder that holds a run's derived checkpoints and adapters, until the reference has read them."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from vllm_conformance.errors import ConformanceError
from vllm_conformance.servers.room import require_disk

VARIABLE = "TMPDIR"
_SPARE = 1.05


class Scratch:
    """It is made on first use."""

    def __init__(self, shared: bool) -> None:
        self._shared = shared
        """Whether the server may run as another user."""
        self._path: Path | None = None
        self._reserved = 0

    def reserve(self, size: int, purpose: str) -> None:
        """Raises unless the disk has this many bytes free, beside those reserved before."""
        require_disk(Path(tempfile.gettempdir()), _SPARE * (self._reserved + size), purpose, VARIABLE)
        self._reserved += size

    def write(self, name: str, fill: Callable[[Path], object]) -> Path:
        """`fill` gets an empty folder."""
        try:
            self._path = self._path or Path(tempfile.mkdtemp(prefix="vllm-conformance-")).resolve()
            (folder := self._path / name).mkdir()
            fill(folder)
            for path in (self._path, folder, *folder.rglob("*")) if self._shared else ():
                if not path.is_symlink():
                    path.chmod(0o755 if path.is_dir() else 0o644)
        except OSError as error:
            raise ConformanceError(
                f"Cannot write {name} in {self._path or tempfile.gettempdir()}: {error.strerror or error}. "
                f"Make room, or set {VARIABLE} to a folder on another disk."
            ) from error
        return folder

    def remove(self) -> None:
        if self._path:
            shutil.rmtree(self._path, ignore_errors=True)
        self._path = None
