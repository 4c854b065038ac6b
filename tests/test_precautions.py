"""What a run spares a server, what it waits for, and how it tells a live server from a dead one."""

import base64
import io
import json
import time
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from made_up import TARGET, target
from proxy import Hangup, Raw
from stub_server import SENDER, judge_of_a_stub

from vllm_conformance import Request
from vllm_conformance.checks.routing import sound_routing
from vllm_conformance.contract.clause import Phase
from vllm_conformance.errors import ServerLostError
from vllm_conformance.probe.engine import absent_engine_features
from vllm_conformance.probe.reach import Identity
from vllm_conformance.runner import live_judge
from vllm_conformance.wire import connection, control

SCORED = Request("generate", [7, 8], {"max_tokens": 1, "prompt_logprobs": 0})
CPU, GPU = ({"device_config": {"device_type": name}} for name in ("cpu", "cuda"))
GPU_METRICS = 'vllm:cache_config_info{block_size="16"} 1.0\nvllm:num_requests_running 0.0\n'


def routes_48_layers(call):
    rows = len(call.body["token_ids"]) - call.params.get("routed_experts_prompt_start", 0)
    np.save(file := io.BytesIO(), np.broadcast_to(np.arange(8, dtype=np.uint8), (rows, 48, 8)))
    routing = base64.b64encode(file.getvalue()).decode()
    choice = {"index": 0, "token_ids": [5], "finish_reason": "length", "routed_experts": routing}
    return Raw(200, json.dumps({"request_id": "r", "choices": [choice]}).encode())


def test_a_prompt_that_fills_a_long_context_asks_for_little_routing(tmp_path):
    long = target(context_length=262_144, model=None)
    with judge_of_a_stub(routes_48_layers, tmp_path, long) as judge:
        reply = judge.server(SENDER).send_alone(Request("generate", [7] * 262_143, {"max_tokens": 1}))
    assert sound_routing(reply.only, long).shape == (256, 48, 8)
    assert (judge.folder.exchanges / "main.jsonl").stat().st_size < 2**20


def test_the_limit_on_a_reply_grows_with_its_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "MAX_BODY_BYTES", 2**16)
    with judge_of_a_stub(routes_48_layers, tmp_path, target(context_length=4096)) as judge:
        assert judge.server(SENDER).send_alone(Request("generate", [7] * 4000, {"max_tokens": 1})).readable


@pytest.mark.parametrize("call", [control.RELOAD_WEIGHTS, control.SLEEP, control.WAKE_UP], ids=lambda each: each.label)
def test_moving_the_weights_may_take_longer_than_a_request(tmp_path, monkeypatch, call):
    monkeypatch.setattr(live_judge, "_BASE_PATIENCE_SECONDS", 0.05)
    with judge_of_a_stub(lambda _: time.sleep(0.2), tmp_path, target(seconds_per_token=0.0)) as judge:
        server = judge.server(SENDER)
        assert server.send_alone(call).exchange.status == server.send_last(call).exchange.status == 200
        with pytest.raises(ServerLostError, match="hangs"):
            server.send_alone(SCORED)


@pytest.mark.parametrize("behind_a_gateway", [False, True])
def test_a_server_that_closes_its_connection_after_a_500_is_alive(tmp_path, behind_a_gateway):
    looks = count()

    def resets_the_first_look(call):
        if call.path == "/health" and next(looks) == 0:
            if behind_a_gateway:
                return Raw(502)
            raise Hangup
        return Raw(500) if call.route else None

    with judge_of_a_stub(resets_the_first_look, tmp_path) as judge:
        assert judge.server(SENDER).send_alone(SCORED).exchange.status == 500


@pytest.mark.parametrize(("phase", "outcome"), [(Phase.QUIET, "not-applicable"), (Phase.LETHAL, "not-run")])
def test_only_a_lethal_clause_sends_prompt_logprobs_where_they_kill(tmp_path, phase, outcome):
    sent, sender = [], replace(SENDER, phase=phase)
    fragile = TARGET.lacking({"prompt_logprobs": "they kill"})
    with judge_of_a_stub(lambda call: sent.append(call.params), tmp_path, fragile) as judge:
        judgement = judge.judge(sender, lambda: judge.server(sender).send_alone(SCORED), {})
    assert ("prompt_logprobs" in sent[0], judgement.result.outcome) == (phase == Phase.LETHAL, outcome)


@pytest.mark.parametrize(
    ("feature", "present", "shown"),
    [
        ("prompt_logprobs", True, {"config": CPU}),
        ("prompt_logprobs", True, {"config": GPU | {"lora_config": {"max_loras": 1}}}),
        ("prompt_logprobs", False, {"config": CPU | {"lora_config": {"max_loras": 1}}}),
        ("prompt_logprobs", False, {"metrics": "# TYPE vllm:lora_requests_info gauge"}),
        ("prompt_logprobs", True, {"metrics": "# TYPE vllm:lora_requests_info gauge", "handler": "rust"}),
        ("prompt_logprobs", False, {"serves_adapters": True}),
        ("offload", True, {"config": GPU | {"model_config": {"enable_sleep_mode": True}}}),
        ("offload", False, {"config": GPU | {"model_config": {"enable_sleep_mode": False}}}),
        ("offload", False, {}),
        ("one_api_process", False, {"config": {"parallel_config": {"_api_process_count": 8}}}),
        ("one_api_process", False, {"metrics": GPU_METRICS}),
        ("one_api_process", True, {"metrics": GPU_METRICS + "python_info 1.0"}),
        ("runner_v2", False, {"config": CPU}),
        ("runner_v2", True, {"config": CPU, "version": "0.35.0"}),
        ("runner_v2", True, {"metrics": GPU_METRICS}),
        ("runner_v2", False, {"config": GPU, "chooses_runner_v2": False}),
    ],
)
def test_what_a_server_shows_of_itself(feature, present, shown):
    identity = replace(Identity("model", 512, "0.30.0", "", {}), **shown)
    assert (feature not in absent_engine_features(identity, [], None, True)) == present
