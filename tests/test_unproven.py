"""What proves nothing is neither green nor red. The server is the benchmarks' stub, which claims nothing about vLLM."""

import json
import re
import runpy
import shutil
import sys
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import Mock

import pytest
from made_up import exchange
from proxy import Raw, proxy
from runs import COMMAND, call, finish, start

from vllm_conformance.commands import bisect
from vllm_conformance.options import RunOptions
from vllm_conformance.resources import DATA_ROOT, SUITES
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.report import ClauseResult, Report
from vllm_conformance.results.terminal import last_screen
from vllm_conformance.runner.death import add_death
from vllm_conformance.wire.connection import LOSSES

STUB = runpy.run_path(str(DATA_ROOT / "benchmarks" / "stub.py"))["answer"]
SLEEP = "lifecycle.sleep"
CONTRACT = """
name: own
version: 1
calls: [{path: /inference/v1/generate, body: {token_ids: $prompt, sampling_params: {max_tokens: 2}}}]
"""


@contextmanager
def stub(admits_sleeping=True):
    state = {"is_sleeping": False, "is_paused": False}

    def answer(call):
        path = call.path.partition("?")[0]
        if path in ("/sleep", "/wake_up"):
            state["is_sleeping"] = admits_sleeping and path == "/sleep"
        if path in ("/sleep", "/wake_up", "/is_sleeping", "/is_paused"):
            return Raw(200, json.dumps(state).encode())
        status, text = STUB(path, call.body or {})
        return Raw(status, text.encode())

    with proxy("", answer, every_path=True) as url:
        yield url


@pytest.mark.parametrize(
    ("selection", "status"),
    [
        ([SUITES / "test_lifecycle.py", "-k", "sleep"], 2),
        pytest.param([SUITES / "test_reference.py"], 2, marks=pytest.mark.extended),
        pytest.param([SUITES, "-k", "test_routing"], 2, marks=pytest.mark.extended),
        pytest.param([SUITES, "-k", "own and client"], 0, marks=pytest.mark.extended),
    ],
)
def test_a_client_that_works_does_not_stand_in_for_what_pytest_selects(run, tmp_path, selection, status):
    (own := tmp_path / "own.yaml").write_text(CONTRACT)
    with stub() as url:
        command = (sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *map(str, selection))
        result = run("--url", url, "--reference=off", f"--client={own}", command=command, cwd=DATA_ROOT)
    assert (result.status, result.outcomes["client.own"]) == (status, "pass"), result.output


@pytest.fixture(scope="module")
def sleeps(tmp_path_factory):
    """A run whose sleep fails, and its replay on a sound server. Neither server offloads."""
    failed, replayed = (tmp_path_factory.mktemp("sleep") / name for name in ("failed", "replayed"))
    with stub(admits_sleeping=False) as url:
        first = finish(start(failed, "--url", url, "--only", SLEEP, "--workers=0", "--disruptive"), failed)
    assert first.outcomes[SLEEP] == "fail", first.output
    with stub() as url:
        return first, finish(
            start(replayed, failed, SLEEP, "--url", url, "--disruptive", command=(*COMMAND, "replay")), replayed
        )


def test_a_failing_case_that_runs_clean_passes_its_replay(sleeps):
    _, replayed = sleeps
    assert (replayed.status, replayed.outcomes[SLEEP]) == (0, "pass"), replayed.output
    assert "now runs clean" in replayed.output


@pytest.fixture
def pair(sleeps, tmp_path):
    """Copies of both, the second as a run that is no replay would have it."""
    before, after = (RunFolder(shutil.copytree(each.folder, tmp_path / each.folder.name)) for each in sleeps)
    report = after.load()
    report.clauses = [replace(each, outcome="not-applicable", required=False) for each in report.clauses]
    report.clauses.append(ClauseResult("finish.length", "", "pass"))
    after.save(report)
    return before, after


def test_a_failure_that_runs_clean_is_fixed_unless_the_first_server_offloaded(pair):
    before, after = pair
    result = call("diff", before.path, after.path)
    assert (result.status, f"Fixed\n  {SLEEP}" in result.output) == (0, True), result.output
    target = json.loads(before.target.read_bytes())
    del target["absent"]["offload"]
    before.write_json(before.target, target)
    result = call("diff", before.path, after.path)
    assert (result.status, f"NO LONGER CHECKED\n  {SLEEP}" in result.output) == (1, True), result.output


def test_a_release_that_runs_clean_is_good(pair, monkeypatch):
    monkeypatch.setattr(bisect, "ChildRun", Mock())
    assert [bisect._trial(RunOptions(), SLEEP, each.path).fails for each in pair] == [True, False]


def test_no_view_calls_a_lost_server_a_failure(tmp_path):
    (folder := RunFolder.create(tmp_path / "run")).exchanges.mkdir(exist_ok=True)
    broken = replace(exchange({}, []), status=None, response=LOSSES[0])
    (folder.exchanges / "main.jsonl").write_text(json.dumps(vars(broken)) + "\n")
    add_death(report := Report({}, problems=[LOSSES[0]]), folder, "http://127.0.0.1:1", has_key=False)
    folder.publish(report)
    assert (report.verdict, folder.load().findings[0].outcome) == ("incomplete", "not-run")
    assert "NOT-RUN shape.accepted" in last_screen(report, folder.path)
    views = [path.read_text() for path in folder.path.iterdir() if path.suffix in (".md", ".html", ".xml", ".json")]
    assert len(views) == 4
    assert not [text for text in views if re.search(r'\*\*fail\*\*|>fail<|<failure|: "fail"', text)]
