"""What our side of the wire allows a crowd of long outputs. The stub shows nothing about vLLM."""

import json
import resource
import threading
import time
import weakref

import pytest
from made_up import target
from proxy import Raw
from stub_server import SENDER, judge_of_a_stub

from vllm_conformance import Request, expect
from vllm_conformance.errors import ConformanceError
from vllm_conformance.wire import connection
from vllm_conformance.wire.size import Size

SHORT = Request("generate", [7], {"max_tokens": 1})


def output_of(tokens):
    choice = {"index": 0, "token_ids": [123456] * tokens, "finish_reason": "length"}
    return Raw(200, json.dumps({"request_id": "r", "choices": [choice]}).encode())


def test_256_requests_are_in_flight_at_once(tmp_path):
    all_there = threading.Barrier(256, timeout=30)

    def answers_only_a_full_house(call):
        if call.route:
            all_there.wait()
        return output_of(1)

    with judge_of_a_stub(answers_only_a_full_house, tmp_path) as judge:
        assert sum(reply.readable for reply in judge.server(SENDER).send([SHORT] * 256)) == 256


@pytest.mark.parametrize("hard", [4096, 256])
def test_a_crowd_raises_the_limit_on_open_files_or_names_it(tmp_path, monkeypatch, hard):
    limits = [(64, hard)]

    def setrlimit(_, new):
        if new[0] > hard:
            raise ValueError("not allowed to raise maximum limit")
        limits.append(new)

    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", setrlimit)
    with judge_of_a_stub(lambda _: output_of(1), tmp_path) as judge:
        if hard == 256:
            with pytest.raises(ConformanceError, match=r"200 requests at once need .*`ulimit -Hn`"):
                judge.server(SENDER).send([SHORT] * 200)
        else:
            judge.server(SENDER).send([SHORT] * 8)
            assert limits[-1][0] > 64 + 8


def test_feeding_keeps_no_long_reply_and_counts_its_checks(tmp_path):
    seen = []

    def each(index, reply):
        expect(reply).equal("earlier replies in memory", observed=[ref for ref in seen if ref()], expected=[])
        seen.append(weakref.ref(reply))

    with judge_of_a_stub(lambda _: output_of(150_000), tmp_path) as judge:
        judge.server(SENDER).send_alone(SHORT)
        result = judge.judge(SENDER, lambda: judge.server(SENDER).feed([SHORT] * 3, each), {}).result
    assert (result.outcome, result.checks) == ("pass", {"generate": 3})


def test_an_output_without_max_tokens_may_fill_the_context(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "MAX_BODY_BYTES", 2**10)
    with judge_of_a_stub(lambda _: output_of(131_000), tmp_path, target(context_length=2**17)) as judge:
        server, unlimited = judge.server(SENDER), SHORT.with_params(max_tokens=None)
        assert server.send_alone(unlimited).readable
        assert server.patience.for_batch([unlimited]) >= server.patience.for_batch(
            [SHORT.with_params(max_tokens=2**17)]
        )


def test_a_server_that_is_writing_out_many_logprobs_need_not_answer_its_health_route(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "HEALTH_SECONDS", 0.01)
    monkeypatch.setattr(connection, "HEALTH_MISSES", 1)
    monkeypatch.setattr(connection, "_HEALTH_PAUSE", 0.01)
    with judge_of_a_stub(lambda call: time.sleep(0.3 if call.route else 0.05), tmp_path) as judge:
        group = SHORT.with_params(max_tokens=200, n=64, logprobs=20)
        assert judge.server(SENDER).send_alone(group).exchange.status == 200


@pytest.mark.parametrize(
    ("asked", "scores"),
    [
        (Request("generate", [7], {"n": 64, "max_tokens": 32_768, "logprobs": 20}), 64 * 32_768 * 21),
        (Request("generate", [7] * 30_000, {"max_tokens": 1, "prompt_logprobs": 20}), 29_999 * 21),
        (Request("generate", [7], {"max_tokens": 2, "logprobs": -1}), 2 * 151_936),
        (Request("generate", [7], {"max_tokens": 100, "logprob_token_ids": [*range(128)]}), 100 * 129),
        (Request("completions", [7] * 30_000, {"max_tokens": 1, "logprobs": 5, "echo": True}), 30_000 * 6),
        (Request("chat", [], {"logprobs": 0}, [{"role": "user", "content": "word " * 9000}]), 40_960 - 9000),
    ],
)
def test_a_request_is_allowed_all_the_logprobs_that_it_can_get(asked, scores):
    assert scores <= Size.of(asked, 40_960).scores <= 4 * scores


def test_an_invalid_request_is_allowed_no_more_than_the_context():
    absurd = Request("generate", [7], {"max_tokens": 10**12, "n": "two", "logprobs": [], "logprob_token_ids": 3})
    assert Size.of(absurd, 512).tokens == 512
