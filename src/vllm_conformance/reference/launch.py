"""Finds the weights and runs the reference process."""

import json
import os
import pickle
import re
import sys
import tempfile
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from importlib.util import find_spec
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from vllm_conformance.errors import ConformanceError
from vllm_conformance.progress import working
from vllm_conformance.reference.jobs import POLL_SECONDS, PROGRESS, Job, Orders, Scores, folder_of_batch
from vllm_conformance.reference.placement import arrange
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.servers.driver import cuda_of_torch, too_old_for
from vllm_conformance.servers.gpus import gpu_count, gpu_numbering
from vllm_conformance.servers.hub import download_weights
from vllm_conformance.servers.model_facts import model_location
from vllm_conformance.servers.process import ProcessGroup, killing
from vllm_conformance.servers.weight_sizes import weigh

NOT_INSTALLED = (
    "the logprobs and routing were not compared with an independent model, since torch or accelerate is missing; "
    'run pip install ".[reference]" in a clone of vllm-conformance, then vllm-conformance score RUN'
)
DEVICES = "auto, off, cpu, cuda, cuda:N, balanced, sequential, or a device map in JSON"
DTYPES = ("auto", "float32", "bfloat16")


def is_installed() -> bool:
    return all(find_spec(name) for name in ("torch", "accelerate"))


def is_device(text: str) -> bool:
    if not text.startswith("{"):
        return re.fullmatch(r"auto|off|cpu|cuda(:\d+)?|balanced(_low_0)?|sequential", text) is not None
    try:
        return bool(json.loads(text))
    except ValueError:
        return False


def run_worker(
    entry: ModelEntry,
    jobs: Sequence[Job],
    *,
    device: str,
    dtype: str,
    vocab_size: int,
    say: Callable[[str], None],
    precision: str = "bfloat16",
) -> tuple[dict[str, Any], list[Scores]]:
    """Returns what the process says about itself, and the scores of each job `up_to` the length that `fits`."""
    longest = max((len(job.tokens) for job in jobs), default=0)
    orders = orders_for(entry, device, dtype, vocab_size, say, precision, longest)
    with (
        working(say, "Scoring with transformers", opening="") as work,
        closing(
            score_batches(orders, [jobs], lambda share: work.report("" if share else "loading", share or None))
        ) as scored,
    ):
        return next(scored)


def orders_for(
    entry: ModelEntry,
    device: str,
    dtype: str,
    vocab_size: int,
    say: Callable[[str], None],
    precision: str,
    longest: int,
) -> Orders:
    """It downloads the weights if need be."""
    if not is_installed():
        raise ConformanceError(NOT_INSTALLED)
    location = _fetch(entry, device, dtype, say) if entry.on_hub else model_location(entry)
    return Orders(location, device, dtype, vocab_size, "--trust-remote-code" in entry.flags, precision, longest)


def score_batches(
    orders: Orders, batches: Iterable[Sequence[Job]], waiting: Callable[[float], None]
) -> Generator[tuple[dict[str, Any], list[Scores]], None, None]:
    """One process scores them all, and works on the next batch while the caller has the last. `waiting` is told, again
    and again, what share of the batch's passes are done."""
    passed: list[int] = []

    def note_progress(line: str) -> None:
        if line.startswith(PROGRESS.name):
            passed.append(int(line.split()[1]))

    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        (root / "orders.json").write_text(json.dumps(asdict(replace(orders, more_follows=True))))
        # Threads that spin while they wait slow each other to a crawl when something else needs a core.
        environment = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ, **gpu_numbering()}
        command: list[str | Path] = [sys.executable, "-P", "-m", "vllm_conformance.reference.worker", root]
        with ProcessGroup(command, env=environment, on_line=note_progress) as worker:
            sent = (
                (_send(jobs, folder_of_batch(root, nth)), _tokens_to_pass(jobs, orders))
                for nth, jobs in enumerate(batches)
            )
            for (folder, tokens), _ in pairwise(chain(sent, [(root, 0)])):
                while not (folder / "summary.json").is_file():
                    if (status := worker.wait(POLL_SECONDS)) is not None and not (folder / "summary.json").is_file():
                        worker.stop()
                        last_words = " ".join(
                            [line for line in worker.tail if not line.startswith(PROGRESS.name)][-1:]
                        ).rstrip(".")
                        how = killing(status) or f"ended with status {status}: {last_words}"
                        raise ConformanceError(f"The reference process {how}.")
                    waiting(min(sum(passed) / max(tokens, 1), 1.0))
                passed.clear()
                yield _collect(folder)


def _tokens_to_pass(jobs: Sequence[Job], orders: Orders) -> int:
    """A second pass, in the server's precision, measures what rounding explains."""
    again = orders.precision != "float32"
    return sum(len(job.tokens) * (1 + (again and bool(job.ids) and not job.is_rival)) for job in jobs)


def _send(jobs: Sequence[Job], folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    with (folder / "jobs.part").open("wb") as file:
        pickle.dump(list(jobs), file)
    (folder / "jobs.part").rename(folder / "jobs.pickle")
    return folder


def _collect(folder: Path) -> tuple[dict[str, Any], list[Scores]]:
    summary = json.loads((folder / "summary.json").read_bytes())
    if "error" in summary:
        raise ConformanceError(summary["error"])
    with (folder / "scores.pickle").open("rb") as file:
        scores = pickle.load(file)
    for name in ("jobs.pickle", "scores.pickle"):
        (folder / name).unlink()
    return summary, scores


def _fetch(entry: ModelEntry, device: str, dtype: str, say: Callable[[str], None]) -> str:
    """Only weights that the reference could then load."""
    if (weights := weigh(entry, say)).missing:
        arrange(weights.parameters, device, dtype, _usable_gpus(), ask_gpu=lambda index: sys.maxsize)
        weights.require_disk(entry.source)
    return download_weights(entry.source, entry.revision, say, weights.missing).folder


def _usable_gpus() -> int:
    if too_old_for(cuda_of_torch(map(Path, sys.path))):
        return 0
    return gpu_count() or len(list(Path("/dev").glob("nvidia[0-9]*")))  # A container may lack nvidia-smi.
