"""A run that loses its server, or is told to stop, never passes and keeps what it has."""

import itertools
import signal
import threading

import psutil
import pytest
from proxy import Hangup, Raw, proxy
from runs import VLLM, finish, start

pytestmark = pytest.mark.live


def after(count, then):
    """Healthy for `count` generations; from then on every path gets `then`."""
    calls, broken = itertools.count(), threading.Event()

    def fault(call):
        if call.route and next(calls) >= count:
            broken.set()
        return then(call) if broken.is_set() else None

    return fault


def hang_up(call):
    raise Hangup


def assert_incomplete_with_results(result, cause):
    assert (result.status, result.report["verdict"]) == (2, "incomplete"), result.output
    assert cause in result.report["problems"][0]
    assert "Traceback" not in result.output
    assert result.having("not-run")
    assert result.report["requests"] > 0
    assert "<error" in (result.folder / "junit.xml").read_text()


@pytest.mark.parametrize("then", [hang_up, lambda call: Raw(500)], ids=["process", "engine"])
def test_a_server_that_dies(run, miniature, then):
    with proxy(miniature, after(60, then), every_path=True) as url:
        result = run("--url", url)
    assert_incomplete_with_results(result, "The server died")
    assert result.outcomes["shape.schema"] == "pass"


def test_an_engine_that_hangs_behind_a_healthy_frontend(run, miniature):
    released = threading.Event()
    with proxy(miniature, after(60, lambda call: released.wait())) as url:
        result = run("--url", url, "--timeout", 10)
        released.set()
    assert_incomplete_with_results(result, "The server hangs")


def test_one_reset_connection_is_not_a_finding(run, miniature):
    calls = itertools.count()
    with proxy(miniature, lambda call: hang_up(call) if next(calls) == 25 else None) as url:
        assert run("--url", url, "--only", "shape.accepted").status == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_mid_run(miniature, tmp_path, number):
    process = start(tmp_path, "--url", miniature)
    next(line for line in process.stdout if "pass" in line)
    process.send_signal(number)
    result = finish(process, tmp_path)
    assert_incomplete_with_results(result, number.name)
    assert result.having("pass")


def test_sigterm_stops_a_server_that_is_still_starting(tmp_path):
    process = start(tmp_path, "--vllm", VLLM, "--model", "mini-qwen3")
    next(line for line in process.stdout if "Still starting" in line)
    children = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    finish(process, tmp_path).assert_refused("SIGTERM")
    _, alive = psutil.wait_procs(children, timeout=10)
    assert children
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
