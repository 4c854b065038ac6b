"""What does not concern a server is kept apart from what could not be checked."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from made_up import target

from vllm_conformance.contract.clause import Clause, Phase
from vllm_conformance.contract.expect import not_applicable
from vllm_conformance.contract.irrelevant import Irrelevant
from vllm_conformance.contract.target import Target
from vllm_conformance.judging.judge import Judge
from vllm_conformance.results.answer.topics import OF_FEATURES
from vllm_conformance.results.answer.unchecked import could_not_check, does_not_concern
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.report import ClauseResult, ClientResult, Report, report_from_json
from vllm_conformance.runner.suites import all_clauses

ABSENT = {
    "routed_experts": Irrelevant("any words at all"),
    "disruption": "it disturbs; give --disruptive",
    "checkpoints": "it disturbs; give --disruptive",
    "small_cache": "the model is dense",  # Only the mark counts, not the words.
    "reference": "no weights; give --model",
    "model_facts": "no EOS ids; give --model",
}
MODEL = {"name": "m", "source": "a/b", "revision": None}


def judged(name, *needs, body=lambda: None):
    """By a worker, which has the target from target.json."""
    stored = Target.from_json(json.loads(json.dumps(asdict(target(absent=ABSENT)))))
    clause = Clause(name, "", Phase.RECORDING, None, 0, needs)
    return Judge(stored, RunFolder(Path("unused"))).judge(clause, body, {}).result


def run(*clauses, clients=(), **settings):
    report = Report({"model": MODEL} | settings, server={"absent_features": ABSENT}, clients=list(clients))
    report.clauses = [ClauseResult("shape.schema", "", "pass"), *clauses]
    return report_from_json(json.loads(json.dumps(report.to_json())))


def topics(found):
    return {each.topic: each.clauses for each in found}


def test_the_mark_of_a_reason_decides_and_no_remedy_is_offered_that_would_not_help():
    report = run(
        judged("a.preemption", "small_cache"),
        judged("a.routing", "disruption", "routed_experts"),
        judged("a.pause", "disruption"),
        judged("a.update", "checkpoints"),
    )
    assert topics(does_not_concern(report)) == {"MoE routing": ["a.routing"]}
    assert list(topics(could_not_check(report)).items()) == [
        ("pause, sleep and other disruptions (give --disruptive)", ["a.pause", "a.update"]),
        ("preemption", ["a.preemption"]),
    ]


@pytest.mark.parametrize(
    ("marks", "irrelevant"), [([True], True), ([False], False), ([True, False], False), ([False, True], False)]
)
def test_a_clause_is_irrelevant_only_if_every_case_says_so(marks, irrelevant):
    result = judged("a.b", body=lambda: [not_applicable("why", irrelevant=mark) for mark in marks])
    assert (result.outcome, result.irrelevant) == ("not-applicable", irrelevant)


def test_a_feature_that_comes_back_or_gets_an_open_reason_loses_its_mark():
    assert target(absent=ABSENT).irrelevant == ["routed_experts"]
    assert replace(target(absent=ABSENT), absent={}).lacking({"routed_experts": "open"}).irrelevant == []


def test_what_is_required_is_never_irrelevant_and_comes_first():
    report = run(judged("a.pause", "disruption"), replace(judged("a.routing", "routed_experts"), required=True))
    first = could_not_check(report)[0]
    assert (first.topic, first.needed, does_not_concern(report)) == ("MoE routing", True, [])


def test_a_missing_model_is_said_once_and_first_with_its_remedy():
    clauses = [
        judged("a.pause", "disruption"),
        judged("reference.sampled", "reference"),
        judged("a.eos", "model_facts"),
    ]
    first, second = could_not_check(run(*clauses, model=None))
    assert first.topic == "the weights, EOS ids and chat template (give --model)"
    assert (first.clauses, second.clauses) == (["reference.sampled", "a.eos"], ["a.pause"])


@pytest.mark.parametrize(
    ("settings", "word"),
    [({"only": ["shape"]}, "--only"), ({"deselected": ["a.b"]}, "pytest"), ({"replay": "r"}, "replay")],
)
def test_what_was_never_selected_could_not_be_checked(settings, word):
    assert could_not_check(run()) == []
    (left_out,) = could_not_check(run(**settings))
    assert word in left_out.topic


def test_a_named_client_is_listed_only_for_what_no_other_topic_says():
    routing = judged("a.routing", "routed_experts")
    open_ones = [f"a.routing: {routing.reason}", "/x: no answer"]
    report = run(
        routing,
        ClauseResult("client.stuck", "", "not-run", open_ones[0]),
        clients=[
            ClientResult("fine", "1", True, unchecked=open_ones[:1]),
            ClientResult("partly", "1", True, unchecked=open_ones),
            ClientResult("stuck", "1", True, "unchecked", unchecked=open_ones),
            ClientResult("unnamed", "1", False, "unchecked", unchecked=open_ones),
        ],
    )
    stuck, partly = could_not_check(report)
    assert (stuck.topic, stuck.needed, stuck.reason.partition(";")[0]) == ("the client stuck", True, "/x: no answer")
    assert (partly.topic, partly.needed, partly.reason) == ("part of partly's contract", False, "/x: no answer")


def test_an_older_run_leaves_open_whatever_is_not_certain():
    reasons = {"a.dense": "the model is dense", "a.odd": "something else", "a.none": None}
    report = run(*(ClauseResult(name, "", "not-applicable", reason) for name, reason in reasons.items()))
    assert [each.clauses for each in does_not_concern(report)] == [["a.dense"]]
    assert [each.clauses for each in could_not_check(report)] == [["a.odd"], ["a.none"]]


def test_every_feature_that_a_clause_needs_has_a_topic():
    assert {need for clause in all_clauses() for need in (*clause.all_needs, *clause.evidence)} <= OF_FEATURES.keys()
