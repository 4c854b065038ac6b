"""A run that loses its server, or is told to stop, never passes and keeps what it has."""

import itertools
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace

import psutil
import pytest
from faults.contract import alternatives_carry_the_sampled_id
from made_up import exchange
from proxy import Hangup, Raw, proxy
from runs import COMMAND, VLLM, finish, start

from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.runner.death import in_flight
from vllm_conformance.wire.exchange import read_exchanges

pytestmark = pytest.mark.live


def has_probed(scratch):
    return any(scratch.glob("**/target.json"))


def after(count, then, scratch):
    """Healthy for the probes of the run in `scratch` and `count` more generations; then every path gets `then`."""
    calls, broken = itertools.count(), threading.Event()

    def fault(call):
        if call.route and has_probed(scratch) and next(calls) >= count:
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
    assert sum(1 for _ in read_exchanges(StoredRun.open(result.folder).folder.exchanges)) == result.report["requests"]


def assert_names_the_requests_in_flight(result, state):
    finding = result.report["findings"][0]
    assert finding["observed"] == state
    assert finding["exchanges"]
    assert all(each["status"] != 200 and each["curl"] in result.output for each in finding["exchanges"])
    assert "curl " in (result.folder / "junit.xml").read_text()


def test_the_suspects_are_those_in_flight_in_any_process():
    def sent(name, started, ended, status, response="", **body):
        made = exchange({}, [], name)
        return replace(
            made,
            request=made.request | body,
            status=status,
            response=response,
            started=started,
            seconds=ended - started,
        )

    recording = [
        sent("gw0-refused-long-before", 1, 2, 500),
        sent("gw0-answered", 5, 6, 200),
        sent("gw0-met-the-death", 7, 10, None, "The server died: ..."),
        sent("gw1-dropped-on-purpose", 6, 7, None, "the client hung up"),
        sent("gw1-long", 3, 11, None, "abandoned"),
        sent("gw2-stream", 8, 10, 200, 'data: {"error": {}}', stream=True),
        sent("gw3-sent-too-late", 10.5, 11, None, "The server died: ..."),
    ]
    assert [each.id for each in in_flight(recording)] == ["gw1-long", "gw0-met-the-death", "gw2-stream"]


@pytest.mark.parametrize("then", [hang_up, lambda call: Raw(500)], ids=["process", "engine"])
def test_a_server_that_dies(run, miniature, tmp_path, then):
    with proxy(miniature, after(40, then, tmp_path), every_path=True) as url:
        result = run("--url", url, "--workers", 2)
    assert_incomplete_with_results(result, "The server died")
    assert result.outcomes["shape.schema"] == "pass"
    assert_names_the_requests_in_flight(result, "dead")


def test_a_server_that_dies_under_the_probes(run, miniature):
    def dies_of_several_choices(call):
        call.memory["dead"] = call.memory.get("dead") or call.params.get("n", 1) > 1
        return Raw(500) if call.memory["dead"] else None

    with proxy(miniature, dies_of_several_choices, every_path=True) as url:
        result = run("--url", url, "--workers", 0)
    assert result.status == 2, result.output
    (finding,) = result.report["findings"]
    assert any(each["request"]["sampling_params"].get("n") for each in finding["exchanges"])
    assert "curl " in (result.folder / "junit.xml").read_text()


@pytest.mark.parametrize(("was_well", "status"), [(True, 2), pytest.param(False, 0, marks=pytest.mark.extended)])
def test_a_server_that_dies_after_its_last_answer(run, miniature, tmp_path, was_well, status):
    """The other one stands behind a gateway that never passes /health on."""

    def ails(call):
        return Raw(503) if call.path == "/health" and (has_probed(tmp_path) or not was_well) else None

    with proxy(miniature, ails, every_path=True) as url:
        result = run("--url", url, "--only", "finish.immediate-stop", "--workers", 0)
    assert (result.status, result.outcomes) == (status, {"finish.immediate-stop": "pass"}), result.output
    assert ("The server died. After the last request" in " ".join(result.report["problems"])) == was_well


@pytest.mark.extended
@pytest.mark.parametrize(("runner_v2", "status", "outcome"), [(False, 1, "fail"), (True, 0, "known")])
def test_a_death_is_known_only_on_its_runner_and_the_verdict_names_it(run, miniature, runner_v2, status, outcome):
    def dies_of_a_long_list(call):
        if call.path.startswith("/server_info"):
            call.forward()["vllm_env"]["VLLM_USE_V2_MODEL_RUNNER"] = runner_v2
        call.memory["dead"] = call.memory.get("dead") or len(call.params.get("allowed_token_ids") or ()) > 1024
        return Raw(500) if call.memory["dead"] else None

    with proxy(miniature, dies_of_a_long_list, every_path=True) as url:
        result = run("--url", url, "--only", "errors.long-id-lists", "--disruptive")
    assert (result.status, result.outcomes) == (status, {"errors.long-id-lists": outcome}), result.output
    assert "did not survive errors.long-id-lists" in result.output.partition("Verdict:")[2]


def test_an_engine_that_hangs_behind_a_healthy_frontend(run, miniature, tmp_path):
    released = threading.Event()
    with proxy(miniature, after(40, lambda call: released.wait(), tmp_path)) as url:
        result = run("--url", url, "--timeout", 5, "--workers", 0)
        released.set()
    assert_incomplete_with_results(result, "The server hangs")
    assert_names_the_requests_in_flight(result, "hung")


def drip():
    while True:
        time.sleep(0.2)
        yield b" "


@pytest.mark.parametrize(
    ("then", "cause"),
    [
        (lambda call: Raw(200, b"{", drip()), "The server hangs"),
        (lambda call: Raw(200, b'{"a": "', itertools.repeat(b"a" * 2**20)), "does not stop sending"),
        (hang_up, "gives no answer"),
        pytest.param(lambda call: Raw(429), "HTTP 429", marks=pytest.mark.extended),
        (lambda call: Raw(503), "HTTP 503"),
    ],
    ids=["drip", "endless", "resets", "429", "503"],
)
def test_a_server_that_stays_healthy_and_gives_no_whole_answer(run, miniature, tmp_path, then, cause):
    with proxy(miniature, after(5, then, tmp_path)) as url:
        result = run("--url", url, "--only", "finish", "--timeout", 5, "--workers", 0)
    assert_incomplete_with_results(result, cause)


def test_a_deeply_nested_body_is_a_finding(run, miniature, tmp_path):
    with proxy(miniature, after(5, lambda call: Raw(200, b"[" * 100_000), tmp_path)) as url:
        result = run("--url", url, "--only", "finish.stop-id,finish.immediate-stop", "--workers", 0)
    assert (result.status, result.outcomes["shape.schema"], result.report["problems"]) == (1, "fail", [])
    assert "too deep" in result.output


def test_a_killed_worker(miniature, tmp_path):
    def kills_the_workers(call):
        if once.acquire(blocking=False):  # A second call would kill their replacements as they start.
            for worker in psutil.Process(process.pid).children():
                worker.kill()

    once = threading.Lock()
    with proxy(miniature, after(5, kills_the_workers, tmp_path)) as url:
        process = start(tmp_path, "--url", url, "--only", "finish", "--workers", 2)
        result = finish(process, tmp_path)
    assert_incomplete_with_results(result, "could not run")
    assert result.having("pass")


KILLS_A_WORKER_AS_IT_IS_GIVEN_WORK = """
import itertools, runpy
from xdist.workermanage import WorkerController

send, sends = WorkerController.send_runtest_some, itertools.count()

def send_late(node, indices):
    if next(sends) == 3:
        node.gateway._io.kill()
        node.gateway._io.wait()
    send(node, indices)

WorkerController.send_runtest_some = send_late
runpy.run_module("vllm_conformance", run_name="__main__")
"""


def test_a_worker_that_dies_as_it_is_given_work(miniature, tmp_path):
    command = (sys.executable, "-c", KILLS_A_WORKER_AS_IT_IS_GIVEN_WORK, "run")
    result = finish(start(tmp_path, "--url", miniature, "--only", "finish", "--workers", 2, command=command), tmp_path)
    assert (result.status, result.report["verdict"]) == (2, "incomplete"), result.output
    (problem,) = result.report["problems"]
    assert "could not run" in problem
    assert result.having("not-run") <= {problem.split()[0]}


def test_a_full_disk(run, miniature, tmp_path):
    private_mounts = ["unshare", "--user", "--map-root-user", "--mount"]
    if subprocess.run([*private_mounts, "true"], check=False).returncode:
        pytest.skip("a small disk takes a mount namespace")
    (disk := tmp_path / "disk").mkdir()
    # It has room for the report's reserve, and for a part of the recording.
    script = f'mount -t tmpfs -o size=4600k tmpfs {disk}; "$@"; status=$?; cp -r {disk}/run {tmp_path}; exit $status'
    command = [*private_mounts, "sh", "-c", script, "sh", *COMMAND, "run"]
    result = run("--url", miniature, "--workers", 2, command=command, folder=disk / "run")
    assert_incomplete_with_results(replace(result, folder=tmp_path / "run"), "the disk is full")


def test_a_fault_that_was_seen_before_sigterm_stands(miniature, tmp_path):
    with proxy(miniature, alternatives_carry_the_sampled_id) as url:
        process = start(tmp_path, "--url", url, "--workers", 0)
        next(line for line in process.stdout if "pass" in line)
        process.terminate()
        result = finish(process, tmp_path)
    assert (result.status, result.outcomes["logprobs.alternative-labels"]) == (1, "fail"), result.output


def test_one_reset_connection_is_not_a_finding(run, miniature, tmp_path):
    calls = itertools.count()
    with proxy(miniature, lambda call: hang_up(call) if has_probed(tmp_path) and next(calls) == 5 else None) as url:
        assert run("--url", url, "--only", "shape.accepted", "--workers", 0).status == 0


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.extended)])
def test_a_signal_in_mid_run(miniature, tmp_path, number):
    process = start(tmp_path, "--url", miniature, "--workers", 2)
    next(line for line in process.stdout if "pass" in line)
    process.send_signal(number)
    result = finish(process, tmp_path)
    assert_incomplete_with_results(result, number.name)
    assert result.having("pass")


@pytest.mark.server("its own")
def test_sigterm_stops_a_server_that_is_still_starting(tmp_path):
    process = start(tmp_path, "--vllm", VLLM, "--model", "mini-qwen3")
    next(line for line in process.stdout if line.startswith("Starting"))
    time.sleep(3)  # vLLM is then busy with its imports.
    children = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    finish(process, tmp_path).assert_refused("SIGTERM")
    _, alive = psutil.wait_procs(children, timeout=10)
    assert children
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
