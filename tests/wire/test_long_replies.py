"""A long reply is read and recorded in slices, and must come out as it would whole."""

import json
from dataclasses import replace

import pytest
from made_up import TARGET, exchange
from stub_server import SENDER

from vllm_conformance.judging import pool
from vllm_conformance.judging.judge import Judge
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.wire import dialect, slices
from vllm_conformance.wire.exchange import Recorder, read_exchanges


def choice(tokens):
    scores = [{"token_id": nth, "logprob": -0.5 - nth, "rank": 1} for nth in range(tokens)]
    content = [each | {"top_logprobs": scores[: nth % 3]} for nth, each in enumerate(scores)]
    return {"token_ids": [*range(tokens)], "logprobs": {"content": content}}


GROUP = exchange({"n": 3}, [choice(5), choice(0), choice(7)])
LAST = '"logprob": -6.5'
DEEP = "[" * 59 + "]" * 59


@pytest.fixture
def in_slices(monkeypatch):
    def read(sent):
        monkeypatch.setattr(dialect, "_HUGE_BODY", 0)
        monkeypatch.setattr(slices, "_ENTRIES_A_SLICE", 2)
        return TARGET.dialect.read(sent)

    return read


def test_slices_add_up_to_the_whole(in_slices):
    sent = replace(GROUP, response=GROUP.response.replace(LAST, f'"new": 1, {LAST}'))
    whole, sliced = TARGET.dialect.read(sent), in_slices(sent)

    assert sliced == whole
    assert sliced.unknown_fields == {"choices[].logprobs.content[].new"}
    assert (whole.abridged, sliced.abridged) == (None, slices.abridged(whole.document))


@pytest.mark.parametrize(
    ("sound", "broken"),
    [
        (LAST, '"logprob": NaN'),
        (LAST, '"logprob": "-6.5"'),
        (LAST, f"{LAST}, {LAST}"),
        (LAST, f'"new": {DEEP}, {LAST}'),
        (LAST, f'"new": "\udcff", {LAST}'),
        ('"token_id": 6', '"token_id": 6.0'),
        ('"index": 2', '"index": -2'),
        ('"index": 2', '"index": 2, "index": 2'),
        ('{"content": []}', '{"content": [], "content": []}'),
        ('{"content": []}', "{}"),
        ('"request_id": "r"', '"choices": [], "request_id": "r"'),
    ],
)
def test_a_fault_in_any_slice_is_named_as_in_the_whole(in_slices, sound, broken):
    sent = replace(GROUP, response=GROUP.response.replace(sound, broken))
    problem = TARGET.dialect.read(sent).problem
    assert problem is not None
    assert in_slices(sent).problem == problem


def test_a_long_reply_is_recorded_exactly(tmp_path):
    sent = [replace(GROUP, response=piece * 70_000) for piece in ('"\\\n😀é', "abc\udcff")]
    for each in sent:
        Recorder(tmp_path, "main").add(each)
    assert list(read_exchanges(tmp_path)) == sent
    assert json.loads((tmp_path / "main.jsonl").read_text("ascii").splitlines()[0])["response"] == sent[0].response


@pytest.mark.parametrize("response", ["short", "x" * 300_000, "\udcff" * 50_000], ids=["short", "long", "no UTF-8"])
def test_a_response_that_is_not_needed_is_left_out(tmp_path, response):
    first, second = (replace(GROUP, id=name, response=response) for name in "12")
    for each in (first, second):
        Recorder(tmp_path, "main").add(each)
    found = read_exchanges(tmp_path, needs_response=lambda each: each.id == "2")
    assert list(found) == [replace(first, response=""), second]


def test_only_the_sender_of_long_replies_is_thinned_for_the_pooled_rules(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_BYTES_A_SENDER", 1)
    for nth in range(12):
        recorder = Recorder(tmp_path, f"worker{nth // 6}")
        recorder.add(replace(GROUP, id=f"long-{nth}", sender="long", response="x" * 120_000))
        recorder.add(replace(GROUP, id=f"short-{nth}", sender="short", response=""))

    def taken(most, wants=lambda each: True):
        return [each.id for each in pool.Pool.of(tmp_path, most, wants)]

    assert [each for each in taken(100) if "long" in each] == ["long-0", "long-4", "long-8"]
    assert (len(taken(100)), len(taken(4))) == (15, 4)
    assert taken(2, lambda each: each.id in ("short-1", "short-7")) == ["short-1", "short-7"]


@pytest.mark.parametrize(
    ("sent", "notes"), [(2, []), (4, ["It judged an even sample: 2 of the 4 replies that it could use."])]
)
def test_a_pooled_rule_that_got_only_a_sample_says_so(tmp_path, monkeypatch, sent, notes):
    monkeypatch.setattr("vllm_conformance.judging.judge.MOST_POOLED_REPLIES", 2)
    judge, rule = Judge(TARGET, RunFolder.create(tmp_path / "run")), replace(SENDER, pooled=True)
    for _ in range(sent):
        Recorder(judge.folder.exchanges, "main").add(GROUP)
    assert judge.judge(rule, lambda replies: list(replies), {"replies": judge.pooled_replies(rule)}).notes == notes


def test_a_pooled_rule_reads_only_the_replies_to_requests_that_it_accepts(tmp_path):
    judge = Judge(TARGET, RunFolder.create(tmp_path / "run"))
    for n in (1, 2):
        Recorder(judge.folder.exchanges, "main").add(exchange({"n": n}, [choice(1)] * n))

    def choices_for(pooled):
        return [len(reply.completions) for reply in judge.pooled_replies(replace(SENDER, pooled=pooled))]

    assert (choices_for(True), choices_for(lambda request: request.params["n"] > 1)) == ([1, 2], [2])
