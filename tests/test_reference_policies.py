"""The reference scores each token under its own checkpoint and adapter, and says which one wrong tokens fit.

The replies here are transformers' own, so these tests claim nothing about vLLM.
"""

import random
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path

import pytest
from made_up import TARGET, exchange
from proofs import _reference_model, _score_here

from vllm_conformance.contract.expect import recording_into
from vllm_conformance.contract.origin import Origin
from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.watch import new_ledger
from vllm_conformance.reference import reference
from vllm_conformance.results.text import policy_gaps
from vllm_conformance.servers.catalog import resolve_model
from vllm_conformance.servers.derived import derive_adapter, derive_checkpoint
from vllm_conformance.servers.model_facts import model_location
from vllm_conformance.wire.exchange import Recorder, read_exchanges
from vllm_conformance.wire.policy import Policy, Span
from vllm_conformance.wire.request import NEUTRAL

ENTRY, VOCABULARY, PROMPT, OUTPUT = resolve_model("mini-qwen3"), 1664, 8, 24
BASE, B, C, TUNED = Policy(), Policy("b"), Policy("c"), Policy(adapter="tuned")
NUMBERS = count()


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    def derived(derive, seed):
        derive(Path(model_location(ENTRY)), folder := tmp_path_factory.mktemp("derived"), seed)
        return Origin(str(folder), seed)

    return replace(
        TARGET,
        model=replace(TARGET.model, vocab_size=VOCABULARY),
        checkpoints={"b": derived(derive_checkpoint, 1), "c": derived(derive_checkpoint, 2)},
        adapters={"tuned": derived(derive_adapter, 3)},
    )


@cache
def logprobs(weights, adapter, tokens):
    import torch

    from vllm_conformance.reference.adapter import adapted

    model = _reference_model(weights.folder if weights else model_location(ENTRY), VOCABULARY)
    with torch.no_grad(), adapted(model, Path(adapter.folder)) if adapter else nullcontext():
        rows = model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(1)
    return rows[range(len(rows)), tokens[1:]].tolist()[PROMPT - 1 :]


def reply(target, due, made_by=None, seed=0):
    """Both are lists of spans."""
    tokens, values = tuple(random.Random(seed).choices(range(1000), k=PROMPT + OUTPUT)), []
    for span in made_by or due:
        origins = target.checkpoints.get(span.policy.weights), target.adapters.get(span.policy.adapter)
        values[span.start :] = logprobs(*origins, tokens)[span.start :]
    content = [
        {"token_id": token, "logprob": value, "rank": 1, "top_logprobs": []}
        for token, value in zip(tokens[PROMPT:], values, strict=True)
    ]
    choice, nth = {"token_ids": tokens[PROMPT:], "logprobs": {"content": content}}, next(NUMBERS)
    made = exchange(NEUTRAL | {"logprobs": 0}, [choice], f"main-{nth}", tokens[:PROMPT])
    return target.dialect.read(replace(made, policies=due, purpose="private", started=float(nth)))


@pytest.fixture
def judged(monkeypatch):
    def judged(target, replies, in_process=True):
        if in_process:
            monkeypatch.setattr(reference, "run_worker", _score_here)
        found = reference.reference_pass(replies, target, ENTRY, "cpu", "float32", print)
        with recording_into(ledger := new_ledger(target)):
            found.expect_policies("logprobs", found.under_policies)
        assert ledger.checks
        return found, [(each.smallest.word, each.smallest.cause) for each in ledger.symptoms.values()]

    return judged


def test_each_reply_is_scored_under_its_policy_even_after_the_derived_folders_are_gone(judged, target):
    replies = [reply(target, [Span(each)]) for each in (BASE, B, TUNED, C, Policy("b", "tuned"))]
    gone = {
        kind: {name: replace(each, folder="/no/such/folder") for name, each in getattr(target, kind).items()}
        for kind in ("checkpoints", "adapters")
    }
    found, causes = judged(replace(target, **gone), replies, in_process=False)
    assert (causes, found.outputs) == ([], [])
    assert [each["tokens"] for each in found.summary["policies"]] == [OUTPUT] * 5
    for each in found.summary["policies"]:
        assert each["mean_abs_diff"] < 0.01 < 0.3 < each["from_the_nearest_other"], found.summary["policies"]


@pytest.mark.parametrize(("due", "stale"), [(B, BASE), (C, B), (BASE, C), (TUNED, BASE), (BASE, TUNED)], ids=str)
def test_a_finding_says_which_policy_the_answers_fit(judged, target, due, stale):
    replies = [reply(target, [Span(stale)]), reply(target, [Span(due)], made_by=[Span(stale)])]
    ((word, cause),) = judged(target, replies)[1]
    assert word == "other-weights"
    assert f"the answers fit {stale} (" in cause
    assert f"and not {due} (" in cause


def test_answers_of_unknown_weights_fit_nothing(judged, target):
    ((word, cause),) = judged(target, [reply(target, [Span(B)], made_by=[Span(C)])])[1]
    assert word is None
    assert "fit neither checkpoint b nor any other" in cause


@pytest.mark.parametrize(("switched_at", "fails"), [(10, False), (9, True), (11, True)])
def test_an_output_changes_its_policy_at_one_token(judged, target, switched_at, fails):
    across = reply(target, [Span(B), Span(C, 10)], made_by=[Span(B), Span(C, switched_at)])
    assert bool(judged(target, [across])[1]) is fails


def test_tokens_on_a_cache_that_was_kept_are_measured_and_not_judged(judged, target):
    found, causes = judged(target, [reply(target, [Span(B), Span(C, 10, old_cache=True)], made_by=[Span(B)])])
    kept = found.summary["policies"][-1]
    assert (causes, kept["old_cache"], kept["tokens"]) == ([], True, OUTPUT - 10)
    assert kept["mean_abs_diff"] > 0.5
    assert [row[0] for row in policy_gaps(found.summary)] == ["checkpoint b", "checkpoint c, on a kept cache"]


def test_a_checkpoint_that_is_gone_is_never_a_pass(judged, target):
    replies = [reply(target, [Span(each)]) for each in (B, C)]
    lacking = replace(target, checkpoints=target.checkpoints | {"c": Origin("/no/such/folder")})
    with pytest.raises(ConformanceError, match="could not score checkpoint c: /no/such/folder is not on this machine"):
        judged(lacking, replies)


def test_the_recording_keeps_the_policies(target, tmp_path):
    made = reply(target, [Span(B), Span(TUNED, 3, old_cache=True)]).exchange
    Recorder(tmp_path, "main").add(made)
    assert [each.policies for each in read_exchanges(tmp_path)] == [made.policies]
