"""The API key reaches no file or screen, and whichever word it is, it changes no verdict."""

import json
from dataclasses import replace

import pytest
from proxy import Raw
from runs import RELEASED_RUN
from stub_server import SENDER, judge_of_a_stub

from vllm_conformance import Request, expect_accepted
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.wire.api_key import ApiKey
from vllm_conformance.wire.exchange import read_exchanges

WORDS = ["token", "max_tokens", "prompt_token_ids", "token_id", "error", "length", "of", "e", "1", "16", "mini-qwen3"]
REFUSAL = {"error": {"message": "min_tokens must be less than or equal to max_tokens=16, got 17.", "code": 400}}


def judged(tmp_path, key, request, status, body):
    """The judgement, the reply as the clause saw it, and all that the run keeps of both."""
    replies = []

    def body_of_the_clause():
        replies.append(judge.server(SENDER).send_alone(request))
        expect_accepted(replies[0])

    with judge_of_a_stub(lambda call: Raw(status, body.encode()), tmp_path, key=key) as judge:
        judgement = judge.judge(SENDER, body_of_the_clause, {})
    return judgement, replies[0], judgement.to_text() + (judge.folder.exchanges / "main.jsonl").read_text()


@pytest.mark.parametrize("key", WORDS)
def test_a_refusal_is_judged_as_it_came(tmp_path, key):
    request = Request("generate", [7], {"min_tokens": 17})
    judgement, reply, _ = judged(tmp_path, key, request, 400, json.dumps(REFUSAL))
    assert reply.document == REFUSAL
    assert [finding.key for finding in judgement.findings] == ["min-tokens-refused"]
    (stored,) = read_exchanges(tmp_path / "run" / "exchanges")
    assert json.loads(stored.response)["error"]["code"] == 400


@pytest.mark.parametrize("key", WORDS)
def test_a_real_recording_is_stored_as_it_came(key):
    run, masks = StoredRun.open(RELEASED_RUN), ApiKey(key)
    good = [each for each in read_exchanges(run.folder.exchanges) if run.target.dialect.read(each).completions]
    assert good
    for exchange in good:
        stored = masks.hidden_in_body(masks.without_echoes(exchange.response, [run.target.served_name]), 200)
        later = run.target.dialect.read(replace(exchange, response=stored))
        completions = [replace(each, exchange=exchange) for each in later.completions]
        assert replace(later, exchange=exchange, completions=completions) == run.target.dialect.read(exchange)


@pytest.mark.parametrize("key", ["sesame", "hunter2", "sk-3f9a1c7e", 'a-long/key"of-letters'])
@pytest.mark.parametrize(
    ("status", "body"),
    [
        (401, lambda key: f"no such key: {key}"),
        (400, lambda key: json.dumps({"error": {"message": f"headers:\n{key}"}})),
        (200, lambda key: json.dumps({"choices": [], "request_id": f"Bearer {key}", "sent": {"keys": [key]}})),
        (200, lambda key: f"data: {json.dumps({'error': {'message': key}})}\n\n"),
    ],
    ids=["text", "error", "reply", "stream"],
)
def test_an_echoed_key_is_not_kept(tmp_path, key, status, body):
    *_, kept = judged(tmp_path, key, Request("generate", [7]), status, body(key))
    assert key[-6:] not in kept
    assert "[API key]" in kept
