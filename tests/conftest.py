import contextlib
import itertools
import os

import pytest
from runs import VLLM, finish, start

from vllm_conformance.servers.catalog import resolve_model
from vllm_conformance.servers.install import install
from vllm_conformance.servers.launch import ManagedServer
from vllm_conformance.servers.model_facts import load_model_facts


@pytest.fixture(scope="session")
def serve(tmp_path_factory):
    @contextlib.contextmanager
    def serving(model, *flags, spec=VLLM):
        entry = resolve_model(model)
        log = tmp_path_factory.mktemp("server") / "server.log"
        with ManagedServer(install(spec, print), entry, load_model_facts(entry, []), flags, log, print) as server:
            yield server.url

    return serving


@pytest.fixture(scope="session")
def miniature(serve):
    """The URL of a real vLLM that serves mini-qwen3."""
    if url := os.environ.get("VLLM_CONFORMANCE_TEST_URL"):
        yield url
        return
    with serve("mini-qwen3") as url:
        yield url


@pytest.fixture
def run(tmp_path):
    folders = (tmp_path / f"run-{number}" for number in itertools.count())

    def run_command(*arguments, folder=None, **options):
        folder = folder or next(folders)
        return finish(start(folder, *arguments, **options), folder)

    return run_command
