"""Real vLLM servers with miniature models, started on first use."""

import json
import os
import shlex
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from miniature_vlm import miniature_vlm
from proofs import Prover, needs_the_model
from proxy import proxy
from runs import VLLM, VLLM_WITH_ROUTING, finish, start

from vllm_conformance.servers.catalog import resolve_model
from vllm_conformance.servers.install import install
from vllm_conformance.servers.launch import ManagedServer
from vllm_conformance.servers.model_facts import load_model_facts

SERVERS = {
    "dense": ("mini-qwen3", None, []),
    "processed": ("mini-qwen3", "processed", []),
    "preemption": ("mini-qwen3", "preemption", []),
    "ngram": ("mini-qwen3", "ngram", []),
    "moe": ("mini-qwen3-moe", None, []),
    "vlm": (miniature_vlm, None, ["--max-model-len", "512"]),
    "smolvlm": ("smolvlm", None, []),
    "rust": ("mini-qwen3", "rust", []),
    "router": ("mini-qwen3", "router", []),
    "render-server": ("mini-qwen3", "render-server", []),
}
"""The model, or what builds it, with the variant and further flags."""

EXTENDED = {"smolvlm", "rust", "render-server"}
"""Their tests run only with `-m extended`, which keeps the test command short."""


def model_of(name):
    """For `--model`."""
    model = SERVERS[name][0]
    return str(model()) if callable(model) else model


def entry_of(name):
    return resolve_model(model_of(name)).with_variant(SERVERS[name][1])


def forking(installation, executable):
    """The same vLLM, which starts in half the time."""
    script = Path(__file__).with_name("forking_vllm.py")
    executable.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, [installation.python, script]))} "$@"\n')
    executable.chmod(0o755)
    return replace(installation, executable=executable)


class RealServers(ExitStack):
    def __init__(self, logs):
        super().__init__()
        self._logs = logs
        self._urls = json.loads(os.environ.get("VLLM_CONFORMANCE_TEST_URLS", "{}"))
        self._companions, self._provers = {}, {}

    def url(self, name):
        """Only the latest server is kept, since each holds about 2.5 GB."""
        if name not in self._urls:
            entry, flags = entry_of(name), SERVERS[name][2]
            installation = forking(install(VLLM_WITH_ROUTING if name == "moe" else VLLM, print), self._logs / name)
            server = ManagedServer(
                installation, entry, load_model_facts(entry, []), flags, self._logs / f"{name}.log", print
            )
            self.close()
            self._urls[name] = self.enter_context(server).url
            self.callback(self._urls.pop, name)
            self._companions[name] = [f"--worker-url={url}" for url in server.worker_urls]
            self._companions[name] += [f"--render-url={server.render_url}"] if server.render_url else []
        return self._urls[name]

    def companions(self, name):
        """The flags that name its workers or render server. For a running one, the URLs' `NAME flags` has them."""
        self.url(name)
        return self._companions.get(name) or self._urls.get(f"{name} flags", [])

    def prover(self, name):
        url = self.url(name)
        if (name, url) not in self._provers:
            flags = [flag.partition("=") for flag in self.companions(name)]
            workers = [value for flag, _, value in flags if flag == "--worker-url"]
            scratch = Path(tempfile.mkdtemp(dir=self._logs))
            self._provers[name, url] = Prover(url, entry_of(name), workers, scratch)
        return self._provers[name, url]

    def run_behind(self, fault, folder, whole_suite=False):
        """A run through a proxy with this fault. A rare one gets the nightly profile."""
        words = ["--profile", "nightly" if fault.rare else "quick", "--disruptive", "--seed", 0]
        words += ["--failures", folder.with_name(f"{folder.name}-failures")]
        if not whole_suite:
            words += ["--only", fault.clause, "--workers", 0]
        if whole_suite or needs_the_model(fault):
            words += ["--model", model_of(fault.server)]
        words += self.companions(fault.server)
        with proxy(self.url(fault.server), fault.edit, fault.every_path) as url:
            words += [flag.format(url=url) for flag in fault.flags]
            return finish(start(folder, "--url", url, *words, env=fault.environment), folder)
