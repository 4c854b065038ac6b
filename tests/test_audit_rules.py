"""An audit holds saved rollouts to the live run's reply rules, as far as a file can show them."""

import math

import numpy as np
import pytest
from audits import audit_of, causes
from corpus import edits
from corpus.store import recorded
from routings import rerouted, routing_of

from vllm_conformance.auditing.inspection import Audited
from vllm_conformance.auditing.options import AuditOptions
from vllm_conformance.auditing.replies import completion_of
from vllm_conformance.auditing.rules import RULES, ReplyRules
from vllm_conformance.auditing.stated import target_of
from vllm_conformance.rollout_files.rollout import Rollout
from vllm_conformance.runner.suites import clause_bodies
from vllm_conformance.servers.catalog import resolve_model

DENSE, MOE = "mini-qwen3", "mini-qwen3-moe"
OPTIONS = AuditOptions([DENSE])


@pytest.fixture(scope="module")
def target():
    return target_of([resolve_model(DENSE)], OPTIONS, "raw_logprobs", print)


def judged(target, *outputs):
    """Each output is its tokens, its finish reason, and other fields of a rollout. Those at fault, and the notes."""
    members = []
    for nth, (tokens, reason, *more) in enumerate(outputs):
        fields = {"prompt_ids": [5, 6], "logprobs": np.full(len(tokens), -1.0)} | dict(*more)
        fields["loss_mask"] = np.array(fields["loss_mask"], bool) if "loss_mask" in fields else None
        rollout = Rollout("file", nth, token_ids=tokens, finish_reason=reason, **fields)
        members.append(Audited(nth, rollout, completion_of(rollout, nth, None)))
    rules = ReplyRules(clause_bodies([]), target, OPTIONS)
    rules.read(members)
    judgements = rules.conclude()
    at_fault = {int(nth) for each in judgements for finding in each.findings for nth in finding.seen_in}
    return at_fault, " ".join(note for each in judgements for note in each.notes)


def stating(**params):
    return {"sampling_params": params}


def outcomes(report):
    return {each.id: each.outcome for each in report.clauses}


def test_real_rollouts_pass_every_rule_and_one_fault_is_one_finding():
    lines = recorded(DENSE, "endings") + recorded(DENSE, "plain")[:6]
    healthy = audit_of(lines)
    assert not healthy.findings
    passed = {name for name in RULES if outcomes(healthy)[name] == "pass"}
    assert passed == {name for name in RULES if not name.startswith(("routing.", "sampling."))}

    stopped = next(each for each in lines if each["finish_reason"] == "stop")
    cut, short, nan, foreign, confined = [each for each in lines if each["finish_reason"] == "length"][-5:]
    stopped["finish_reason"], cut["finish_reason"] = "length", "stop"
    short["logprobs"].pop()
    nan["logprobs"][3] = -9999.0
    foreign["token_ids"][3] = 10**6
    confined["sampling_params"]["allowed_token_ids"] = [1, 2]
    report = audit_of(lines)
    assert {each.clause: (each.cause, set(each.rollouts)) for each in report.findings} == {
        "finish.stop": ("finish-reason", {stopped["id"], cut["id"]}),
        "logprobs.one-per-token": (None, {short["id"]}),
        "logprobs.range": (None, {nan["id"]}),
        "shape.vocabulary": (None, {foreign["id"]}),
        "sampling.allowed-token-ids": ("ignored-filter", {confined["id"]}),
    }
    assert outcomes(report)["finish.length"] == "fail"
    assert all(each.likely_cause and not each.exchanges for each in report.findings)


def test_endings_that_the_tokens_contradict(target):
    eos, turns = target.eos_ids[0], {"loss_mask": [1, 1, 0, 1, 1]}
    wrong = [
        ([7, eos], "length"),
        ([7, eos], "length", stating(max_tokens=2)),
        ([7, 8], "stop"),
        ([7, eos], "stop", stating(ignore_eos=True)),
        ([7, eos, 8], None),
        ([7, eos, 8], "abort"),
        ([7, 9, 8], "length", stating(stop_token_ids=[9])),
        ([7, 8], "length", stating(max_tokens=3)),
        ([7, 8, eos], "stop", stating(max_tokens=2)),
        ([7, 8, 9], None, stating(max_tokens=2)),
        ([7, eos, 3, 8, 9], "stop", turns),
        ([7, eos, 3, 8, eos], "length", turns),
        ([eos, 7, 3, 8, eos], "stop", turns),
    ]
    assert judged(target, *wrong)[0] == set(range(len(wrong)))


def test_endings_that_are_no_fault(target):
    eos, turns = target.eos_ids[0], {"loss_mask": [1, 1, 0, 1, 1]}
    assert not judged(
        target,
        ([7, 8], "length"),
        ([7, 8], None, stating(max_tokens=9)),
        ([7, 8], "abort", stating(max_tokens=9)),
        ([], "abort"),
        ([], "stop"),
        ([7, eos], "tool_calls"),
        ([7, 8], "stop", stating(stop=["</answer>"])),
        ([7, 8], "stop", stating(stop_token_ids=[8])),
        ([7, eos, 8], "length", stating(ignore_eos=True, max_tokens=3)),
        ([7, eos, eos, 8, eos], "stop", turns | stating(max_tokens=2)),
        ([7, 9, 3, 8, 9], "length", turns | stating(max_tokens=5)),
        ([7, eos, 3], "stop", {"loss_mask": [1, 1, 0]}),
        ([7, eos, 3], "length", {"loss_mask": [1, 1, 0]}),
        ([7, 8, eos], "stop", {"loss_mask": [1, 1, 0]}),
        ([7, eos, 3], "stop", {"loss_mask": [0, 0, 0], "logprobs": np.empty(0)}),
        ([7, 8, eos], "stop", {"loss_mask": [1, 0, 1], "logprobs": np.array([-1, math.nan, -1])}),
    )[0]


@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf, 12.5])
def test_a_number_that_is_no_logprob(target, number):
    assert judged(target, ([7, 8], None), ([7, 8], None, {"logprobs": np.array([-1, number])}))[0] == {1}


def test_limits_that_the_file_does_not_state_are_told_from_how_many_rollouts_end(target):
    limit, eos = stating(max_tokens=9), target.eos_ids[0]
    full = [([7] * 6, "length", limit), ([7] * 5, "length", limit | {"prompt_ids": [5, 6, 7]})]
    at_fault, notes = judged(target, *full, ([7] * 4, "length", limit))
    assert at_fault == {2}
    assert "at 8 tokens, which is taken for max_model_len" in notes

    at_fault, notes = judged(target, *(([7] * count + [9], "stop") for count in (1, 2, 3)), ([7, 7], "stop"))
    assert at_fault == {3}
    assert "stop on token 9" in notes

    at_fault, notes = judged(target, *(([9] * count + [7, 8, 9], "stop") for count in range(1, 6)), ([7, 7], "stop"))
    assert at_fault == {5}
    assert "stop on tokens [7, 8, 9]" in notes

    lost_their_eos = [([9, *range(20, 20 + count), 9], "stop") for count in range(1, 6)]
    assert judged(target, *lost_their_eos) == (set(range(5)), "")

    some_alike = [([7] * count + [last], "stop") for count, last in enumerate([9, 9, 9, 20, 21, 22])]
    assert judged(target, *some_alike) == (set(range(6)), "")

    endless = [(tokens, "length") for tokens in ([eos, 7, 8], [7, eos, 8], [7, 8, eos], [7, 8, 9])]
    at_fault, notes = judged(target, *endless)
    assert not at_fault
    assert "taken for ignore_eos" in notes
    assert judged(target, *endless, ([7, eos], "stop"))[0] == {0, 1, 2}
    assert judged(target, *((*each, stating(max_tokens=3)) for each in endless))[0] == {0, 1, 2}

    trainers = [(tokens, "length", {"trainer": "slime"}) for tokens in ([7, 8, 9], [7, 8, eos], [7, eos])]
    assert judged(target, *trainers)[0] == {2}


def test_routing_that_cannot_be_right():
    lines = recorded(MOE, "turns")[:7]
    appended = lines[5]
    for key, filler in (("token_ids", 7), ("logprobs", 0.0), ("loss_mask", 0)):
        appended[key].append(filler)
    lines[:5] = [
        lines[0] | {"routed_experts": "AAAA"},
        rerouted(lines[1], lambda routing: routing[1:]),
        rerouted(lines[2], lambda routing: np.concatenate([0 * routing[:4], routing[4:]])),
        edits.without("routed_experts")(lines[3]),
        lines[4],
    ]
    report = audit_of(lines, MOE)
    assert {each.clause: each.rollouts for each in report.findings} == {
        f"routing.{name}": [line["id"]] for name, line in zip(("decodes", "shape", "experts"), lines, strict=False)
    }
    assert causes(report).keys() == {"routing"}
    assert outcomes(report)["routing.varies"] == "pass"


def test_the_same_experts_for_every_token():
    row = routing_of(recorded(MOE, "turns")[0])[:1]
    lines = [rerouted(line, lambda routing: row.repeat(len(routing), 0)) for line in recorded(MOE, "turns")[:3]]
    report = audit_of(lines, MOE)
    assert outcomes(report)["routing.varies"] == "fail"
    assert [(each.cause, len(each.rollouts)) for each in report.findings] == [("routing", 3)]


def test_routing_beside_a_dense_model_is_noted():
    routing = recorded(MOE, "turns")[0]["routed_experts"]
    report = audit_of([line | {"routed_experts": routing} for line in recorded(DENSE, "plain")[:2]])
    assert not report.findings
    assert {outcome for name, outcome in outcomes(report).items() if "routing" in name} == {"not-applicable"}
    assert any("have routed_experts, but mini-qwen3 has no experts" in note for note in report.notes)
