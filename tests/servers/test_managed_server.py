import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import httpx
import psutil
import pytest

from vllm_conformance.errors import ConformanceError
from vllm_conformance.servers import launch
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.servers.install import Installation
from vllm_conformance.servers.launch import ManagedServer
from vllm_conformance.servers.model_facts import ModelFacts
from vllm_conformance.servers.server_log import root_error

FACTS = ModelFacts(8, 8, 0, [0], [0], "bfloat16", False, {}, [])


@pytest.fixture
def managed(tmp_path):
    executable = tmp_path / "vllm"
    executable.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{Path(__file__).with_name("stand_in_vllm.py")}" "$@"')
    executable.chmod(0o755)
    installation = Installation(Path(sys.executable), executable, "0.32.0", cpu=True)

    def managed(*flags, **entry_keys):
        entry = replace(ModelEntry("m", str(tmp_path)), **entry_keys)
        return ManagedServer(installation, entry, FACTS, flags, tmp_path / "server.log", print)

    return managed


def logged_pids(server):
    return [int(pid) for pid in re.search(r"pids (\d+) (\d+)", server.log_path.read_text()).groups()]


def ends(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        for _ in range(600):
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
            time.sleep(0.05)
        return False
    return True


def test_it_serves_and_then_ends_with_its_children(managed):
    with managed() as server:
        assert httpx.get(f"{server.url}/health", trust_env=False).status_code == 200
        assert server.exit_status() is None
    server.stop()
    assert all(map(ends, logged_pids(server)))


def test_a_death_is_noticed(managed):
    with managed() as server:
        pid = logged_pids(server)[0]
        os.kill(pid, signal.SIGKILL)
        assert ends(pid) and server.exit_status() == -signal.SIGKILL


@pytest.mark.parametrize("flag", ["--crash", "--lose-engine"])
def test_a_failed_start_shows_the_error_and_the_log(managed, flag):
    server = managed(flag)
    with pytest.raises(ConformanceError, match=r"\n  ValueError: no room for the KV cache\n.*server\.log"):
        server.start()
    assert all(map(ends, logged_pids(server)))


def test_an_interrupted_start_leaves_nothing(managed, monkeypatch):
    def interrupt_once_up(client, url, healthy=launch._healthy):
        if healthy(client, url):
            raise KeyboardInterrupt

    monkeypatch.setattr(launch, "_healthy", interrupt_once_up)
    server = managed()
    with pytest.raises(KeyboardInterrupt):
        server.start()
    assert all(map(ends, logged_pids(server)))


def test_children_do_not_outlive_a_killed_parent():
    script = (
        "from vllm_conformance.servers.process import ProcessGroup\n"
        "ProcessGroup(['sh', '-c', 'sleep 600 & echo $$ $!; wait'], on_line=print).wait(600)"
    )
    with subprocess.Popen([sys.executable, "-uc", script], stdout=subprocess.PIPE) as parent:
        pids = parent.stdout.readline().split()
        parent.kill()
    assert [ends(int(pid)) for pid in pids] == [True, True]


@pytest.mark.parametrize(("flags", "key"), [([], "hush-1"), (["--api-key", "hush\\2"], "hush\\2")])
def test_the_api_key_is_never_kept(managed, monkeypatch, flags, key):
    monkeypatch.setenv("VLLM_API_KEY", "hush-1")
    with managed(*flags) as server:
        assert server.api_key == key
    assert "hush" not in server.log_path.read_text() + " ".join(server.flags)


def test_too_few_gpus(managed):
    managed(gpus=1, cpu=True)
    with pytest.raises(ConformanceError, match="needs 2 GPUs"):
        managed(gpus=2)


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("usage: vllm\nvllm: error: unrecognized arguments: --x", "vllm: error: unrecognized arguments: --x"),
        ("(Worker pid=2) MemoryError\n(APIServer pid=1) RuntimeError: See root cause above.", "MemoryError"),
        ("WARNING 01-02 03:04:05 [a.py:1] ImportError: harmless\nOSError: real", "OSError: real"),
        (
            "ValidationError: 1 validation error\n  Value error, too long [type=x]\n  For further information",
            "ValidationError: 1 validation error\n  Value error, too long",
        ),
        ("Illegal instruction", "Illegal instruction"),
    ],
)
def test_the_root_error_is_found(log, expected):
    assert root_error(log.splitlines()) == expected
