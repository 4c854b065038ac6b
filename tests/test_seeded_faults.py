"""Every clause fails on a real vLLM that a proxy or a plugin has broken, with and without noise on its logits."""

import re
from dataclasses import replace

import pytest
from faults import KINDS, SEEDED
from real_servers import EXTENDED, GPU_NOISE
from tapes import TAPED

from vllm_conformance.runner.suites import all_clauses

REPLY_RULES = {clause.id for clause in all_clauses() if clause.cases is None}
QUICK = [fault for fault in SEEDED if not (fault.rare or fault.extended or fault.server in EXTENDED)]
# On these servers, test_real_vllm.py and test_adapters.py show that the scenarios pass.
CONTROLS = {
    (fault.clause, fault.server): fault
    for fault in QUICK
    if fault.clause in REPLY_RULES or fault.server not in ("dense", "moe", "lora")
}
with_and_without_noise = pytest.mark.parametrize(
    "noise", [pytest.param(GPU_NOISE, id="noisy"), pytest.param(0, id="quiet", marks=pytest.mark.extended)]
)


def each_of(faults):
    return [
        pytest.param(each, id=f"{each.clause}:{each.name}", marks=pytest.mark.server(each.server)) for each in faults
    ]


def test_every_clause_has_a_proof_in_the_test_command():
    checkable = {clause.id for clause in all_clauses() if "gpu_transport" not in clause.needs}
    assert {fault.clause for fault in QUICK + TAPED} == checkable


def test_every_kind_of_fault_is_seeded():
    assert {fault.kind for fault in SEEDED} == set(KINDS)


@pytest.mark.live
@pytest.mark.parametrize("fault", each_of(QUICK))
@with_and_without_noise
def test_the_clause_catches_its_fault(servers, fault, noise):
    judgement = servers.judge(fault, noise)
    assert judgement.result.outcome == "fail", judgement
    assert judgement.findings[0].cause == fault.word, judgement.findings[0].likely_cause
    if fault.cause:
        assert fault.cause in judgement.findings[0].likely_cause
    if fault.parts_at:
        context = 8192 if fault.server == "long" else 512
        position = int(re.search(r"part from position (\d+)", judgement.findings[0].where)[1])
        assert -0.08 < position / context - fault.parts_at < 0.08


@pytest.mark.live
@pytest.mark.parametrize("fault", each_of(CONTROLS.values()))
@with_and_without_noise
def test_without_the_fault_it_does_not_fail(servers, fault, noise):
    judgement = servers.judge(replace(fault, edit=lambda call: None, in_engine=None), noise)
    assert judgement.result.outcome in ("pass", "known"), judgement


@pytest.mark.extended
@pytest.mark.parametrize("fault", each_of(SEEDED))
@with_and_without_noise
def test_a_whole_run_catches_the_fault(servers, tmp_path, fault, noise):
    result = servers.run_behind(fault, tmp_path, noise=noise)
    assert (result.status, result.outcomes[fault.clause]) == (1, "fail"), result.output
    assert result.report["problems"] == []
    assert "curl " in result.output
    assert result.report["findings"][0]["cause"] == fault.word, result.output
    if fault.cause:
        assert fault.cause in result.report["findings"][0]["likely_cause"], result.output
