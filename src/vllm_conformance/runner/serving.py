"""The server of a run: one that the run installs, starts and stops, or someone else's."""

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

from vllm_conformance.contract.clause import names_in
from vllm_conformance.contract.model_facts import ModelFacts
from vllm_conformance.errors import ConformanceError
from vllm_conformance.options import RunOptions
from vllm_conformance.probe import Setup
from vllm_conformance.probe.vocabulary import texts_to_encode
from vllm_conformance.results.report import RELOAD
from vllm_conformance.runner.provision import Provision
from vllm_conformance.servers.catalog import ModelEntry, resolve_model
from vllm_conformance.servers.command import check_flags, overridden, serve_environment
from vllm_conformance.servers.fit import demand_of, require_gpu_count
from vllm_conformance.servers.gpus import gpu_count, gpu_names
from vllm_conformance.servers.install import Installation, install, is_cpu_build, require_runnable
from vllm_conformance.servers.launch import ManagedServer
from vllm_conformance.servers.model_facts import load_model_facts
from vllm_conformance.servers.offered_flags import listing_flags
from vllm_conformance.servers.process import Say
from vllm_conformance.wire.address import api_key_from_environment, base_url
from vllm_conformance.wire.connection import Connection

_SHARE_FOR_ROLLOUTS = {False: 0.8, True: 0.5}
"""Of `--budget`, by whether the run is a nightly one."""


class Serving:
    def __init__(self, options: RunOptions, say: Say) -> None:
        self._options = options
        self._say = say
        self._resources = ExitStack()
        self.url = ""
        self.api_key: str | None = None
        self.entry: ModelEntry | None = None
        self.managed: ManagedServer | None = None
        self.offered_flags: dict[str, str] = {}
        self._is_watched = False

    def read_options(self) -> None:
        """Refuses what was mistyped. It reaches no server, index or hub."""
        options = self._options
        self.api_key = api_key_from_environment()
        if options.url is not None:
            self.url = base_url(options.url)
            self.entry = self._resolve(cpu=False) if options.model else None
            return
        if options.vllm is None and find_spec("vllm") is None:
            raise ConformanceError("Give --url for a running server, or --vllm for a release to install and start.")
        check_flags(options.server_flags)
        self.entry = self._resolve(cpu=not options.model and self._serves_on_cpu())

    def prepare(self) -> Installation | None:
        """Returns the vLLM to start, if there is one. What this machine cannot serve is refused before the install."""
        if self._options.url is not None:
            return None
        assert self.entry
        require_runnable(self._spec, self._say)
        require_gpu_count(self.entry, cpu := self._serves_on_cpu())
        assert self.model
        demand_of(self.entry, self.model, self._options.server_flags, self._say).allot(None if cpu else gpu_names())
        return install(self._spec, self._say)

    @property
    def _spec(self) -> str:
        return self._options.vllm or sys.prefix

    def _serves_on_cpu(self) -> bool:
        return not gpu_count() or is_cpu_build(self._spec, beside_gpus=True)

    def _resolve(self, cpu: bool) -> ModelEntry:
        return resolve_model(self._options.model, self._options.models, cpu=cpu).with_variant(self._options.variant)

    @cached_property
    def model(self) -> ModelFacts | None:
        return load_model_facts(self.entry, texts_to_encode(), self._say) if self.entry else None

    def start(self, installation: Installation, log: Path, provisions: Sequence[Provision] = ()) -> ManagedServer:
        assert self.entry and self.model
        flags = [flag for each in provisions for flag in each.flags]
        entry = replace(self.entry, flags=tuple(overridden(flags, by=self.entry.flags)))
        added = {name: value for each in provisions for name, value in each.environment.items()}
        managed = ManagedServer(installation, entry, self.model, self._options.server_flags, log, self._say, added)
        with listing_flags(installation, serve_environment(installation, self.entry, os.environ, cores=1)) as offered:
            self._resources.enter_context(managed)
            self.offered_flags = offered()
        self.managed, self.url, self.api_key = managed, managed.url, managed.api_key
        return managed

    @property
    def setup(self) -> Setup:
        options, companions = self._options, self.managed or self._options
        named = {name.partition(".")[0] for name in names_in(options.only) - {"rollout.own-traffic"}}
        return Setup(
            entry=self.entry,
            has_key=self.api_key is not None,
            disruptive=options.disruptive or options.url is None,
            timeout=options.timeout,
            server_flags=self.managed.flags if self.managed else (),
            render_url=companions.render_url,
            worker_urls=companions.worker_urls,
            keeps_weights=options.url is not None and not options.weights and RELOAD not in names_in(options.only),
            sizes_rollouts=options.deep and (not options.only or "rollout" in named),
            rollout_seconds=options.budget and 60 * options.budget * _SHARE_FOR_ROLLOUTS[options.nightly],
        )

    def watch(self, connection: Connection) -> None:
        """A gateway may never pass /health on, so only a server that was well at first can be found dead at the end."""
        self._is_watched = self.managed is None and connection.death() is None

    def look_last(self) -> str | None:
        """Someone else's server may have died of the last request, after it had answered it."""
        if not self._is_watched:
            return None
        with closing(Connection(self.url, self.api_key)) as connection:
            return connection.death()

    @property
    def death(self) -> str | None:
        """How our own server ended, if it has."""
        return self.managed.death() if self.managed else None

    def stop(self) -> None:
        self.managed, self._is_watched = None, False
        self._resources.close()
