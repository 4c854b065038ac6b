"""Every clause fails on a real vLLM whose replies a proxy has broken."""

import pytest
from faults import SEEDED
from proxy import proxy

from vllm_conformance.harness.clause import all_clauses

CLAUSES = {clause.id: clause for clause in all_clauses()}
PAIRS = [pytest.param(each, fault, id=f"{each}:{fault.__name__}") for each in SEEDED for fault in SEEDED[each]]


def test_every_clause_has_a_seeded_fault():
    assert set(SEEDED) == set(CLAUSES)


@pytest.mark.live
@pytest.mark.parametrize(("clause_id", "fault"), PAIRS)
def test_the_clause_catches_its_fault(run, miniature, clause_id, fault):
    model = ["--model", "mini-qwen3"] if "model_facts" in CLAUSES[clause_id].needs else []
    with proxy(miniature, fault) as url:
        result = run("--url", url, *model, "--only", clause_id, "--disruptive", "--seed", 0, "--workers", 0)
    assert (result.status, result.outcomes) == (1, {clause_id: "fail"}), result.output
    assert result.report["problems"] == []
    assert "curl " in result.output
