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
from made_up_machine import give_gpus
from runs import VLLM, finish, start

from vllm_conformance.contract.model_facts import ModelFacts
from vllm_conformance.errors import ConformanceError
from vllm_conformance.servers import launch
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.servers.install import Installation
from vllm_conformance.servers.launch import ManagedServer
from vllm_conformance.servers.server_log import ServerLog, root_error

FACTS = ModelFacts(8, 8, 0, [0], [0], "bfloat16", False, {}, [])
SURVIVED = '(Worker pid=2) AttributeError: old\nINFO:     127.0.0.1:5 - "POST /v1/completions HTTP/1.1" 200 OK'
RAISED = "(EngineCore pid=1) ERROR 01-02 03:04:05 [core.py:1] EngineCore encountered a fatal error."


@pytest.fixture
def managed(tmp_path, monkeypatch):
    executable = tmp_path / "vllm"
    executable.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{Path(__file__).with_name("stand_in_vllm.py")}" "$@"')
    executable.chmod(0o755)
    monkeypatch.setattr(launch, "install_router", lambda say: executable)
    monkeypatch.setattr(launch, "install_rust_frontend", lambda installation, say: Path("/cached/vllm-rs"))

    def managed(*flags, on_cpu=True, **entry_keys):
        installation = Installation(Path(sys.executable), executable, "0.32.0", cpu=on_cpu)
        entry = replace(ModelEntry("m", str(tmp_path)), **entry_keys)
        return ManagedServer(installation, entry, FACTS, flags, tmp_path / "server.log", print)

    return managed


def logged_pids(server):
    return [int(pid) for pids in re.findall(r"pids (\d+) (\d+)", all_logs(server)) for pid in pids]


def all_logs(server):
    return "".join(path.read_text() for path in sorted(server.log_path.parent.glob("server*.log")))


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


def test_a_slow_start_shows_progress(managed, monkeypatch, capsys):
    answers = iter([False, True])
    monkeypatch.setattr(launch, "_healthy", lambda client, url: next(answers))
    monkeypatch.setattr("vllm_conformance.progress._FIRST_SILENCE", 0)
    with managed():
        assert re.search(r"^Starting vLLM .* \(\d+ s so far\)", capsys.readouterr().out, re.MULTILINE)


def test_a_router_its_workers_and_a_render_server_restart_and_end_together(managed):
    with managed(frontend="router", render_server=True) as server:
        urls = [server.url, *server.worker_urls, server.render_url]
        worker = logged_pids(server)[4]
        os.kill(worker, signal.SIGKILL)
        assert ends(worker) and server.exit_status() == -signal.SIGKILL
        server.restart()
        assert [server.url, *server.worker_urls, server.render_url] == urls and server.exit_status() is None
        assert [httpx.get(f"{url}/health", trust_env=False).status_code for url in set(urls)] == [200] * 4
    assert len(logged_pids(server)) == 16 and all(map(ends, logged_pids(server)))
    assert "--prometheus-host 127.0.0.1" in server.log_path.read_text()


def test_one_failed_program_stops_the_others(managed):
    server = managed("--crash-render", render_server=True)
    with pytest.raises(ConformanceError, match=r"(?s)\(render\) did not start.*server-render\.log"):
        server.start()
    assert all(map(ends, logged_pids(server)))


def test_the_rust_frontend_gets_its_binary(managed, monkeypatch):
    monkeypatch.delenv("VLLM_RUST_FRONTEND_PATH", raising=False)
    with managed(frontend="rust") as server:
        assert "rust /cached/vllm-rs" in all_logs(server)


@pytest.mark.parametrize(("gpus", "sets"), [("4567", ["4,5", "6,7"]), ("456", ["None", "None"])])
def test_workers_get_their_own_gpus_or_a_share(managed, monkeypatch, gpus, sets):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(launch, "gpu_names", lambda: list(gpus))
    with managed("-tp", "2", frontend="router", on_cpu=False) as server:
        assert re.findall(r"gpus (\S+) rust", all_logs(server))[:2] == sets
    assert ("--gpu-memory-utilization" in server.flags) == (len(gpus) < 4)


@pytest.mark.parametrize(("visible", "seen"), [(None, "1"), ("0,2", "2"), ("2,1", "2,1")])
def test_a_busy_gpu_is_left_alone_and_a_restart_keeps_its_own(managed, tmp_path, monkeypatch, visible, seen):
    give_gpus(tmp_path, monkeypatch, [70, 0, 0], visible=visible)
    with managed(on_cpu=False) as server:
        give_gpus(tmp_path, monkeypatch, [0, 0, 0], visible=visible)
        server.restart()
    assert re.findall(r"gpus (\S+) rust", all_logs(server)) == [seen, seen]


@pytest.mark.parametrize(
    ("number", "how"), [(signal.SIGKILL, "SIGKILL, perhaps for lack of memory"), (signal.SIGTERM, "SIGTERM")]
)
def test_a_death_by_signal_is_not_blamed_on_an_old_error(managed, number, how):
    with managed() as server:
        assert server.death() is None
        pid = logged_pids(server)[0]
        os.kill(pid, number)
        assert ends(pid) and server.exit_status() == -number
        assert "ValueError" in all_logs(server)
        assert (server.death(), server.last_error()) == (f"vLLM 0.32.0 was killed by {how}.", "")


def test_a_start_that_is_killed_is_not_blamed_on_an_old_error(managed):
    with pytest.raises(ConformanceError, match=r"did not start: it was killed by SIGKILL[^:]*\. Its full log"):
        managed("--get-killed").start()


def test_a_restarted_server_is_not_blamed_for_the_death_before(tmp_path):
    for error in ("IndexError: before", "MemoryError"):
        with contextlib.closing(ServerLog(tmp_path / "log", [])) as log:
            log.write(RAISED)
            log.write(f"(EngineCore pid=1) {error}")
    assert (log.engine_ended, log.last_error()) == (True, "MemoryError")


@pytest.mark.parametrize("flag", ["--crash", "--lose-engine"])
def test_a_failed_start_shows_the_error_and_the_log(managed, flag):
    server = managed(flag)
    with pytest.raises(ConformanceError, match=r"shows: ValueError: no room for the KV cache\. .*server\.log"):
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
        (
            f"{SURVIVED}\n{RAISED}\n(EngineCore pid=1) IndexError: new\nengine core exited unexpectedly",
            "IndexError: new",
        ),
        (
            f"{SURVIVED}\n(APIServer pid=3) WARNING 01-02 03:04:05 [a.py:1] MPClient: engine core exited unexpectedly",
            "An engine process ended without an error of its own: a signal killed it, perhaps for lack of memory.",
        ),
        (
            f"{SURVIVED}\nWorker proc VllmWorker-0 died unexpectedly (exit code: -11), shutting down\n{RAISED}",
            "An engine process was killed by SIGSEGV.",
        ),
    ],
)
def test_the_root_error_is_found(log, expected):
    assert root_error(log.splitlines()) == expected


@pytest.mark.extended
@pytest.mark.server("its own")
def test_an_engine_that_is_killed_in_a_run_is_said_to_be(tmp_path):
    process = start(tmp_path, "--vllm", VLLM, "--model", "mini-qwen3", "--only", "isolation,sampling")
    next(line for line in process.stdout if line.startswith("Running"))
    next(each for each in psutil.Process(process.pid).children(recursive=True) if "EngineCore" in each.name()).kill()
    result = finish(process, tmp_path)
    assert result.status == 2, result.output
    assert "a signal killed it, perhaps for lack of memory" in " ".join(result.report["problems"]), result.output
