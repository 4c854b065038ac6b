"""What `diff` makes of two folders. Each is a real run of the released format, edited."""

import itertools
import json
import shutil

import pytest
from runs import RELEASED_RUN, call

from vllm_conformance.contract.clause import select
from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.coverage import coverage
from vllm_conformance.judging.judge import Judge
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.judging.tally import Tally
from vllm_conformance.options import RunOptions
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.report import EDITION, GUARD_NEEDS, RELOAD
from vllm_conformance.runner.recall import recall_for_replay
from vllm_conformance.runner.suites import all_clauses
from vllm_conformance.wire.request import PATHS

KNOWN = "finish.min-tokens-alone"


@pytest.fixture
def edited(tmp_path):
    names = itertools.count()

    def copy(*edits):
        folder = shutil.copytree(RELEASED_RUN, tmp_path / str(next(names)))
        for edit in edits:
            edit(folder)
        return folder

    return copy


def in_json(name, change):
    def edit(folder):
        document = json.loads((folder / name).read_bytes())
        change(document)
        (folder / name).write_text(json.dumps(document))

    return edit


def in_replies(old, new):
    def edit(folder):
        for path in (folder / "exchanges").iterdir():
            exchanges = [json.loads(line) for line in path.read_text().splitlines()]
            path.write_text(
                "".join(json.dumps(e | {"response": e["response"].replace(old, new)}) + "\n" for e in exchanges)
            )

    return edit


def outcome(clause_id, value, **more):
    def change(report):
        next(each for each in report["clauses"] if each["id"] == clause_id).update(outcome=value, **more)
        if value not in ("known", "fail"):
            report["findings"] = [each for each in report["findings"] if each["clause"] != clause_id]

    return in_json("report.json", change)


def another_fault(fault_id):
    return in_json("report.json", lambda report: report["findings"][0]["known_fault"].update(id=fault_id))


def cut_to(old, new):
    """`new` without the keys that `old` lacks, at any depth."""
    if isinstance(old, dict):
        return {key: cut_to(value, new[key]) for key, value in old.items()}
    return [cut_to(*pair) for pair in zip(old, new, strict=True)] if isinstance(old, list) else new


def test_the_released_format_opens_whole():
    stored = json.loads((RELEASED_RUN / "report.json").read_bytes())
    run = StoredRun.open(RELEASED_RUN)
    loaded = json.loads(json.dumps(run.report.to_json()))
    assert cut_to(stored, loaded) == stored
    assert run.surface.replies["generate reply: "].count > 10
    assert repr(run.target.model.sampling_defaults["top_k"]) == "20"


def test_its_recording_gives_the_coverage_that_the_released_code_counted():
    run = StoredRun.open(RELEASED_RUN)
    assert coverage(Judge(run.target, run.folder).replies, run.target) == run.report.coverage


def test_a_run_differs_in_nothing_from_itself(tmp_path):
    result = call("diff", RELEASED_RUN, RELEASED_RUN, "--out", tmp_path)
    assert (result.status, result.output[:6]) == (0, "PASS: ")
    assert "vLLM 0.32.0 -> vLLM 0.32.0: PASS (no changes)" in result.output.splitlines()
    assert {path.name for path in tmp_path.iterdir()} == {"changes.json", "report.html", "summary.md"}


def test_only_a_newer_release_is_an_upgrade(edited):
    whole = in_json("report.json", lambda report: report["settings"].update(only=[]))
    narrow = in_json("report.json", lambda report: report["settings"].update(only=["finish"]))
    newer = edited(whole, in_json("target.json", lambda target: target.update(version="0.33.0")))
    assert call("diff", edited(whole), newer).output.startswith("PASS: You can upgrade from vLLM 0.32.0 to vLLM 0.33.0")
    assert call("diff", newer, edited(whole)).output.startswith("PASS: Nothing got worse since the first run")
    assert "in what --only chose" in call("diff", edited(narrow), newer).output


def test_pass_to_known_is_a_regression(edited):
    result = call("diff", edited(outcome(KNOWN, "pass")), RELEASED_RUN)
    assert result.status == 1
    assert f"REGRESSED\n  {KNOWN}: pass -> known; min-tokens-refused" in result.output


def test_a_known_fault_that_is_no_longer_excused_is_a_regression_and_not_fixed(edited):
    unknown = in_json("report.json", lambda report: report["findings"][0].update(known_fault=None))
    result = call("diff", RELEASED_RUN, edited(unknown, outcome(KNOWN, "fail")))
    assert (result.status, "known -> fail" in result.output) == (1, True)
    assert "Fixed" not in result.output
    assert "Gone" not in result.output


def test_an_intermittent_fault_neither_regresses_nor_is_fixed(edited):
    met, missed = edited(another_fault("chosen-ids-spoil-neighbours")), edited(outcome(KNOWN, "pass"))
    for result in (call("diff", missed, met), call("diff", met, missed)):
        assert (result.status, "(no changes)" in result.output, "Intermittent" in result.output) == (0, True, True)


def test_an_intermittent_fault_that_the_first_release_cannot_have_is_a_regression(edited):
    later_release = in_json("target.json", lambda target: target.update(version="0.35.0"))
    before, after = edited(outcome(KNOWN, "pass"), later_release), edited(another_fault("chosen-ids-spoil-neighbours"))
    assert call("diff", before, after).status == 1


def test_a_fault_is_not_fixed_until_its_stored_case_has_passed(edited):
    result = call("diff", RELEASED_RUN, edited(outcome(KNOWN, "pass")))
    assert (result.status, "Fixed" in result.output, "was not rerun" in result.output) == (0, False, True)


@pytest.mark.parametrize("lost", ["not-applicable", "not-run"])
def test_lost_coverage_fails(edited, lost):
    result = call("diff", RELEASED_RUN, edited(outcome("finish.stop-id", lost, reason="why")))
    assert result.status == 1
    assert f"NO LONGER CHECKED\n  finish.stop-id: {lost}: why" in result.output


def test_a_known_fault_in_a_newly_checked_clause_is_no_regression(edited):
    result = call("diff", edited(outcome(KNOWN, "not-applicable")), RELEASED_RUN)
    assert (result.status, "Newly checked" in result.output) == (0, True)


def test_an_unfinished_run_gives_no_pass(edited):
    killed = edited(in_json("report.json", lambda report: report.update(problems=["It was killed."])))
    assert call("diff", killed, RELEASED_RUN).status == call("diff", RELEASED_RUN, killed).status == 2


def failing_on(*paths):
    unknown = in_json("report.json", lambda report: report["findings"][0].update(known_fault=None))
    return unknown, outcome(KNOWN, "fail", faults={"answer to a valid request": list(paths)})


def test_a_failure_that_spreads_to_another_route_is_a_regression(edited):
    one, both = edited(*failing_on(PATHS["chat"])), edited(*failing_on(PATHS["chat"], PATHS["generate"]))
    assert "now on generate too" in call("diff", one, both).output
    assert (call("diff", one, both).status, call("diff", both, one).status) == (1, 0)


def test_a_guard_that_was_too_clean_to_be_listed_can_regress(edited):
    def into_a_guard(report):
        report["clauses"].append({"id": "shape.accepted", "rule": "", "outcome": "known"})
        report["findings"][0]["clause"] = "shape.accepted"

    after = edited(in_json("report.json", into_a_guard), outcome(KNOWN, "pass"))
    assert "shape.accepted: pass -> known" in call("diff", edited(outcome(KNOWN, "pass")), after).output


def lacking(feature):
    return in_json("target.json", lambda target: target["absent"].update({feature: "it is absent"}))


def test_a_guard_that_was_not_listed_and_did_not_apply_has_not_passed(edited):
    def with_a_failing_guard(report):
        report["clauses"].append({"id": "shape.vocabulary", "rule": "", "outcome": "fail"})

    blind, failing = edited(lacking("model_facts")), edited(in_json("report.json", with_a_failing_guard))
    for before in (RELEASED_RUN, failing):
        result = call("diff", before, blind)
        assert (result.status, "Gone" in result.output) == (1, False)
        assert "NO LONGER CHECKED\n  shape.vocabulary: not-applicable: it is absent" in result.output
    assert "shape.vocabulary: not-applicable -> fail" in call("diff", blind, failing).output


def test_the_guards_need_what_their_clauses_need():
    assert {each.id: each.all_needs for each in all_clauses() if each.id in GUARD_NEEDS} == GUARD_NEEDS


@pytest.mark.parametrize(
    ("name", "absent", "edition", "lost"),
    [
        (RELOAD, "weight_reload", 1, False),
        (RELOAD, "weight_reload", EDITION, False),
        (RELOAD, "dev_routes", 1, True),
        ("lifecycle.sleep", "offload", 1, False),
        ("lifecycle.sleep", "offload", EDITION, True),
    ],
)
def test_what_the_suite_itself_withholds_is_no_lost_coverage(edited, name, absent, edition, lost):
    def having(outcome):
        clause = {"id": name, "rule": "", "outcome": outcome, "reason": "why"}
        return in_json(
            "report.json", lambda report: report.update(clauses=[*report["clauses"], clause], edition=edition)
        )

    result = call("diff", edited(having("pass")), edited(having("not-applicable"), lacking(absent)))
    assert (result.status, f"Only the first run checked {name}: why" in result.output) == (lost, not lost)


def test_a_quick_run_has_lost_nothing_since_a_deep_one_and_the_depths_are_told(edited):
    def having(outcome, output, absent):
        def change(report):
            report["clauses"].append({"id": "rollout.crowd", "rule": "", "outcome": outcome, "reason": "it is absent"})
            report["depth"], report["server"]["absent_features"] = {"longest_output": output}, absent

        return in_json("report.json", change)

    deep, quick = edited(having("pass", 8176, {})), edited(having("not-applicable", 140, {"deep": ""}), lacking("deep"))
    result = call("diff", deep, quick)
    assert (result.status, "Only the first run checked rollout.crowd" in result.output) == (0, True)
    assert "up to outputs of 8,176 tokens, and the second up to outputs of 140 tokens" in result.output
    assert call("diff", deep, edited(having("not-applicable", 8176, {}), lacking("metrics"))).status == 1


def test_logprobs_that_moved_are_a_regression_if_the_model_is_known_to_be_the_same(edited):
    def scoring(logprob):
        return lambda folder: (folder / "surface.json").write_text(json.dumps({"scores": {"text": [logprob] * 100}}))

    unnamed = in_json("report.json", lambda report: report["settings"].update(model=None))
    moved = call("diff", edited(scoring(-2.0)), edited(scoring(-3.0)))
    assert (moved.status, "REGRESSED" in moved.output) == (1, True)
    assert call("diff", edited(scoring(-2.0)), edited(scoring(-2.001))).status == 0
    assert call("diff", edited(scoring(-2.0), unnamed), edited(scoring(-3.0), unnamed)).status == 0


def test_a_comparison_that_passes_says_what_still_fails_and_which_client_was_dropped(edited):
    named = in_json(
        "report.json", lambda report: report.update(clients=[{"name": "trl", "version": "", "named": True}])
    )
    result = call("diff", edited(*failing_on(), named), edited(*failing_on()))
    assert result.status == 0
    assert f"These fail in both runs: {KNOWN}." in result.output
    assert "Only the first run named the client trl" in result.output


def test_a_comparison_says_when_the_models_folder_held_other_weights(edited):
    runs = [
        edited(in_json("report.json", lambda report, n=n: report["settings"].update(weights={"tensors": n})))
        for n in "ab"
    ]
    assert ["files changed" in call("diff", runs[0], other).output for other in runs] == [False, True]


def test_a_client_whose_clauses_a_run_left_out_keeps_its_verdict_only_in_older_runs(edited):
    newer = edited(in_json("report.json", lambda report: report.update(edition=EDITION)))
    assert [call("diff", each, each, "--client", "vime").status for each in (RELEASED_RUN, newer)] == [0, 2]


@pytest.mark.parametrize(
    "words",
    [
        ("diff", RELEASED_RUN),
        ("score",),
        ("replay", "--vllm", "./no-such-environment"),
        ("bisect", "--good=1", "--bad=2"),
    ],
    ids=lambda words: words[0],
)
def test_a_run_that_could_not_start_is_refused_with_its_cause(tmp_path, words):
    RunFolder.create(tmp_path).publish(Tally(RunOptions(url="http://host")).report(["It answered HTTP 401."]))
    clause = ["finish.length"] * (words[0] == "bisect")
    call(*words, tmp_path, *clause).assert_refused("never reached a server", "HTTP 401")


def test_an_interrupted_run_has_lost_no_coverage(edited):
    stopped = in_json("report.json", lambda report: report.update(interrupted=True))
    assert call("diff", RELEASED_RUN, edited(stopped, outcome("finish.stop-id", "not-run"))).status == 2


def test_a_finding_on_a_private_request_is_not_replayed_to_a_pass(edited, tmp_path):
    def into_a_reply_rule(report):
        report["findings"][0].update(clause="shape.schema", case=None)

    run = StoredRun.open(edited(in_json("report.json", into_a_reply_rule)))
    with pytest.raises(ConformanceError, match="only its own scenario"):
        recall_for_replay(RunFolder(tmp_path), run.target, run, select(all_clauses(), ["shape.schema"]))


def test_fields_are_reported_and_fail_nothing(edited):
    after = edited(
        in_replies('"model":', '"checkpoint":'),
        in_replies('"index":0', '"index":"0"'),
        in_replies('"index":1', '"index":"1"'),
    )
    result = call("diff", RELEASED_RUN, after)
    assert result.status == 0
    for change in ("model: removed", "checkpoint: added (string)", "choices[].index: retyped from integer to string"):
        assert f"generate reply: {change}" in result.output


def test_a_client_that_the_runs_did_not_name_is_judged_on_similar_replies(edited):
    result = call("diff", RELEASED_RUN, edited(in_replies('"logprob":', '"score":')), "--client", "VIME")
    assert result.status == 1
    assert "`logprob` is missing" in result.output.partition("NEWLY BROKEN CLIENTS\n")[2].splitlines()[0]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (in_json("report.json", lambda report: report["settings"]["model"].update(source="a/b")), "another model"),
        (in_json("target.json", lambda target: target["text_ids"].reverse()), "another tokenizer"),
        (in_json("report.json", lambda report: report.update(format=2)), "report.json has format 2"),
        (in_json("report.json", lambda report: report.pop("clauses")), "report.json is damaged"),
        (in_json("report.json", lambda report: report["clauses"][0].update(outcome=3)), "report.json is damaged"),
        (lambda folder: (folder / "report.json").write_text('{"format": 1, "cla'), "report.json is damaged"),
        (lambda folder: (folder / "target.json").unlink(), "target.json"),
        (lambda folder: (folder / "surface.json").write_text("[]"), "surface.json is damaged"),
        (lambda folder: (folder / "exchanges" / "gw0.jsonl").write_text("{"), "exchanges is truncated"),
        (shutil.rmtree, "is not a run folder"),
    ],
)
def test_a_folder_that_cannot_be_compared_is_refused(edited, edit, cause):
    call("diff", RELEASED_RUN, edited(edit)).assert_refused(cause)


def test_a_field_from_a_later_release_is_ignored(edited):
    assert RunFolder(edited(in_json("report.json", lambda report: report.update(novel=1)))).load().verdict == "pass"
