"""The reference compares all that it can, counts the rest, and says where a long output parts from it."""

import json
from dataclasses import replace

import numpy as np
import pytest
from made_up import TARGET, exchange, target
from proofs import DECLARED, _score_here

from vllm_conformance.checks.rows import Rows
from vllm_conformance.contract.target import LogprobsMode
from vllm_conformance.judging.judge import Judge
from vllm_conformance.reference import causes, reference
from vllm_conformance.reference.jobs import Job, Scores
from vllm_conformance.reference.left_out import LeftOut
from vllm_conformance.reference.sample import sample
from vllm_conformance.reference.survey import MOST_OF_ONE, MOST_SURVEYED, worth_surveying
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.servers.catalog import resolve_model
from vllm_conformance.wire.own_lines import LINE_HEADER
from vllm_conformance.wire.request import NEUTRAL

SCORED = NEUTRAL | {"logprobs": 0}
PROCESSED = target(mode=LogprobsMode(processed=True))


def choice(tokens, logprobs=None):
    logprobs = [-2.0] * len(tokens) if logprobs is None else logprobs
    content = [
        {"token_id": each, "logprob": value, "rank": 1, "top_logprobs": []}
        for each, value in zip(tokens, logprobs, strict=False)
    ]
    return {"token_ids": tokens, "logprobs": {"content": content}}


def reply(params=SCORED, tokens=(5, 6, 7), logprobs=None, prompt=(7,), body=None, **changes):
    made = exchange(params, [choice(list(tokens), logprobs)], prompt=prompt)
    return TARGET.dialect.read(replace(made, request=made.request | (body or {}), **changes))


def constant_model(entry, jobs, **_):
    """Every logprob is -2, and rounding moves it by 0.02."""

    def scores(job):
        values = job.ids and job.served.holding(np.full(len(job.served.flat), -2.0))
        rounded = values and values.holding(values.flat + 0.02)
        return Scores(values, *[[-2.0] * len(values)] * 3, rounded=rounded)

    return {"dtype": "float32", "rounding": {"estimated": False}, "fits": 10**6}, list(map(scores, jobs))


@pytest.fixture
def judged(monkeypatch, tmp_path):
    def judged(replies, target=TARGET, worker=constant_model):
        monkeypatch.setattr(reference, "run_worker", worker)
        judge, declared = Judge(target, RunFolder.create(tmp_path / "run")), DECLARED["reference.sampled"]
        judge.reference = reference.reference_pass(replies, target, resolve_model("mini-qwen3"), "cpu", "auto", print)
        return judge.reference, judge.judge_replies({declared.clause: declared.body}, lambda: replies)[0]

    return judged


@pytest.mark.parametrize(
    ("reason", "only_reply"),
    [
        ("grammar", reply(SCORED | {"structured_outputs": {"regex": "a+"}})),
        ("grammar", reply(SCORED | {"response_format": {"type": "json_object"}})),
        ("settings", reply({"logprobs": 0})),
        ("settings", reply(SCORED | {"bad_words": ["no"]})),
        ("lone_survivor", reply(SCORED | {"top_k": 5})),
        ("images", reply(body={"features": {"mm_hashes": {"image": ["a"]}}})),
        ("unknown_ids", reply(tokens=[5, 6, 1000])),
        ("unknown_ids", reply(prompt=[])),
        ("bad_logprobs", reply(logprobs=[-2.0])),
    ],
)
def test_what_is_left_out_is_counted_and_is_no_pass(judged, reason, only_reply):
    found, judgement = judged([only_reply], PROCESSED)

    assert found.summary["left_out"] == {reason: {"sequences": 1, "tokens": 3, "own_tokens": 0}}
    assert judgement.result.outcome == "not-run"
    assert judgement.notes[0].startswith("The reference compared 0 tokens, and left out 3 ")


def test_what_leaves_no_logprob_unchecked_is_counted_without_a_note(judged):
    unscored = TARGET.dialect.read(exchange(NEUTRAL, [{"token_ids": [5]}]))
    found, judgement = judged([reply(), reply(), reply(purpose="private"), unscored, reply(response="{")])

    assert {reason: each["tokens"] for reason, each in found.summary["left_out"].items()} == {
        "repeat": 3,
        "private": 3,
        "no_logprobs": 1,
        "unreadable": 0,
    }
    assert (judgement.result.outcome, judgement.notes, found.summary["tokens"]) == ("pass", [], 3)


def test_the_note_says_how_much_was_the_users_own(judged):
    own = reply(SCORED | {"structured_outputs": {"regex": "a+"}}, headers={LINE_HEADER: "4"})
    assert "3 under a grammar (3 of your own traffic)" in judged([reply(), own])[1].notes[0]


def test_a_sequences_positions_serve_as_the_list_that_they_were(judged):
    first, second = (each.positions for each in judged([reply(), reply(prompt=[8])])[0].scored)
    listed = reply().only.positions

    assert listed == first == second != listed[1:]
    assert listed + first == first + listed == 2 * listed


def test_a_stream_is_compared(judged):
    chunks = [{"request_id": "r", "choices": [{"index": 0} | choice([token], [-9.0])]} for token in (5, 6)]
    chunks[-1]["choices"][0]["finish_reason"] = "length"
    events = "".join(f"data: {each}\n\n" for each in (*map(json.dumps, chunks), "[DONE]"))
    assert judged([reply(body={"stream": True}, response=events)])[1].result.outcome == "fail"


def test_what_the_memory_cannot_hold_is_cut_off_and_counted(judged, monkeypatch):
    monkeypatch.setattr("vllm_conformance.reference.swapping.longest_that_fits", lambda model: 10)
    miniature = target(model=replace(TARGET.model, vocab_size=1664))
    found, _ = judged([reply(tokens=range(30)), reply(prompt=range(20))], miniature, _score_here)

    assert found.summary["left_out"] == {"memory": {"sequences": 2, "tokens": 23, "own_tokens": 0}}
    assert [(len(each.positions), len(each.differences())) for each in found.scored] == [(10, 10), (0, 0)]
    assert [each.places.tolist() for each in found.draws] == [list(range(10))]


def test_a_sample_keeps_the_longest_the_rollouts_and_the_users_own(monkeypatch):
    monkeypatch.setattr("vllm_conformance.reference.sample.MOST_SCORED_REPLIES", 5)
    monkeypatch.setattr("vllm_conformance.reference.sample.LONGEST_KEPT", 2)
    special = [reply(tokens=range(50)), reply(prompt=range(50)), reply(headers={LINE_HEADER: "1"})]
    special += [reply(sender="rollout.crowd") for _ in range(20)]
    left_out = LeftOut()
    kept = sample([*[reply()] * 50, *special, *[reply()] * 50], left_out)

    assert {id(each.completions[0]) for each in special} <= set(map(id, kept))
    assert (len(kept), left_out.counts["sample"]["sequences"]) == (len(special) + 5, 95)


@pytest.mark.parametrize(
    ("params", "wrong_outputs", "end", "cause"),
    [
        (SCORED, 4, None, "RoPE scaling"),
        (SCORED, 4, 1064, "one stretch"),
        (SCORED, 1, None, "1 of the 4 sequences"),
        (SCORED | {"frequency_penalty": 0.1}, 4, None, "a penalty"),
    ],
)
def test_a_finding_says_from_where_long_outputs_part(judged, params, wrong_outputs, end, cause):
    logprobs = -2 + np.random.default_rng(0).normal(0, 0.02, (4, 2000))
    logprobs[:wrong_outputs, 1000:end] += np.random.default_rng(1).choice([-1, 1], 2000)[1000:end]
    replies = [reply(params, [nth] * 2000, row.tolist()) for nth, row in enumerate(logprobs)]
    finding = judged(replies, PROCESSED)[1].findings[0]

    assert "from position 1001 of the context" in finding.where
    assert (finding.cause, cause in finding.likely_cause) == ("late-positions", True)


def off_by_chance(nth, tokens=40):
    return reply(tokens=range(nth, nth + tokens), logprobs=np.random.default_rng(nth).normal(-2, 0.5, tokens).tolist())


def test_one_wrong_reply_is_not_put_down_to_the_weights_that_all_share(judged):
    healthy = [reply(tokens=range(nth, nth + 40)) for nth in range(1, 9)]
    (finding,) = judged([off_by_chance(0), *healthy])[1].findings

    assert (finding.cause, finding.likely_cause.startswith("nothing fits")) == (None, True)


def test_a_few_wrong_tokens_beyond_all_the_others_are_late_positions(judged):
    healthy = [reply(tokens=range(nth, nth + 40)) for nth in range(1, 9)]
    deep = reply(tokens=range(6), logprobs=[-3, -1.2, -1.4, -4, -0.2, -2.9], prompt=range(300))

    assert judged([deep, *healthy])[1].findings[0].cause == "late-positions"


@pytest.mark.parametrize(("error", "cause"), [(0.02, "shifted"), (1.0, "other-weights")])
def test_a_shift_in_a_part_is_named_only_if_it_fits(judged, error, cause):
    def uneven_model(entry, jobs, **_):
        summary, scores = constant_model(entry, jobs)
        values = Rows.of(due[:, None].tolist())
        return summary, [replace(scores[0], values=values, rounded=values.holding(due + 0.02)), *scores[1:]]

    draws = np.random.default_rng(0)
    due = -draws.uniform(4, 30, 200)
    served = np.concatenate([due[:100], due[99:-1]]) + draws.normal(0, error, 200)
    assert (
        judged([reply(tokens=range(200), logprobs=served.tolist())], worker=uneven_model)[1].findings[0].cause == cause
    )


def test_a_diagnosis_reads_a_bounded_sample(judged, monkeypatch):
    read, blame = [], causes.Explainer.blame
    monkeypatch.setattr(causes, "MOST_TOKENS", 200)
    monkeypatch.setattr(causes.Explainer, "blame", lambda *given: read.append(len(given[1])) or blame(*given))
    found, judgement = judged(list(map(off_by_chance, range(50))))

    assert (judgement.findings[0].cause, max(read) <= 2 * 200 / 40) == ("other-weights", True)
    assert "other weights" in causes.likely_cause(found.outputs, found.outputs)


def test_a_finding_outlives_a_diagnosis_that_crashes(judged, monkeypatch):
    monkeypatch.setattr(causes.Explainer, "blame", lambda *_: 1 / 0)
    judgement = judged([off_by_chance(0)])[1]

    assert (judgement.result.outcome, judgement.findings[0].cause) == ("fail", None)
    assert "ZeroDivisionError" in judgement.findings[0].likely_cause


@pytest.mark.parametrize(("wrong", "surveyed"), [(0, 0), (1, 1), (100, MOST_SURVEYED // MOST_OF_ONE)])
def test_only_sequences_that_disagree_are_surveyed_and_only_so_many(wrong, surveyed):
    served = np.random.default_rng(0).normal(-2, 0.04, (100, 200, 1))
    served[:wrong] += 0.3
    jobs = [Job([7] * 200, 0, [[7]] * 200, each.tolist(), noise=0.06) for each in served]
    chosen = worth_surveying(jobs, [Scores([[-2.0]] * 200, [], [], [], rounded=[[-2.01]] * 200)] * 100)

    assert list(chosen) == list(range(surveyed))


def test_rows_read_as_the_lists_that_they_hold():
    lists = [[1.0, 2.0], [], [3.0], [4.0, 5.0, 6.0]]
    rows = Rows.of(lists)

    assert [rows[part] for part in (-1, slice(1, 3), slice(3, 1), slice(None, None, -2))] == [
        lists[part] for part in (-1, slice(1, 3), slice(3, 1), slice(None, None, -2))
    ]
    assert (rows.heads(), rows.tails()) == ([row[:1] for row in lists], [row[1:] for row in lists])
