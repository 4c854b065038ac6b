"""Megatron needs a GPU. These tests use replies written from its source, and a stand-in: none has seen the real one."""

import json
from functools import partial
from pathlib import Path

import pytest
from proxy import Raw, proxy
from stand_in_megatron import AFTER, BEFORE, FLAVOURS, RELEASED, megatron

from vllm_conformance.runner.suites import all_clauses
from vllm_conformance.wire.dialect import Dialect
from vllm_conformance.wire.exchange import Exchange
from vllm_conformance.wire.megatron import SCHEMAS, flavour_of
from vllm_conformance.wire.request import PATHS, Request
from vllm_conformance.wire.schemas import first_problem

REPLIES = Path(__file__).with_name("wire") / "megatron-replies.json"
CHAT = Request("chat", params={"max_tokens": 2, "logprobs": 0}, messages=[{"role": "user", "content": "Go"}])
CHAT_CLAUSES = {clause.id for clause in all_clauses() if clause.family == "chat"}
NOWHERE = "http://127.0.0.1:1"  # Never reached: these proxies answer everything themselves.


def reply_of(flavour):
    return json.loads(REPLIES.read_text())[flavour]


def read(flavour, document, request=CHAT):
    dialect = Dialect(flavour=flavour)
    body = dialect.body(request, "EMPTY")
    return dialect.read(Exchange("1", "test", "check", PATHS["chat"], body, 200, json.dumps(document), 0.0, 0.0))


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_each_shape_is_recognised_and_read(flavour):
    reply = read(flavour, reply_of(flavour))
    assert flavour_of(reply_of(flavour)) == flavour
    assert (reply.problem, reply.unknown_fields) == (None, set())
    assert (reply.echoed_prompt, reply.only.token_ids, reply.only.text) == ([1, 2, 3], [7, 8], "Hi there")
    assert (reply.request.params, reply.request.asks_for_ids) == (CHAT.params, True)


def test_ids_are_turned_off_by_both_switches():
    request = CHAT.with_extra(return_token_ids=None)
    body = Dialect(flavour=AFTER).body(request, "EMPTY")
    assert (body["return_tokenized_data"], body["prevent_retokenization"]) == (False, False)
    assert not read(AFTER, reply_of(AFTER), request).request.asks_for_ids


@pytest.mark.parametrize("field", ["generation_log_probs", "policy_epoch", "kv_cache_epoch", "num_evictions"])
def test_what_the_pull_request_always_sends(field):
    document = reply_of(AFTER)
    del document["choices"][0]["message"][field]
    assert read(AFTER, document).problem.path == f"choices[0].message.{field}"


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_a_fractional_id_breaks_the_schema(flavour):
    document = reply_of(flavour)
    document["choices"][0]["message"]["generation_token_ids"] = [7.0]
    assert first_problem(SCHEMAS[flavour], document)


@pytest.mark.parametrize("document", [{}, {"choices": []}, {"choices": [{"message": {}, "token_ids": [7]}]}])
def test_other_replies_are_not_taken_for_megatrons(document):
    assert flavour_of(document) is None


@pytest.mark.parametrize(
    ("refusal", "message"),
    [(b"Missing 'messages' field", "looks like Megatron"), (b"no messages", "not a vLLM server")],
)
def test_a_server_that_refuses_every_chat(run, refusal, message):
    with proxy(NOWHERE, lambda call: Raw(400, refusal), every_path=True) as url:
        run("--url", url).assert_refused(message)


def run_on(run, miniature, flavour, *arguments):
    with proxy(miniature, partial(megatron, flavour=flavour), every_path=True) as url:
        return run("--url", url, "--workers", 0, *arguments)


@pytest.mark.live
def test_the_stand_in_gets_the_chat_clauses_and_the_guards(run, miniature):
    result = run_on(run, miniature, AFTER, "--model", "mini-qwen3")
    assert result.having("pass") >= CHAT_CLAUSES | {"shape.accepted", "shape.schema", "shape.usage"}, result.output
    assert result.having("not-applicable") >= {clause.id for clause in all_clauses() if clause.uses_generate}
    assert (result.status, result.report["drift"]) == (0, []), result.output
    assert "never been run against a live Megatron" in result.output


@pytest.mark.live
def test_the_stand_in_of_the_release_needs_no_model(run, miniature):
    result = run_on(run, miniature, RELEASED)
    assert (result.status, result.report["server"]["dialect"]["flavour"]) == (0, RELEASED), result.output
    assert result.having("pass") >= {"chat.ids-on-request", "chat.megatron-fields"}


@pytest.mark.live
def test_the_stand_in_from_before_the_pull_request_fails_what_that_mended(run, miniature):
    result = run_on(run, miniature, BEFORE, "--model", "mini-qwen3", "--only", "chat")
    assert result.having("fail") == {"chat.ids-on-request", "chat.ignore-eos", "chat.megatron-fields"}, result.output
    assert "predates" in result.output
