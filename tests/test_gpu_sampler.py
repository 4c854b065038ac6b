"""A fault of the sampler that only a GPU runs."""

import json
import subprocess
from pathlib import Path

import pytest
from made_up import exchange, target
from runs import VLLM

from vllm_conformance.contract.expect import Violation
from vllm_conformance.judging.known_faults import recognise
from vllm_conformance.servers.install import install


@pytest.mark.extended
def test_vllms_kernel_skips_top_p_only_on_extreme_logits(tmp_path):
    extreme = [{1: 100.0, 2: 0.0}, {1: 25.0, 2: 0.0}, {301: 100.0, 302: 98.0}]
    plain = [{1: 2.0, 2: 0.0}, {1: 20.0, 2: 0.0}, {301: 80.0, 302: 78.0}]
    command = [install(VLLM, print).python, Path(__file__).with_name("triton_top_p.py"), json.dumps(extreme + plain)]
    kept = json.loads(subprocess.check_output(command, cwd=tmp_path).splitlines()[-1])
    assert list(map(len, kept)) == [2, 2, 2, 1, 1, 1]


@pytest.mark.parametrize(
    ("params", "on_a_cpu", "known"),
    [
        ({"allowed_token_ids": [1, 2], "logit_bias": {"1": 100}}, False, True),
        ({"allowed_token_ids": [1, 2], "logit_bias": {"1": 100}}, True, False),
        ({"allowed_token_ids": [1, 2], "logit_bias": {"1": 5}}, False, False),
        ({"logit_bias": {"1": 100}}, False, False),
    ],
)
def test_an_ignored_top_p_is_excused_only_there(params, on_a_cpu, known):
    asked = exchange(params | {"top_p": 0.3, "top_k": 50, "temperature": 1.0}, [{"token_ids": [1]}])
    fault = recognise(Violation("token kept by top_p", "", "", "", (asked,), None), target(on_a_cpu=on_a_cpu))
    assert bool(fault) == known
