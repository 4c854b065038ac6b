"""Starts a vLLM server with the programs that its entry puts around it, and always stops them all."""

import os
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

import httpx

from vllm_conformance.contract.model_facts import ModelFacts
from vllm_conformance.errors import ConformanceError
from vllm_conformance.progress import Work, mention, working
from vllm_conformance.servers import command, transfer_engine
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.servers.fit import Allotment, Demand, demand_of, require_gpu_count
from vllm_conformance.servers.gpus import VISIBLE, await_release, busy_gpus, gpu_names, gpu_numbering
from vllm_conformance.servers.hub import download_weights
from vllm_conformance.servers.install import Installation, install_router, install_rust_frontend
from vllm_conformance.servers.model_facts import model_location
from vllm_conformance.servers.process import Say
from vllm_conformance.servers.program import Program
from vllm_conformance.servers.server_log import with_the_error
from vllm_conformance.wire.address import API_KEY_VARIABLE, api_key_from_environment

_POLL_SECONDS = 0.25
_WORKERS = ("worker-1", "worker-2")
_PORTS = ("server", *_WORKERS, "router-metrics", "render")


class ManagedServer:
    """A server of our own. Its URLs and `flags` are set by `start()`; entering it as a context starts it."""

    def __init__(
        self,
        installation: Installation,
        entry: ModelEntry,
        facts: ModelFacts,
        extra_flags: Sequence[str],
        log_path: Path,
        say: Say,
        environment: Mapping[str, str] | None = None,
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
        self.warnings: list[str] = []
        self._ports: dict[str, int] = {}
        self._facts = facts
        self._extra_flags = list(extra_flags)
        self._given_flags = [*entry.flags, *extra_flags]
        self._say = say
        self._last_start: float | None = None
        """How many seconds it took. Only a restart has that to go by."""
        self._added_environment = dict(environment or {})
        self._programs: list[Program] = []
        self._allotment: Allotment | None = None
        self._gpus_held: list[str] = []
        keys = command.flag_values(self._given_flags, "api-key")
        self.api_key = keys[0] if keys else api_key_from_environment()

    def __enter__(self) -> Self:
        if not self._programs:
            self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> None:
        """Fetch the weights, start the server and return when it is healthy. On any failure it is stopped."""
        try:
            self._programs = self._plan()
            self._bring_up()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """End every program and its engine processes. Safe to call at any time, and more than once."""
        with ExitStack() as stopping:
            for program in self._programs:
                stopping.callback(program.stop)
        held, self._gpus_held = self._gpus_held, []
        await_release(held)

    def restart(self) -> None:
        """At the same URLs."""
        self.stop()
        self.start()

    def exit_status(self) -> int | None:
        """None unless one of the programs has ended; negative if a signal ended it."""
        ended = self._first_ended()
        return ended.exit_status() if ended else None

    def last_error(self) -> str:
        """The lines of a log that best explain a failure."""
        program = self._first_ended() or next(iter(self._programs), None)
        return program.last_error() if program else ""

    def death(self) -> str | None:
        """How the server ended, if it has and we have not stopped it."""
        return next(filter(None, (program.death() for program in self._programs)), None)

    def _first_ended(self) -> Program | None:
        return next((program for program in self._programs if program.exit_status() is not None), None)

    def _plan(self) -> list[Program]:
        """Those with an engine come first, since a failure of theirs explains the others'."""
        routed = self.entry.frontend == "router"
        cores = _cores() // command.servers_of(self.entry)
        environment = command.serve_environment(self.installation, self.entry, os.environ, cores=cores)
        environment = self._added_environment | environment | transfer_engine.environment(self._given_flags)
        environment |= {API_KEY_VARIABLE: key} if (key := api_key_from_environment()) else {}
        frontend = self._rust_environment() if self.entry.frontend == "rust" else {}
        router = install_router(self._say) if routed else None
        if self._allotment is None:
            self._choose_place()  # What cannot fit is refused before the download.
        entry, offline = self._fetch_weights()
        environment |= {"HF_HUB_OFFLINE": "1"} if offline else {}
        allotment = self._allot()
        entry = replace(entry, flags=(*entry.flags, *allotment.flags))

        self._ports = self._ports or dict(zip(_PORTS, _free_ports(len(_PORTS)), strict=True))
        self.url = self._url("server")
        if router:
            programs = self._workers(entry, environment, allotment)
            self.worker_urls = [worker.url for worker in programs]
            programs.append(self._router(router))
        else:
            programs = [self._vllm("server", ["serve"], entry, environment | frontend | _confinement(allotment, 0))]
        self.flags = command.masked(programs[0].words[2:])
        if entry.render_server:
            programs.append(self._vllm("render", ["launch", "render"], entry, environment))
            self.render_url = programs[-1].url
        return programs

    def _rust_environment(self) -> dict[str, str]:
        given = os.environ.get("VLLM_RUST_FRONTEND_PATH", "auto")
        binary = str(install_rust_frontend(self.installation, self._say)) if given == "auto" else given
        return {"VLLM_USE_RUST_FRONTEND": "1", "VLLM_RUST_FRONTEND_PATH": binary}

    def _fetch_weights(self) -> tuple[ModelEntry, bool]:
        """The entry at the commit that was fetched, and whether the hub is out of reach."""
        entry = self.entry
        if not entry.on_hub or command.has_dummy_weights(self._given_flags):
            return entry, False
        revision = command.at_given_revision(entry, self._given_flags).revision
        snapshot = download_weights(entry.source, revision, self._say, self._demand.missing)
        # Unpinned, the server could gather its files from two commits.
        return replace(entry, revision=snapshot.commit), snapshot.offline

    @cached_property
    def _demand(self) -> Demand:
        return demand_of(self.entry, self._facts, self._extra_flags, self._say)

    def _choose_place(self) -> Allotment:
        return self._demand.allot(None if self.installation.cpu else gpu_names())

    def _allot(self) -> Allotment:
        """Just before the first start, since a GPU may have been taken during a download. A restart keeps its GPUs."""
        if self._allotment is None:
            self._allotment = self._choose_place()
            self.warnings = self._allotment.warnings
            for warning in self.warnings:
                self._say(warning)
        ours = [name for gpus in self._allotment.gpus for name in gpus]
        self._gpus_held = sorted(set(ours) - set(busy_gpus(ours))) if ours else []
        return self._allotment

    def _workers(self, entry: ModelEntry, environment: dict[str, str], allotment: Allotment) -> list[Program]:
        first, second = (
            self._vllm(role, ["serve"], entry, environment | _confinement(allotment, nth))
            for nth, role in enumerate(_WORKERS)
        )
        # vLLM sizes its KV cache by how the GPU's free memory changes, which a neighbour's start would upset.
        return [first, replace(second, after=first) if allotment.shared else second]

    def _vllm(self, role: str, subcommand: list[str], entry: ModelEntry, environment: dict[str, str]) -> Program:
        location, port = model_location(entry), self._ports[role]
        arguments = command.serve_arguments(
            self.installation, entry, self._facts, self._extra_flags, location=location, port=port
        )
        name = f"vLLM {self.installation.version}" + f" ({role})" * (role != "server")
        words = [str(self.installation.executable), *subcommand, *arguments]
        return Program(name, self._url(role), words, environment, self._log_of(role))

    def _router(self, executable: Path) -> Program:
        ports = self._ports
        arguments = command.router_arguments(
            self.worker_urls, port=ports["server"], metrics_port=ports["router-metrics"]
        )
        environment = command.router_environment(os.environ)
        return Program("vllm-router", self.url, [str(executable), *arguments], environment, self.log_path)

    def _url(self, role: str) -> str:
        return f"http://{command.HOST}:{self._ports[role]}"

    def _log_of(self, role: str) -> Path:
        return self.log_path if role == "server" else self.log_path.with_stem(f"{self.log_path.stem}-{role}")

    def _bring_up(self) -> None:
        with working(self._say, f"Starting vLLM {self.installation.version} with {self.entry.name}", "") as work:
            work.task.expect(None, self._last_start)
            self._spawn_and_wait(work)
        self._last_start = work.task.seconds
        mention(self._say, f"vLLM is ready at {self.url} after {self._last_start:.0f} s")

    def _spawn_and_wait(self, work: Work) -> None:
        waiting = list(self._programs)
        with httpx.Client(trust_env=False, timeout=2) as client:
            while waiting:
                for program in waiting:
                    if program.process is None and program.after not in waiting:
                        mention(
                            self._say, f"Starting {program.name} with {self.entry.name}; its log is {program.log_path}"
                        )
                        program.spawn(command.secrets(self._given_flags, os.environ))
                time.sleep(_POLL_SECONDS)
                waiting = [each for each in waiting if not (each.process and _healthy(client, each.url))]
                for program in self._programs:
                    if reason := program.why_hopeless(healthy=program not in waiting):
                        raise self._failure(program, reason)
                if waiting and (log := waiting[0].log):
                    work.report(log.latest)

    def _failure(self, program: Program, reason: str) -> ConformanceError:
        killed = program.killing  # Our own signal must not be taken for the cause.
        self.stop()
        error = "" if killed or not program.log else program.log.last_error()
        failure = with_the_error(f"{program.name} did not start: {reason}", error)
        return ConformanceError(f"{failure} Its full log is {program.log_path}.")


def require_gpus(entry: ModelEntry, installation: Installation) -> None:
    """Refuse an entry that this machine and build cannot serve, before its weights are fetched."""
    require_gpu_count(entry, installation.cpu)


def _confinement(allotment: Allotment, nth: int) -> dict[str, str]:
    """vLLM takes the first GPUs that it sees. If those are the right ones, the user's list stays as it is."""
    if not allotment.gpus or allotment.named_by_flag:
        return {}
    gpus = allotment.gpus[nth]
    has_neighbour = len(allotment.gpus) > 1 and not allotment.shared
    as_it_is = gpus == gpu_names()[: len(gpus)] and not has_neighbour
    return gpu_numbering() | ({} if as_it_is else {VISIBLE: ",".join(gpus)})


def _healthy(client: httpx.Client, url: str) -> bool:
    try:
        return client.get(f"{url}/health").status_code == httpx.codes.OK
    except httpx.HTTPError:
        return False


def _free_ports(count: int) -> list[int]:
    """All are held until the last is found, so they differ."""
    with ExitStack() as held:
        probes = [held.enter_context(socket.create_server((command.HOST, 0))) for _ in range(count)]
        return [int(probe.getsockname()[1]) for probe in probes]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
