"""Hands cells to an existing Ray cluster, which schedules them, and brings their folders back.

A folder comes back through Ray's memory once its cell has ended, so that of an interrupted cell is lost.
"""

import io
import logging
import shlex
import socket
import sys
import tarfile
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from vllm_conformance.commands.child import ChildRun, log_of
from vllm_conformance.commands.matrix.plan import NO_CLUSTER, Job
from vllm_conformance.commands.matrix.policies import with_absolute_folders
from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.clients.contract import contract_file, shipped_files
from vllm_conformance.judging.conclude import tell_changes
from vllm_conformance.options import RunOptions
from vllm_conformance.progress import mention, working
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.runner.suites import is_python, load_suites
from vllm_conformance.servers.process import Say
from vllm_conformance.wire.address import without_passwords
from vllm_conformance.wire.connection import CONNECT_SECONDS

_CORES_OF_A_CPU_CELL = 8
_FILE_OPTIONS = ("models", "waivers", "baseline", "prompts")


class NoClusterError(ConformanceError):
    """The address is well meant, but no cluster answers there."""


@dataclass
class NoCluster:
    """Ends each cell with the cause, so that the matrix leaves its reports and can be resumed."""

    cause: NoClusterError
    most_gpus: int = sys.maxsize

    def run(self, jobs: Sequence[Job], workers: int, ended: Callable[[Job, str], None]) -> None:
        for job in jobs:
            ended(job, f"{NO_CLUSTER} {without_passwords(self.cause)}")


class Cluster:
    def __init__(self, address: str, say: Say) -> None:
        try:
            self._ray: Any = import_module("ray")
        except ImportError as error:
            raise ConformanceError('--ray needs Ray: pip install ".[ray]" in a clone of vllm-conformance.') from error
        if address.strip() in ("", "local"):  # Ray would start a cluster of its own.
            raise ConformanceError("--ray takes the address of a running cluster, such as auto or HOST:6379.")
        _require_a_listener(address)
        try:
            self._ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:
            raise NoClusterError(f"Cannot join the Ray cluster at {address}: {error}") from error
        self._say = say

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._ray.shutdown()

    @property
    def most_gpus(self) -> int:
        return self._most("GPU")

    def _most(self, resource: str) -> int:
        living = (node["Resources"] for node in self._ray.nodes() if node["Alive"])
        return int(max((node.get(resource, 0) for node in living), default=0))

    def run(self, jobs: Sequence[Job], workers: int, ended: Callable[[Job, str], None]) -> None:
        ray, version = self._ray, metadata.version("vllm-conformance")
        task = ray.remote(max_retries=0)(run_cell)
        cores = min(self._most("CPU"), _CORES_OF_A_CPU_CELL)
        pending = {}
        for job in jobs:
            mention(self._say, f"Submitting {job.name}")
            needs = {"num_gpus": job.gpus, "num_cpus": 0 if job.gpus else cores, "name": job.name}
            options = with_absolute_folders(job.options)
            pending[task.options(**needs).remote(options, workers, _pack(_inputs(options)), version)] = job
        with working(self._say, "Checking cells", opening="") as work:
            while pending:
                done = len(jobs) - len(pending)
                work.report(f"{done} of {len(jobs)} done", done / len(jobs))
                self._collect(pending, cores, ended)

    def _collect(self, pending: dict[Any, Job], cores: int, ended: Callable[[Job, str], None]) -> None:
        """Takes from `pending` what ends within a second, or can never begin."""
        ray = self._ray
        for done in ray.wait(list(pending), timeout=1)[0]:
            job = pending.pop(done)
            try:
                archive, scratch, error = ray.get(done)
            except ray.exceptions.RayError as failure:
                error = f"Ray could not run it: {str(failure).strip().splitlines()[-1]}"
            else:
                _bring_back(archive, scratch, job.options)
            ended(job, error)
        gpus, cpus = self.most_gpus, self._most("CPU")
        for stranded in [each for each, job in pending.items() if (job.gpus > gpus if job.gpus else cores > cpus)]:
            ray.cancel(stranded)  # Ray would wait for ever for such a node to join.
            ended(pending.pop(stranded), "the nodes that could hold it have left the cluster")


def _require_a_listener(address: str) -> None:
    """Ray itself would retry a wrong address for many minutes."""
    if address != "auto":
        try:
            parts = urlsplit(address if "://" in address else f"//{address}")
            socket.create_connection((parts.hostname, parts.port or 10001), timeout=CONNECT_SECONDS).close()
        except (OSError, ValueError) as error:
            kind = NoClusterError if isinstance(error, OSError) else ConformanceError
            raise kind(f"Cannot reach a Ray cluster at {address}: {error}.") from error


def run_cell(options: RunOptions, workers: int, inputs: bytes, version: str) -> tuple[bytes, str, str]:
    """On a node. Returns the run's folder and log, where they lay, and why it gave no verdict, should it not have."""
    if (own := metadata.version("vllm-conformance")) != version:
        raise ConformanceError(f"the node has vllm-conformance {own}, not {version}")
    assert options.out
    with tempfile.TemporaryDirectory() as scratch:
        _unpack(inputs, given := Path(scratch, "inputs"))
        out = Path(scratch).resolve() / options.out.name
        files: dict[str, Any] = {name: given / name for name in _FILE_OPTIONS if getattr(options, name)}
        clients = [
            str(path) if (path := given / f"{nth}.yaml").exists() else name for nth, name in enumerate(options.clients)
        ]
        suites = [given / _place_of(nth, path) for nth, path in enumerate(options.suites)]
        child = ChildRun(replace(options, out=out, clients=clients, suites=suites, **files), workers, log_of(out))
        child.finish()
        return _pack({path.name: path for path in (out, log_of(out)) if path.exists()}), str(out), child.error


def _inputs(options: RunOptions) -> dict[str, Path]:
    """The files of this machine that a run reads."""
    files = {name: path for name in _FILE_OPTIONS if (path := getattr(options, name))}
    own = {f"{nth}.yaml": contract_file(name) for nth, name in enumerate(options.clients)}
    for nth, path in enumerate(options.suites):
        (suite,) = load_suites([path])
        place = _place_of(nth, path)
        root = place if path.is_dir() else place.parent
        files |= {
            str(place if file == suite.path else root / file.relative_to(suite.root)): file for file in suite.files
        }
    return files | {name: path for name, path in own.items() if path not in shipped_files().values()}


def _place_of(nth: int, suite: Path) -> Path:
    """Among the inputs on a node."""
    return Path(f"suite-{nth}", suite.name if is_python(suite) else "")


def _bring_back(archive: bytes, scratch: str, options: RunOptions) -> None:
    """The report's paths are then this machine's."""
    assert options.out
    _unpack(archive, options.out.parent)
    folder = RunFolder(options.out)
    if folder.finished:
        report = folder.load()
        report.settings |= {"folder": str(folder.path), "replay_options": options.replay_options}
        report.settings["suites"] = list(map(str, options.suites))
        if options.prompts:
            on_the_node, report.settings["prompts"] = report.settings["prompts"], str(options.prompts)
            for texts in (report.notes, report.problems):
                texts[:] = [text.replace(on_the_node, str(options.prompts)) for text in texts]
        report.settings["baseline"] = options.baseline and str(options.baseline)
        for finding in report.findings:
            finding.exchanges = [
                replace(each, curl=_moved(each.curl, scratch, folder.path)) for each in finding.exchanges
            ]
        tell_changes(report)
        folder.publish(report)


def _moved(curl: str, old: str, new: Path) -> str:
    command, flag, data = curl.rpartition(" -d ")
    if data.lstrip("'").startswith(f"@{old}/"):
        return command + flag + shlex.quote(shlex.split(data)[0].replace(old, str(new), 1))
    return curl


def _pack(paths: Mapping[str, Path]) -> bytes:
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz", compresslevel=1, dereference=True) as archive:
        for name, path in paths.items():
            archive.add(path, name)
    return content.getvalue()


def _unpack(content: bytes, folder: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        archive.extractall(folder, filter="data")
