"""`audit.routing`, on rollouts of a real vLLM whose routing is then put out of place."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from audits import audit_of, causes
from corpus import edits
from corpus.checkpoints import checkpoint
from corpus.store import recorded
from drifted import drifted
from routings import rerouted, routing_of

from vllm_conformance.reference import reference
from vllm_conformance.reference.realigning import realigned
from vllm_conformance.reference.replay import Replay, _hooking_routers

MOE = "mini-qwen3-moe"
DENSE_LAYER = 1


def result(report):
    return next(each for each in report.clauses if each.id == "audit.routing")


def late(routing):
    return np.roll(routing, 1, 0)


def with_other_experts(at):
    def edit(routing):
        routing[at] = (routing[at] + 5) % 16
        routing[:, DENSE_LAYER] = 0
        return routing

    return edit


WAYS = {
    "the rows are 1 position late": late,
    "the rows are 2 positions early": lambda routing: np.roll(routing, -2, 0),
    "the rows are right at first, and then 1 position late": lambda each: np.concatenate([each[:40], each[39:-1]]),
    "the layers are permuted (2 of the 3 with experts have moved)": lambda routing: routing[:, [0, 1, 3, 2]],
    "the layers are permuted (3 of the 3 with experts have moved)": lambda routing: np.roll(routing, 1, 1),
    "the rows are in reverse order": lambda routing: routing[::-1],
    "the layers are in reverse order": lambda routing: routing[:, [3, 1, 2, 0]],
    "the experts of layer 3 are not the router's picks": with_other_experts(np.s_[:, 3]),
    "the experts in a few rows are not the router's picks": with_other_experts(30),
}


def test_sound_routing_passes_and_replay_narrows_the_gap():
    report = audit_of(recorded(MOE, "turns")[:8], MOE)
    assert (result(report).outcome, report.findings) == ("pass", [])
    gap = report.audit["routing"]["gap"]
    assert 0 < gap["replayed"] < gap["own_routing"] < 0.1


def test_each_misalignment_is_named():
    lines = recorded(MOE, "turns")[: len(WAYS) + 2]
    lines[: len(WAYS)] = map(rerouted, lines, WAYS.values())
    report = audit_of(lines, MOE)
    assert [(each.cause, each.rollouts) for each in report.findings] == [
        ("routing", [each["id"] for each in lines[:-2]])
    ]
    assert [each["how"] for each in report.audit["routing"]["misaligned"]] == list(WAYS)


def test_it_says_what_replay_would_recover():
    report = audit_of([rerouted(line, late) for line in recorded(MOE, "turns")[:4]], MOE)
    gap = report.audit["routing"]["gap_at_fault"]
    assert gap["realigned"] < gap["own_routing"] < gap["replayed"]
    assert f"{gap['realigned']:.2g} with it put right" in report.findings[0].likely_cause


def test_another_rollouts_routing_is_traced():
    lines = recorded(MOE, "turns")
    rows = [len(routing_of(each)) for each in lines]
    one, two, three, four, *_ = (
        each for each, its in zip(lines, rows, strict=True) if its == max(rows, key=rows.count)
    )
    lines = [
        edits.with_routing_of(other)(line) for line, other in ((one, two), (two, one), (three, four), (four, four))
    ]
    found = audit_of(lines, MOE).audit["routing"]["misaligned"]
    assert {each["rollout"]: each["belongs_to"] for each in found} == {
        line["id"]: other["id"] for line, other in ((one, two), (two, one), (three, four))
    }


def test_shifted_logprobs_are_no_fault_of_the_routing():
    first, both, *rest = recorded(MOE, "turns")[:4]
    lines = [edits.shifted(1)(first), rerouted(edits.shifted(1)(both), late), *rest]
    found = causes(audit_of(lines, MOE))
    assert found == {"shifted": {first["id"], both["id"]}, "routing": {both["id"]}}


@pytest.mark.parametrize("share", [0.1, pytest.param(0.3, marks=pytest.mark.extended)])
def test_other_weights_are_no_fault_of_the_routing_unless_it_is_wrong_too(share, tmp_path):
    first, *rest = recorded(MOE, "turns")[:3]
    found = causes(audit_of([rerouted(first, late), *rest], drifted(checkpoint(MOE), tmp_path / "later", share)))
    assert found == {"other-weights": {each["id"] for each in (first, *rest)}, "routing": {first["id"]}}


def test_routing_laid_out_by_layer():
    own = np.delete(routing_of(recorded(MOE, "turns")[0]), DENSE_LAYER, axis=1)
    found, put_right = realigned(own.swapaxes(0, 1).reshape(own.shape), own, prompt_length=16)
    assert (found.how, put_right.tolist()) == ("the array is laid out by layer, not by row", own.tolist())


def test_a_model_type_that_cannot_be_replayed():
    with patch.object(reference, "REPLAYABLE", ("granitemoe",)):
        found = result(audit_of(recorded(MOE, "turns")[:1], MOE))
    assert (found.outcome, found.reason) == ("not-applicable", "routing can be replayed in granitemoe, not qwen3_moe")


def test_near_ties_that_did_not_serve_the_tokens():
    """The router check allows each of these picks, but the replay shows that together they are not what served."""
    first, *rest = recorded(MOE, "turns")[:4]

    def second_best(layer, router, inputs, output):
        logits = max(output, key=lambda each: each.shape[-1]).float()
        best = logits.topk(routing.shape[2] + 1)
        is_near = (best.values[:, -2] - best.values[:, -1]) / logits.std(1) < 0.3
        best.indices[is_near, -2] = best.indices[is_near, -1]
        routing[:, layer] = best.indices[:, :-1]
        return forced.route(layer, router, inputs, output)

    routing, model = routing_of(first), transformers.AutoModelForCausalLM.from_pretrained(checkpoint(MOE))
    with torch.no_grad():
        for _ in range(routing.shape[1]):  # Each layer's picks change the next one's.
            with _hooking_routers(model, second_best):
                forced = Replay([routing.copy()], model.config.norm_topk_prob)
                model(torch.tensor([first["prompt_token_ids"] + first["token_ids"][:-1]]))
    report = audit_of([rerouted(first, lambda _: routing), *rest], MOE)
    assert causes(report) == {"routing": {first["id"]}}
    assert "near-ties" in report.findings[0].likely_cause
