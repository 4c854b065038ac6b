"""Sampling masks, teacher scoring and trace replay: on tapes of a real vLLM, and with `-m extended` on that vLLM."""

import os
from dataclasses import replace

import pytest
import tapes
from made_up import exchange, target
from proxy import Raw, proxy
from real_servers import GPU_NOISE, ON_RUNNER_V2

from vllm_conformance import Request
from vllm_conformance.checks.agreement import differences_until_parted
from vllm_conformance.judging.clients.contract import shipped
from vllm_conformance.runner.precautions import with_precautions

MASK_SERVER = target(absent={"greedy": "refused", "unfiltered": "refused"})
RECORDING = bool(os.environ.get("VLLM_CONFORMANCE_TEST_RECORD"))
PROOFS = tapes.TAPED + tapes.HEALTHY


def assert_as_due(fault, judgement):
    healthy = "known" if fault.clause == "errors.mask-needs-top-k" else "pass"
    assert judgement.result.outcome == ("fail" if fault.in_engine else healthy), judgement
    if fault.in_engine and fault.cause:
        assert fault.cause in judgement.findings[0].likely_cause


@pytest.mark.parametrize("fault", PROOFS, ids=tapes.name_of)
def test_on_a_tape_the_clause_fails_just_under_its_fault(fault, tmp_path):
    assert_as_due(fault, tapes.play(fault, tapes.load(fault), tmp_path))


@pytest.mark.live
@pytest.mark.parametrize(
    "fault", [pytest.param(x, marks=pytest.mark.server(x.server)) for x in PROOFS], ids=tapes.name_of
)
@pytest.mark.parametrize("noise", [GPU_NOISE, 0], ids=["noisy", "quiet"])
def test_on_the_server_the_clause_fails_just_under_its_fault(servers, fault, noise, tmp_path):
    probed = servers.prover(fault.server, noise).target_for(fault)
    with servers.under(fault.server, noise, fault.in_engine) as url:
        judgement, tape = tapes.record(fault, probed, url, tmp_path)
    assert_as_due(fault, judgement)
    if RECORDING and noise:
        tapes.save(fault, tape)


@pytest.mark.live
@pytest.mark.parametrize("noise", [GPU_NOISE, 0], ids=["noisy", "quiet"])
@pytest.mark.parametrize(
    "server", [pytest.param(name, marks=pytest.mark.server(name)) for name in sorted(ON_RUNNER_V2)]
)
def test_a_whole_run_raises_no_false_alarm(run, servers, server, noise):
    with servers.under(server, noise) as url:
        result = run("--url", url, "--model", "mini-qwen3", "--variant", server, "--workers", 2)
    assert (result.status, result.having("unproven")) == (0, set()), result.output
    assert result.having("pass") | result.having("known") >= {x.clause for x in tapes.TAPED if x.server == server}


def refuses_as_a_mask_server(call):
    """It shows how our side behaves. Its masks are not what a filter keeps."""
    if call.params.get("temperature") == 0 or (call.params.get("top_k") or 0) <= 0:
        return Raw(500, b'{"error": {"message": "", "type": "InternalServerError", "param": null, "code": 500}}')
    for choice in call.choices if call.route == "generate" else ():
        choice["sampling_mask"] = [[token_id] for token_id in choice["token_ids"]]
    return None


@pytest.mark.live
def test_a_run_fits_its_requests_to_a_server_that_demands_a_top_k(run, miniature):
    with proxy(miniature, refuses_as_a_mask_server) as url:
        result = run("--url", url, "--only", "finish.stop-id,errors.mask-needs-top-k,logprobs.no-side-effect")
    outcomes = {
        "finish.stop-id": "pass",
        "errors.mask-needs-top-k": "known",
        "logprobs.no-side-effect": "not-applicable",
    }
    assert (result.status, result.outcomes) == (0, outcomes), result.output


@pytest.mark.parametrize(
    ("params", "sent"),
    [
        ({}, {"top_k": 50}),
        ({"top_k": -1, "temperature": 0.7}, {"top_k": 50, "temperature": 0.7}),
        ({"top_k": 7}, {"top_k": 7}),
        ({"temperature": 0, "top_k": 7}, {"temperature": 1.0, "top_k": 1}),
        ({"temperature": 0, "logprobs": 0}, {"temperature": 1.0, "top_k": 50, "logprobs": 0}),
        ({"temperature": -1, "top_k": -2}, {"temperature": -1, "top_k": -2}),
    ],
)
def test_a_mask_server_gets_the_nearest_request_and_an_invalid_one_stays_invalid(params, sent):
    request = with_precautions(Request("generate", [7], params), MASK_SERVER, may_kill=False)
    assert request.with_params(seed=None).params == sent


def test_a_shipped_call_gets_a_top_k_and_the_users_own_goes_as_written():
    call = next(contract for contract in shipped() if contract.name == "vime").calls[0]
    own = replace(call, headers={"x-team": "rl"})
    sent = [with_precautions(each.request(MASK_SERVER), MASK_SERVER, may_kill=False) for each in (call, own)]
    assert [each.body("model")["sampling_params"]["top_k"] for each in sent] == [50, -1]


def test_a_sampled_token_in_place_of_the_last_alternative_is_no_difference():
    def listing(*scores):
        entries = [{"token_id": nth, "logprob": score, "rank": 1} for nth, score in enumerate(scores)]
        choice = {"token_ids": [0], "logprobs": {"content": [entries[0] | {"top_logprobs": entries}]}}
        return MASK_SERVER.dialect.read(exchange({"logprobs": 3}, [choice])).only

    as_chat, as_generate = listing(-9.0, -1.0, -2.0), listing(-9.0, -1.0, -2.0, -3.0)
    assert list(differences_until_parted(as_chat, as_generate)) == [[0.0] * 4]
