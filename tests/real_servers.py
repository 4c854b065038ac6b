"""Real vLLM servers with miniature models, started on first use."""

import json
import os
from contextlib import ExitStack

from proxy import proxy
from runs import VLLM, VLLM_WITH_ROUTING, finish, start

from vllm_conformance.runner.suites import all_clauses
from vllm_conformance.servers.catalog import resolve_model
from vllm_conformance.servers.install import install
from vllm_conformance.servers.launch import ManagedServer
from vllm_conformance.servers.model_facts import load_model_facts

SERVERS = {
    "dense": ("mini-qwen3", None, []),
    "processed": ("mini-qwen3", "processed", []),
    "preemption": ("mini-qwen3", "preemption", []),
    "ngram": ("mini-qwen3", "ngram", []),
    "wrong-rope": (
        "mini-qwen3",
        None,
        ["--hf-overrides", '{"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}'],
    ),
    "moe": ("mini-qwen3-moe", None, []),
    "vlm": ("smolvlm", None, []),
    "rust": ("mini-qwen3", "rust", []),
    "router": ("mini-qwen3", "router", []),
    "render-server": ("mini-qwen3", "render-server", []),
}
"""The entry, variant and further flags of each."""

EXTENDED = {"vlm", "rust", "router", "render-server"}
"""Their tests run only with `-m extended`, which keeps the test command short."""

_NEEDING_FACTS = {
    clause.id
    for clause in all_clauses()
    if {"model_facts", "reference", "routed_experts", "chat_template", "images"} & set(clause.needs)
}


class RealServers(ExitStack):
    def __init__(self, logs):
        super().__init__()
        self._logs = logs
        self._urls = json.loads(os.environ.get("VLLM_CONFORMANCE_TEST_URLS", "{}"))
        self._companions = {}
        self._latest_other = self.enter_context(ExitStack())

    def url(self, name):
        """Only the dense server and the latest other one are kept, since each holds about 2.5 GB."""
        if name not in self._urls:
            model, variant, flags = SERVERS[name]
            entry = resolve_model(model).with_variant(variant)
            installation = install(VLLM_WITH_ROUTING if name == "moe" else VLLM, print)
            server = ManagedServer(
                installation, entry, load_model_facts(entry, []), flags, self._logs / f"{name}.log", print
            )
            owner = self if name == "dense" else self._latest_other
            if name != "dense":
                owner.close()
            self._urls[name] = owner.enter_context(server).url
            owner.callback(self._urls.pop, name)
            self._companions[name] = [f"--worker-url={url}" for url in server.worker_urls]
            self._companions[name] += [f"--render-url={server.render_url}"] if server.render_url else []
        return self._urls[name]

    def companions(self, name):
        """The flags that name its workers or render server. For a running one, the URLs' `NAME flags` has them."""
        self.url(name)
        return self._companions.get(name) or self._urls.get(f"{name} flags", [])

    def run_behind(self, fault, folder, whole_suite=False):
        """A run through a proxy with this fault. A rare one gets the nightly profile."""
        words = ["--profile", "nightly" if fault.rare else "quick", "--disruptive", "--seed", 0]
        words += ["--failures", folder.with_name(f"{folder.name}-failures")]
        if not whole_suite:
            words += ["--only", fault.clause, "--workers", 0]
        if whole_suite or fault.with_model or fault.clause in _NEEDING_FACTS:
            words += ["--model", SERVERS[fault.server][0]]
        words += self.companions(fault.server)
        with proxy(self.url(fault.server), fault.edit, fault.every_path) as url:
            words += [flag.format(url=url) for flag in fault.flags]
            return finish(start(folder, "--url", url, *words, env=fault.environment), folder)
