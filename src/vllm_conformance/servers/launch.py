"""Starts a vLLM server, and always stops it."""

import os
import shlex
import signal
import socket
import textwrap
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import httpx

from vllm_conformance.errors import ConformanceError
from vllm_conformance.servers import command
from vllm_conformance.servers.catalog import CPU_DEFAULT, ModelEntry
from vllm_conformance.servers.gpus import gpu_count
from vllm_conformance.servers.hub import download_weights
from vllm_conformance.servers.install import Installation
from vllm_conformance.servers.model_facts import ModelFacts, model_location
from vllm_conformance.servers.process import PROGRESS_SECONDS, ProcessGroup, Say
from vllm_conformance.servers.server_log import ServerLog

_POLL_SECONDS = 0.25
_DOOMED_SECONDS = 3  # for the traceback to arrive; the frontend may take far longer to give up
_SILENT_SECONDS = 1200  # compiling kernels for a large model prints nothing for minutes


class ManagedServer:
    """A server of our own. `url` and `flags` are set by `start()`; entering it as a context starts it."""

    def __init__(
        self,
        installation: Installation,
        entry: ModelEntry,
        facts: ModelFacts,
        extra_flags: Sequence[str],
        log_path: Path,
        say: Say,
    ) -> None:
        command.check_flags(entry.flags)
        command.check_flags(extra_flags)
        require_gpus(entry, installation)
        self.installation = installation
        self.entry = entry
        self.log_path = log_path
        self.url = ""
        self.flags: list[str] = []
        self.render_url: str | None = None
        self.worker_urls: list[str] = []
        self._port: int | None = None
        self._facts = facts
        self._extra_flags = list(extra_flags)
        self._given_flags = [*entry.flags, *extra_flags]
        self._say = say
        self._log: ServerLog | None = None
        self._process: ProcessGroup | None = None
        keys = command.flag_values(self._given_flags, "api-key")
        self.api_key = keys[0] if keys else os.environ.get("VLLM_API_KEY") or None

    def __enter__(self) -> Self:
        if self._process is None:
            self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> None:
        """Fetch the weights, start the server and return when it is healthy. On any failure it is stopped."""
        try:
            self._spawn()
            self._wait_until_healthy()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """End the server and its engine processes. Safe to call at any time, and more than once."""
        try:
            if self._process:
                self._process.stop()
        finally:
            if self._log:
                self._log.close()

    def restart(self) -> None:
        """At the same URL."""
        self.stop()
        self.start()

    def exit_status(self) -> int | None:
        """None unless the server has ended; negative if a signal ended it."""
        return self._process.exit_status() if self._process else None

    def last_error(self) -> str:
        """The lines of the log that best explain a failure."""
        return self._log.last_error() if self._log else ""

    def _spawn(self) -> None:
        entry = self.entry
        environment = command.serve_environment(self.installation, entry, os.environ, cores=_cores())
        if entry.on_hub and command.flag_values(self._given_flags, "load-format") != ["dummy"]:
            self._say(f"Fetching the weights of {entry.source}")
            revision = next(iter(command.flag_values(self._given_flags, "revision")), entry.revision)
            snapshot = download_weights(entry.source, revision, self._say)
            # Unpinned, the server could gather its files from two commits.
            entry = replace(entry, revision=snapshot.commit)
            if snapshot.offline:
                environment["HF_HUB_OFFLINE"] = "1"

        port = self._port = self._port or _free_port()
        location = model_location(entry)
        arguments = command.serve_arguments(
            self.installation, entry, self._facts, self._extra_flags, location=location, port=port
        )
        self.url = f"http://{command.HOST}:{port}"
        self.flags = command.masked(arguments)
        self._log = ServerLog(self.log_path, command.secrets(self._given_flags, environment))
        self._log.write(shlex.join([str(self.installation.executable), "serve", *self.flags]))
        self._log.latest = "loading Python modules"
        self._say(f"Starting vLLM {self.installation.version} with {entry.name}; its log is {self.log_path}")
        self._process = ProcessGroup(
            [self.installation.executable, "serve", *arguments], env=environment, on_line=self._log.write
        )

    def _wait_until_healthy(self) -> None:
        process, log = self._process, self._log
        assert process and log
        started = reported = time.monotonic()
        with httpx.Client(trust_env=False, timeout=2) as client:
            while not _healthy(client, self.url):
                status, now = process.wait(_POLL_SECONDS), time.monotonic()
                if status is not None:
                    raise self._failure(_describe_exit(status))
                if log.doomed_at is not None and now - log.doomed_at > _DOOMED_SECONDS:
                    raise self._failure("its engine failed")
                if now - log.written_at > _SILENT_SECONDS:
                    raise self._failure(f"it has printed nothing for {_SILENT_SECONDS // 60} minutes")
                if now - reported >= PROGRESS_SECONDS:
                    reported = now
                    self._say(f"Still starting after {now - started:.0f} s: {textwrap.shorten(log.latest, 90)}")
        self._say(f"vLLM is ready at {self.url} after {time.monotonic() - started:.0f} s")

    def _failure(self, reason: str) -> ConformanceError:
        self.stop()
        return ConformanceError(
            f"vLLM {self.installation.version} did not start: {reason}.\n"
            f"{textwrap.indent(self.last_error(), '  ')}\n"
            f"Its full log is {self.log_path}"
        )


def require_gpus(entry: ModelEntry, installation: Installation) -> None:
    """Refuse an entry that this machine and build cannot serve, before its weights are fetched."""
    if not entry.gpus or (installation.cpu and entry.cpu):
        return
    available = 0 if installation.cpu else gpu_count()
    if available < entry.gpus:
        found = "this vLLM runs on the CPU" if installation.cpu else f"only {available} can be used here"
        raise ConformanceError(
            f"The model {entry.name} needs {entry.gpus} GPU{'s' * (entry.gpus > 1)}, and {found}. "
            f"Choose a smaller one, such as --model {CPU_DEFAULT}, or change its `gpus` in a --models file."
        )


def _healthy(client: httpx.Client, url: str) -> bool:
    try:
        return client.get(f"{url}/health").status_code == httpx.codes.OK
    except httpx.HTTPError:
        return False


def _describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "it was killed, perhaps for lack of memory"
    return (
        f"it was ended by a signal ({signal.strsignal(-status)})" if status < 0 else f"it exited with status {status}"
    )


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((command.HOST, 0))
        return int(probe.getsockname()[1])


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
