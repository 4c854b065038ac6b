"""A fault is excused only in its own releases, and only for its exact symptom."""

from dataclasses import replace

import pytest
from made_up import TARGET, exchange, target

from vllm_conformance.contract.expect import Violation
from vllm_conformance.contract.symptom import SYMPTOMS
from vllm_conformance.judging.known_faults import faults, recognise


def known(version, subject, params, choices):
    violation = Violation(subject, 20, 16, "", (exchange(params, choices),), None)
    fault = recognise(violation, target(version=version))
    return fault and fault.id


def test_every_catalogued_fault_has_a_symptom():
    assert sorted(faults()) == sorted(SYMPTOMS)


@pytest.mark.parametrize(
    ("version", "excused"),
    [("0.21.0+cpu", True), ("0.21.1rc1.dev5", True), ("0.22.0rc1", False), ("0.1.dev1", False), (None, False)],
)
def test_a_fixed_fault_that_returns_is_a_failure(version, excused):
    found = known(version, "number of tokens", {}, [{"token_ids": [5] * 16}])
    assert found == ("omitted-max-tokens-means-16" if excused else None)


@pytest.mark.parametrize(
    ("subject", "params", "length"),
    [("number of tokens", {}, 15), ("number of tokens", {"max_tokens": 20}, 16), ("usage", {}, 16)],
)
def test_a_similar_symptom_is_not_excused(subject, params, length):
    assert known("0.21.0", subject, params, [{"token_ids": [5] * length}]) is None


def test_lost_choices_are_known_but_repeated_ones_are_not():
    choice = {"token_ids": [5], "index": 1}
    assert known("0.28.0", "choice indexes", {"n": 3}, [choice]) == "choices-lost"
    assert known("0.28.0", "choice indexes", {"n": 3}, [choice, choice]) is None


V1, LONG = {"runner_v2": "V1"}, [7] * 65
UNPADDED = replace(TARGET.model, tokenizer_size=1000)
DEATHS = {
    "long-id-list-kills": ({"allowed_token_ids": list(range(1025))}, [7], {}),
    "stop-id-outside-kills": ({"min_tokens": 1, "stop_token_ids": [1000]}, [7], {}),
    "routing-start-kills": ({"routed_experts_prompt_start": 1}, [7], {}),
    "long-minimum-stops-the-engine": ({"min_tokens": 256, "max_tokens": None}, [7], {}),
    "seeded-chunks-kill": ({"seed": 0}, LONG, {"on_a_cpu": True, "absent": V1}),
    "scored-batch-kills": ({"prompt_logprobs": 0}, [7], {"absent": {"prompt_logprobs": "LoRA on a CPU"}}),
    "first-id-outside-kills": ({}, [1000], {"model": UNPADDED}),
    "unchecked-id-kills": ({}, [5000], {"absent": {"stop_strings": "no tokenizer"}}),
    "multiline-choice-kills": ({"structured_outputs": {"choice": ["a\nb"]}}, [7], {"version": "0.25.0"}),
}
"""The parameters, the prompt and the server."""


def excuse_for_a_death(fault, params=None, prompt=None, **server):
    own_params, own_prompt, own_server = DEATHS[fault]
    culprit = replace(exchange(own_params | (params or {}), [], prompt=prompt or own_prompt), status=500)
    violation = Violation("server after this request", "alive", "dead", "", (culprit,), None)
    found = recognise(violation, target(**{"version": "0.28.0"} | own_server | server))
    return found and found.id


def test_every_known_death_is_excused_under_its_conditions():
    deaths = [name for name, fault in faults().items() if fault["subject"] == "server after this request"]
    deaths = [name for name in deaths if "generate" in faults()[name]["routes"]]
    assert [excuse_for_a_death(name) for name in deaths] == deaths


@pytest.mark.parametrize(
    ("fault", "change"),
    [
        ("long-id-list-kills", {"absent": V1}),
        ("long-id-list-kills", {"params": {"allowed_token_ids": list(range(1024))}}),
        ("stop-id-outside-kills", {"params": {"min_tokens": 0}}),
        ("stop-id-outside-kills", {"params": {"stop_token_ids": [999]}}),
        ("routing-start-kills", {"absent": {"routed_experts": "dense"}}),
        ("long-minimum-stops-the-engine", {"params": {"min_tokens": 255}}),
        ("seeded-chunks-kill", {"on_a_cpu": False}),
        ("seeded-chunks-kill", {"absent": {}}),
        ("seeded-chunks-kill", {"prompt": LONG[1:]}),
        ("scored-batch-kills", {"absent": {}}),
        ("first-id-outside-kills", {"model": TARGET.model}),
        ("unchecked-id-kills", {"absent": {"tokenize": "a gateway hides it"}}),
        ("unchecked-id-kills", {"frontend": "dynamo"}),
    ],
)
def test_a_death_outside_those_conditions_is_not_excused(fault, change):
    assert excuse_for_a_death(fault, **change) is None
