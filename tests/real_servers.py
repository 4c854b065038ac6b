"""Real vLLM servers with miniature models, started on first use.

VLLM_CONFORMANCE_TEST_URLS gives running ones instead, as a JSON object from the names in this file to URLs. For noise
and engine faults, they need `tests/engine_plugin` on their PYTHONPATH.
"""

import json
import os
import shlex
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import httpx
import pytest
from engine_plugin.engine_faults import weights as weight_faults
from miniature_vlm import miniature_vlm
from packaging.version import Version
from proofs import DECLARED, Prover, needs_the_model
from proxy import proxy
from runs import VLLM, VLLM_WITH_ROUTING, finish, start

from vllm_conformance.contract.target import release_of
from vllm_conformance.probe.adapters import RUNTIME_LOADING
from vllm_conformance.servers import transfer_engine
from vllm_conformance.servers.catalog import resolve_model
from vllm_conformance.servers.install import install
from vllm_conformance.servers.launch import ManagedServer
from vllm_conformance.servers.model_facts import load_model_facts, model_location

SERVERS = {
    "dense": ("mini-qwen3", "tools", transfer_engine.FLAGS),
    "processed": ("mini-qwen3", "processed", []),
    "preemption": ("mini-qwen3", "preemption", []),
    "ngram": ("mini-qwen3", "ngram", []),
    "fp8-cache": ("mini-qwen3", None, ["--kv-cache-dtype", "fp8"]),
    "lora": ("mini-qwen3", "lora", []),
    "moe": ("mini-qwen3-moe", None, transfer_engine.FLAGS),
    "long": ("mini-qwen3-long", None, []),
    "vlm": (miniature_vlm, None, ["--max-model-len", "512"]),
    "smolvlm": ("smolvlm", None, []),
    "rust": ("mini-qwen3", "rust", []),
    "router": ("mini-qwen3", "router", []),
    "render-server": ("mini-qwen3", "render-server", []),
    "sampling-mask": ("mini-qwen3", "sampling-mask", []),
    "trace-replay": ("mini-qwen3", "trace-replay", []),
}
"""The model, or what builds it, with the variant and further flags."""

ON_RUNNER_V2 = {"sampling-mask", "trace-replay"}
EXTENDED = {*ON_RUNNER_V2, "long", "smolvlm", "rust", "render-server"}
"""Their tests run only with `-m extended`, which keeps the test command short."""


GPU_NOISE = 0.04
"""On each logit."""


def model_of(name):
    """For `--model`."""
    model = SERVERS[name][0]
    return str(model()) if callable(model) else model


def entry_of(name):
    return resolve_model(model_of(name)).with_variant(SERVERS[name][1])


def forking(installation, executable):
    """The same vLLM, which starts in half the time and has the tests' plugin."""
    tests = Path(__file__).parent
    plugins = f"{tests / 'engine_plugin'}{os.pathsep}{transfer_engine.FOLDER}"
    script = "interpreted_vllm.py" if executable.name in ON_RUNNER_V2 and installation.cpu else "forking_vllm.py"
    words = ["env", f"PYTHONPATH={plugins}", installation.python, tests / script]
    executable.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
    executable.chmod(0o755)
    return replace(installation, executable=executable)


class RealServers(ExitStack):
    def __init__(self, logs):
        super().__init__()
        self._logs = logs
        self._urls = json.loads(os.environ.get("VLLM_CONFORMANCE_TEST_URLS", "{}"))
        self._given = set(self._urls)
        self._companions, self._provers = {}, {}

    def serving(self, name, model, flags, variant=None, spec=VLLM):
        """A server that starts when it is entered."""
        entry, installation = resolve_model(model).with_variant(variant), install(spec, print)
        if flags == transfer_engine.FLAGS and release_of(installation.version) < Version(transfer_engine.FIRST_RELEASE):
            flags = []
        facts, log = load_model_facts(entry, []), self._logs / f"{name}.log"
        environment = {RUNTIME_LOADING: "1"} if variant == "lora" else {}
        return ManagedServer(forking(installation, self._logs / name), entry, facts, flags, log, print, environment)

    def url(self, name):
        """Only the latest server is kept, since each holds about 2.5 GB."""
        if name not in self._urls:
            spec = VLLM_WITH_ROUTING if name == "moe" else VLLM
            server = self.serving(name, model_of(name), SERVERS[name][2], SERVERS[name][1], spec)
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

    def _workers(self, name):
        flags = [flag.partition("=") for flag in self.companions(name)]
        return [value for flag, _, value in flags if flag == "--worker-url"]

    @contextmanager
    def under(self, name, noise=GPU_NOISE, fault=None):
        """Yields its URL, while its engine has this noise and this fault of `engine_plugin/`."""

        def tell(**conditions):
            for url in self._workers(name) or [self.url(name)]:
                body = {"method": "set_conditions", "kwargs": conditions}
                answer = httpx.post(f"{url}/collective_rpc", json=body, timeout=60, trust_env=False)
                if answer.is_error and name in self._given:
                    pytest.skip("This server was started without tests/engine_plugin on its PYTHONPATH.")
                answer.raise_for_status()
                if fault:  # Blocks from before must not hide it, nor its own outlast it.
                    httpx.post(f"{url}/reset_prefix_cache", timeout=60, trust_env=False).raise_for_status()

        if not (noise or fault):
            yield self.url(name)
            return
        tell(noise=str(noise), fault=fault or "")
        try:
            yield self.url(name)
        finally:
            spoils_weights = name == "dense" and fault in vars(weight_faults)
            tell(wipe="yes" * spoils_weights)
            if spoils_weights:
                self.reload(model_location(entry_of(name)))

    def reload(self, folder):
        """The dense server gets these weights, and that path for a reload without one."""
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        for path in ("/pause", "/collective_rpc", "/resume"):
            httpx.post(self.url("dense") + path, json=body, timeout=60, trust_env=False).raise_for_status()

    def judge(self, fault, noise):
        """The fault's clause alone, in this process."""
        return self.prover(fault.server, noise).judge(fault)

    def prover(self, name, noise):
        url = self.url(name)
        if (key := (name, url, noise)) not in self._provers:
            scratch, under = Path(tempfile.mkdtemp(dir=self._logs)), partial(self.under, name, noise)
            self._provers[key] = Prover(url, entry_of(name), self._workers(name), scratch, under)
        return self._provers[key]

    def run_behind(self, fault, folder, whole_suite=False, noise=0):
        """A run through a proxy with this fault. A rare one gets the nightly profile."""
        profile = "nightly" if fault.rare else "deep" if "deep" in DECLARED[fault.clause].clause.needs else "quick"
        words = ["--profile", profile, "--disruptive", "--seed", 0]
        words += ["--failures", folder.with_name(f"{folder.name}-failures")]
        if not whole_suite:
            words += ["--only", fault.clause, "--workers", 0]
        if whole_suite or needs_the_model(fault):
            words += ["--model", model_of(fault.server)]
        if "checkpoints" in DECLARED[fault.clause].clause.needs:
            words += ["--weights", "auto"]
        if fault.server == "lora":
            words += ["--adapter", "auto"]
        words += self.companions(fault.server)
        with (
            self.under(fault.server, noise, fault.in_engine) as real,
            proxy(real, fault.edit, fault.every_path) as url,
        ):
            words += [flag.format(url=url) for flag in fault.flags]
            return finish(start(folder, "--url", url, *words, env=fault.environment), folder)
