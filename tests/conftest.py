import itertools

import pytest
from real_servers import EXTENDED, RealServers
from runs import finish, start

import vllm_conformance.families  # noqa: F401  It registers the known faults' symptoms.


def server_of(item):
    mark = item.get_closest_marker("server")
    return mark.args[0] if mark else "dense"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker goes through the other servers, starting each once. The rest is shared out by file."""
    items.sort(key=server_of)
    for item in items:
        if server_of(item) in EXTENDED:
            item.add_marker(pytest.mark.extended)
        item.add_marker(pytest.mark.xdist_group(item.path.stem if server_of(item) == "dense" else "other-servers"))


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    with RealServers(tmp_path_factory.mktemp("servers")) as started:
        yield started


@pytest.fixture
def miniature(servers, request):
    """The URL of a real vLLM: the one that the test's `server` mark names, or else one with mini-qwen3."""
    return servers.url(server_of(request.node))


@pytest.fixture
def run(tmp_path):
    folders = (tmp_path / f"run-{number}" for number in itertools.count())

    def run_command(*arguments, folder=None, **options):
        folder = folder or next(folders)
        return finish(start(folder, *arguments, **options), folder)

    return run_command
