"""Targets and replies for tests of our own logic. They claim nothing about vLLM."""

import json
from dataclasses import replace

from vllm_conformance.contract.model_facts import ModelFacts
from vllm_conformance.contract.target import ChatFrame, LogprobsMode, Target, Word
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.wire.dialect import Dialect
from vllm_conformance.wire.exchange import Exchange
from vllm_conformance.wire.request import PATHS, Request

TARGET = Target(
    url="http://127.0.0.1:1",
    served_name="model",
    version="0.32.0",
    context_length=256,
    block_size=16,
    max_logprobs=20,
    max_choices=4,
    dialect=Dialect(),
    mode=LogprobsMode(),
    mode_detected=True,
    declared_mode=None,
    absent={},
    model=ModelFacts(1000, 990, 2, [2, 0], [0, 1, 2], "bfloat16", False, {}, []),
    text_ids=list(range(100, 400)),
    words=[Word(500 + nth, f" w{letter}") for nth, letter in enumerate("abcdefghij")],
    chat_frame=ChatFrame([], [1, 10], [2, 1]),
    tolerance=Tolerance.from_noise(0.0, "bfloat16", False, {}),
    seconds_per_token=0.01,
    prefill_chunk=64,
    cache_blocks=20,
)


def target(**changes):
    return replace(TARGET, **changes)


def exchange(params, choices, name="main-1", prompt=(7,)):
    body = Request("generate", list(prompt), params).body("model")
    choices = [{"index": index, "finish_reason": "length"} | choice for index, choice in enumerate(choices)]
    response = json.dumps({"request_id": "r", "choices": choices})
    return Exchange(name, "test", "check", PATHS["generate"], body, 200, response, 0.0, 0.0)
