"""Reaches model files through `hub_worker.py`, so that our own processes stay small and start quickly."""

import atexit
import contextlib
import json
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

from vllm_conformance.errors import ConformanceError
from vllm_conformance.progress import TICK_SECONDS, Work, working
from vllm_conformance.servers.process import ProcessGroup, Say, killing

WORKER = Path(__file__).with_name("hub_worker.py")
_STALL_SECONDS = 600
_USING_THE_RESIDENT = threading.Lock()


@dataclass(frozen=True)
class Snapshot:
    folder: str
    offline: bool  # the hub did not answer, and the files came from the cache

    @property
    def commit(self) -> str:
        return Path(self.folder).name


def download_weights(source: str, revision: str | None, say: Say, missing: int = 0) -> Snapshot:
    """`missing` is how many bytes are to come, if that is known."""
    arguments = {"revision": revision, "patterns": ["*.safetensors"]}
    with working(say, f"Fetching the weights of {source}") as work:
        return Snapshot(**_ask("download", source, arguments, work, missing))


def ask_worker(
    task: Literal["facts", "download", "listing"], model: str, say: Say, **arguments: object
) -> dict[str, Any]:
    """Call the worker's function of that name."""
    with working(say, f"Reading the files of {model}", opening="") as work:
        return _ask(task, model, arguments, work)


def _ask(task: str, model: str, arguments: Mapping[str, object], work: Work, missing: int = 0) -> dict[str, Any]:
    """Only a download that has stopped growing is cut short."""
    size = at_first = cached_bytes(model)
    grew_at = 0.0

    def progress(seconds: float) -> None:
        nonlocal size, grew_at
        if (now := cached_bytes(model)) != size:
            size, grew_at = now, seconds
        if seconds - grew_at > _STALL_SECONDS:
            raise ConformanceError(f"Nothing of {model} has arrived for {_STALL_SECONDS // 60} minutes. Try again.")
        if (arrived := size - at_first) > 0:
            amount = f"{arrived / 1e6:,.0f}" + f" of {missing / 1e6:,.0f}" * bool(missing)
            work.report(f"{amount} MB", arrived / missing if missing else None)
        else:
            work.report()

    with tempfile.TemporaryDirectory() as scratch:
        request, answer = Path(scratch, "request.json"), Path(scratch, "answer.json")
        request.write_text(json.dumps([task, model, arguments]), encoding="utf-8")
        worker = ProcessGroup([sys.executable, "-P", WORKER, request, answer])
        status = worker.finish(progress, TICK_SECONDS)
        if not answer.is_file():
            if how := killing(status):
                raise ConformanceError(f"The process that loads {model} {how}.")
            raise ConformanceError("\n".join([f"Loading {model} ended with status {status}.", *list(worker.tail)[-3:]]))
        return _result(answer.read_bytes())


def ask_resident_worker(task: Literal["template", "pieces"], model: str, **arguments: object) -> dict[str, Any]:
    """For many small questions about files that are already here: transformers loads only once."""
    with _USING_THE_RESIDENT:
        worker = _resident_worker()
        assert worker.stdin and worker.stdout
        with contextlib.suppress(BrokenPipeError):
            worker.stdin.write(json.dumps([task, model, arguments]).encode() + b"\n")
            worker.stdin.flush()
        if not (line := worker.stdout.readline()):
            raise ConformanceError(f"Loading {model} ended with status {worker.wait()}.")
    return _result(line)


def start_resident_worker() -> None:
    """Its imports take seconds, which can pass while the server is probed."""
    with _USING_THE_RESIDENT:
        _resident_worker()


@atexit.register
def end_resident_worker() -> None:
    """A later question starts another."""
    with _USING_THE_RESIDENT:
        if _resident_worker.cache_info().currsize:
            _resident_worker().kill()
            _resident_worker().communicate()
            _resident_worker.cache_clear()


@cache
def _resident_worker() -> subprocess.Popen[bytes]:
    """However we end, its input closes, and it ends too."""
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-P", WORKER], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)


def _result(answer: bytes) -> dict[str, Any]:
    reply = json.loads(answer)
    if "error" in reply:
        raise ConformanceError(reply["error"])
    return dict(reply["result"])


def hub_cache() -> Path:
    from huggingface_hub import constants  # Only a run that fetches files needs it.

    return Path(constants.HF_HUB_CACHE)


def cached_bytes(source: str, blob_prefix: str = "") -> int:
    """Files that are still arriving count too."""
    folder = hub_cache() / "--".join(["models", *source.split("/")])
    total = 0
    for blob in folder.glob(f"blobs/{blob_prefix}*"):
        with contextlib.suppress(OSError):  # renamed as it completed
            total += blob.stat().st_size
    return total
