"""Every clause fails on a real vLLM whose replies a proxy has broken."""

import pytest
from faults import KINDS, SEEDED

from vllm_conformance.runner.suites import all_clauses


def marks_of(fault):
    return [pytest.mark.server(fault.server), *[pytest.mark.extended] * fault.rare]


def test_every_clause_has_a_seeded_fault():
    assert {fault.clause for fault in SEEDED} == {clause.id for clause in all_clauses()}


def test_every_kind_of_fault_is_seeded():
    assert {fault.kind for fault in SEEDED} == set(KINDS)


@pytest.mark.live
@pytest.mark.parametrize(
    "fault",
    [pytest.param(each, id=f"{each.clause}:{each.name}", marks=marks_of(each)) for each in SEEDED],
)
def test_the_clause_catches_its_fault(servers, tmp_path, fault):
    result = servers.run_behind(fault, tmp_path)
    assert (result.status, result.outcomes[fault.clause]) == (1, "fail"), result.output
    assert result.report["problems"] == []
    assert "curl " in result.output
    if fault.cause:
        assert fault.cause in result.report["findings"][0]["likely_cause"], result.output
