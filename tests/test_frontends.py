"""The real Rust frontend and router are recognised and raise no false alarm. Dynamo has fixtures and a stand-in."""

import json
from dataclasses import replace

import pytest
from made_up import exchange, target
from proxy import Raw, proxy
from stand_in_dynamo import as_dynamo

from vllm_conformance.contract.expect import Violation
from vllm_conformance.judging.known_faults import recognise
from vllm_conformance.wire.dialect import Dialect

ROUTER_CLAUSES = {"isolation.session-affinity", "shape.router-fields", "shape.router-parameters"}
DYNAMO = Dialect("0.21", usage=False, stop_reason=False, echoes_prompt=False, flavour="dynamo")
SHORT = ("--workers", 0, "--seed", 0, "--reference", "off")


@pytest.mark.live
@pytest.mark.server("rust")
def test_the_rust_frontend_has_only_known_faults(run, miniature):
    result = run("--url", miniature, "--model", "mini-qwen3", "--variant", "rust", "--seed", 0)
    assert (result.status, result.report["server"]["frontend"]) == (0, "rust"), result.output
    assert result.known_faults >= {"negative-top-k-refused", "logit-bias-refused", "prompt-logprobs-unordered"}


@pytest.mark.extended
@pytest.mark.server("router")
def test_the_router_has_only_known_faults(run, miniature, servers):
    result = run("--url", miniature, *servers.companions("router"), "--model", "mini-qwen3", "--seed", 0)
    assert result.status == 0, result.output
    assert result.having("pass") | result.having("known") >= ROUTER_CLAUSES


@pytest.mark.live
@pytest.mark.server("router")
def test_a_router_is_recognised_without_its_workers_and_never_paused(run, miniature):
    result = run("--url", miniature, "--disruptive", "--only", "lifecycle,isolation.session-affinity", *SHORT)
    assert result.report["server"]["frontend"] == "router"
    assert set(result.outcomes.values()) == {"not-applicable"}, result.output
    assert "--worker-url" in result.report["server"]["absent_features"]["workers"]


@pytest.mark.extended
@pytest.mark.server("router")
def test_one_worker_for_every_session_is_no_pass(run, miniature, servers):
    with proxy(miniature, lambda call: call.headers["x-session-id"] and one_session(call)) as url:
        result = run("--url", url, *servers.companions("router"), "--only", "isolation.session-affinity", *SHORT)
    assert result.outcomes == {"isolation.session-affinity": "not-run"}, result.output


def one_session(call):
    call.headers.replace_header("x-session-id", "the same")


@pytest.mark.live
@pytest.mark.server("render-server")
def test_a_render_server_starts_beside_the_server(servers):
    assert [flag.partition("=")[0] for flag in servers.companions("render-server")] == ["--render-url"]


@pytest.mark.live
def test_the_wrong_frontend_or_workers_are_refused(run, miniature):
    run("--url", miniature, "--model", "mini-qwen3", "--variant", "rust").assert_refused("Rust frontend")
    run("--url", miniature, "--worker-url", miniature).assert_refused("router's own address")
    with proxy(miniature, lambda call: Raw(404), every_path=True) as stranger:
        run("--url", miniature, "--worker-url", stranger).assert_refused("does not serve")


@pytest.mark.live
def test_a_stand_in_for_dynamo_is_judged_on_generate_alone(run, miniature):
    only = "shape.parameter-forms,finish.stop-id,logprobs.labels,stream.done,errors.unknown-model"
    with proxy(miniature, as_dynamo, every_path=True) as url:
        run("--url", url).assert_refused("--model")
        result = run("--url", url, "--model", "mini-qwen3", "--only", only, *SHORT)
    assert (result.status, result.report["server"]["frontend"]) == (0, "dynamo"), result.output
    assert result.having("pass") == {"finish.stop-id", "logprobs.labels", "errors.unknown-model"}
    assert "negative-top-k-refused" in result.known_faults


@pytest.mark.parametrize(
    ("card", "advice"), [({}, "context_window"), ({"context_window": 512}, "DYN_VLLM_ENABLE_INFERENCE_V1_GENERATE")]
)
def test_a_dynamo_that_cannot_be_tested_gets_its_own_advice(run, card, advice):
    models = Raw(200, json.dumps({"data": [{"id": "m", "owned_by": "nvidia"} | card]}).encode())
    with proxy("http://unused", lambda call: models if call.path == "/v1/models" else Raw(404), True) as url:
        run("--url", url).assert_refused(advice)


def test_dynamos_reply_is_read():
    entry = {"token": "token_id:5", "logprob": -0.5, "bytes": list(b"token_id:5")}
    choice = {"token_ids": [5], "routed_experts": None, "logprobs": {"content": [entry | {"top_logprobs": [entry]}]}}
    reply = DYNAMO.read(exchange({"logprobs": 1}, [choice]))
    assert reply.only.labels_match and not reply.unknown_fields


@pytest.mark.parametrize(
    "change",
    [{"token_ids": None}, {"finish_reason": None}, {"logprobs": {"content": [{"token_id": 5, "logprob": -0.5}]}}],
)
def test_a_broken_dynamo_reply_does_not_fit(change):
    assert DYNAMO.read(exchange({}, [{"token_ids": [5]} | change])).problem


@pytest.mark.parametrize(
    ("frontend", "scores", "excused"),
    [
        ("rust", [(-1, 2), (-1, 2), (-2, 3)], True),
        ("python", [(-1, 2), (-1, 2), (-2, 3)], False),
        ("rust", [(-1, 2), (-1.5, 2), (-2, 3)], False),
        ("rust", [(-1, 2), (-1, 2), (-2, 2)], False),
    ],
)
def test_only_a_tie_excuses_a_repeated_rank(frontend, scores, excused):
    listed = [{"token_id": 5 + nth, "logprob": value, "rank": rank} for nth, (value, rank) in enumerate(scores)]
    choice = {"token_ids": [5], "logprobs": {"content": [listed[0] | {"top_logprobs": listed}]}}
    violation = Violation("ranks", None, None, "", (exchange({"logprobs": 3}, [choice]),), None)
    assert bool(recognise(violation, target(frontend=frontend))) == excused


@pytest.mark.parametrize(("second", "excused"), [({"9": -1, "8": -2}, True), ({"9": -1, "7": -2}, False)])
def test_prompt_logprobs_are_excused_for_their_order_only(second, excused):
    items = [None, {token: {"logprob": value} for token, value in second.items()}]
    sent = exchange({"prompt_logprobs": 1}, [{"token_ids": [5]}], prompt=(7, 8))
    answered = replace(sent, response=json.dumps(json.loads(sent.response) | {"prompt_logprobs": items}))
    violation = Violation("tokens of the prompt logprobs", [None, 8], [None, 9], "", (answered,), None)
    assert bool(recognise(violation, target(frontend="rust"))) == excused
