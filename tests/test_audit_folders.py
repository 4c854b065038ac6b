"""An audit's folder under the other commands: diff, baselines, waivers, and those that need a server's run."""

import json
from dataclasses import replace
from functools import cache

import pytest
from audits import audit_of, in_this_process
from corpus import edits
from corpus.checkpoints import checkpoint
from corpus.store import as_jsonl, recorded
from runs import RELEASED_RUN, call
from test_views import in_order

from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.compare_audits import _has_spread
from vllm_conformance.options import RunOptions
from vllm_conformance.results.age import age
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.report import Finding
from vllm_conformance.runner.inputs import Inputs

MODEL = "mini-qwen3"
NOWHERE = ["--vllm", "/no/such/environment"]


def lines_of(name):
    batch = {"next-step": "step", "with-trainer": "plain"}.get(name, "quiet")
    lines = recorded(MODEL, batch, trainer=name == "with-trainer")
    far = recorded(MODEL, "far")[1]
    changed = {
        "shifted": {0: edits.shifted(1)(lines[0])},
        "far": {1: far},
        "both": {0: edits.shifted(1)(lines[0]), 1: far},
        "all-shifted": dict(enumerate(map(edits.shifted(1), lines))),
    }
    return [changed.get(name, {}).get(nth, each) for nth, each in enumerate(lines)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @cache
    def of(name):
        out = tmp_path_factory.mktemp("audit") / name
        audit_of(lines_of(name), checkpoint(MODEL, "step") if name == "next-step" else MODEL, out=out)
        return out

    return of


@pytest.fixture
def audit(tmp_path):
    def run(name, *flags):
        (tmp_path / "rollouts.jsonl").write_bytes(as_jsonl(lines_of(name)))
        with in_this_process():
            done = call("audit", tmp_path / "rollouts.jsonl", "--model", MODEL, "--out", tmp_path / "run", *flags)
        return replace(done, folder=tmp_path / "run")

    return run


@pytest.mark.parametrize(
    ("before", "after", "status", "words"),
    [
        ("healthy", "healthy", 0, ["PASS (no changes)", "mean gap"]),
        ("healthy", "next-step", 0, ["PASS", f"--model was {MODEL}, and is"]),
        ("healthy", "shifted", 1, ["REGRESSED", "audit.logprobs: new: shifted in 1 of 16 rollouts", "one position"]),
        ("shifted", "healthy", 0, ["Fixed", "was shifted in 1 of 16 rollouts, is now in none of 16"]),
        ("shifted", "far", 1, ["REGRESSED", "was shifted in 1 of 16 rollouts, is now other-weights in 1 of 16"]),
        ("shifted", "shifted", 0, ["PASS", "Still at fault"]),
        ("shifted", "all-shifted", 1, ["REGRESSED", "was shifted in 1 of 16 rollouts, is now shifted in 16 of 16"]),
        ("with-trainer", "healthy", 1, ["NO LONGER CHECKED", "audit.trainer"]),
    ],
)
def test_diff_of_two_audits(folder, tmp_path, before, after, status, words):
    done = call("diff", folder(before), folder(after), "--out", tmp_path / "diff")
    assert done.status == status, done.output
    assert in_order(done.output, *words), done.output
    assert "server" not in done.output.lower()
    assert ("Fixed" in done.output) == ("Fixed" in words)
    assert json.loads((tmp_path / "diff" / "changes.json").read_bytes())["verdict"] == ["pass", "fail"][status]


@pytest.mark.parametrize(
    ("were", "are", "among", "worse"), [(1, 3, 200, False), (1, 40, 200, True), (9000, 9900, 10**5, False)]
)
def test_a_fault_has_spread_only_beyond_chance_and_by_much(were, are, among, worse):
    old, new = (Finding(*[""] * 6, [], [], among, rollouts=list(range(count))) for count in (were, are))
    assert _has_spread(old, new) == worse


@pytest.mark.parametrize(
    ("name", "status", "answer"),
    [
        ("shifted", 0, "PASS: Nothing new was found, but the engine is off in 1 of 16 rollouts"),
        ("both", 1, "FAIL: The engine is off in 1 of 16 rollouts: the logprobs are off at all positions"),
        ("all-shifted", 1, "FAIL: The engine is off in 16 of 16 rollouts"),
    ],
)
def test_a_baseline_excuses_only_what_it_had(folder, audit, name, status, answer):
    done = audit(name, "--baseline", folder("shifted"))
    assert (done.status, answer in done.output) == (status, True), done.output
    assert (b"<failure" in (done.folder / "junit.xml").read_bytes()) == bool(status)
    report = RunFolder(done.folder).load()
    assert [each.cause for each in report.findings if age(report, [each])] == ["shifted"]


def waivers_in(path, *entries):
    path.write_text(json.dumps({"waivers": [{"reason": "known", "expires": "2999-01-01"} | each for each in entries]}))
    return path


@pytest.mark.parametrize(
    ("waiver", "status", "excused"),
    [
        ({}, 0, {"shifted", "other-weights"}),
        ({"subject": "shifted logprobs"}, 1, {"shifted"}),
        ({"expires": "2020-01-01"}, 1, set()),
    ],
)
def test_a_waiver_accepts_a_clause_or_one_subject(audit, tmp_path, waiver, status, excused):
    done = audit("both", "--waivers", waivers_in(tmp_path / "w.yaml", {"clause": "audit.logprobs"} | waiver))
    assert done.status == status, done.output
    assert {each["cause"] for each in done.report["findings"] if each["excused"]} == excused
    answer = (done.folder / "summary.md").read_text().splitlines()[0]
    assert "is rounding" not in answer
    assert ("shift" in answer.partition("no setting")[0]) == (excused != {"shifted"})


def test_one_waivers_file_serves_audits_and_live_runs(audit, tmp_path):
    entries = [{"clause": "audit.trainer"}, {"clause": "reference.sampled"}, {"clause": "client.my-own"}]
    path = waivers_in(tmp_path / "w.yaml", *entries)
    assert len(Inputs.read(RunOptions(waivers=path)).waivers) == 3
    done = audit("healthy", "--waivers", path)
    assert (done.status, "aiver" in done.output.replace(str(tmp_path), "")) == (0, False), done.output
    with pytest.raises(ConformanceError, match=r"Did you mean audit\.trainer"):
        Inputs.read(RunOptions(waivers=waivers_in(path, {"clause": "audit.trianer"})))


def test_an_audit_and_a_live_run_are_not_compared(folder, audit):
    for pair in [(folder("healthy"), RELEASED_RUN), (RELEASED_RUN, folder("healthy"))]:
        call("diff", *pair).assert_refused("an audit of saved rollouts", "a run against a server")
    (done := audit("healthy", "--baseline", RELEASED_RUN)).assert_refused("cannot be compared")
    assert not done.folder.exists()
    call("diff", folder("healthy"), folder("healthy"), "--client", "vime").assert_refused("leave out --client")


def test_a_baseline_of_another_model_is_refused(folder):
    with pytest.raises(ConformanceError, match="another model"):
        audit_of(recorded("mini-qwen3-moe", "plain"), "mini-qwen3-moe", baseline=folder("healthy"))


@pytest.mark.parametrize(
    "words",
    [
        ["score", "RUN"],
        ["replay", "RUN", *NOWHERE],
        ["bisect", "RUN", "audit.logprobs", "--good", "/no/a", "--bad", "/no/b"],
    ],
    ids=lambda words: words[0],
)
def test_what_needs_a_servers_run_refuses_an_audit_and_points_a_file_to_it(folder, tmp_path, words):
    (file := tmp_path / "rollouts.jsonl").write_bytes(as_jsonl(lines_of("healthy")))
    stored = (folder("shifted") / "report.json").read_bytes()
    for path, said in ((folder("shifted"), "holds an audit"), (file, f"vllm-conformance audit {file} --model")):
        call(*(path if word == "RUN" else word for word in words)).assert_refused(said)
    assert (folder("shifted") / "report.json").read_bytes() == stored


def test_a_live_run_refuses_an_audit_as_its_baseline(folder):
    with pytest.raises(ConformanceError, match="holds an audit"):
        Inputs.read(RunOptions(baseline=folder("healthy")))
