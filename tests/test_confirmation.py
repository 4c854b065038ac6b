"""A difference that is over its limit by little is confirmed by further cases, at the same limits all night."""

from types import SimpleNamespace

import pytest
from hypothesis import strategies as st
from made_up import TARGET, exchange
from simulation import ledger_after

from vllm_conformance.contract.expect import Ledger, expect, recording_into
from vllm_conformance.runner.budget import Budget
from vllm_conformance.runner.confirmation import TRUSTED_CASES
from vllm_conformance.runner.scenario import Scenario

HOURS = [0.5] * 2000


@pytest.mark.parametrize(
    ("shares", "fails"),
    [
        pytest.param([1.1, 0.5, 0.5], True, id="in a first case"),
        pytest.param([*HOURS, 1.1, 0.5, 0.5], False, id="once"),
        pytest.param([*HOURS, 1.1, 0.5, 1.1, 0.5], False, id="twice"),
        pytest.param([*HOURS, 1.1, 0.5, 1.1, 1.1, *HOURS], True, id="steadily, from late in the night"),
        pytest.param([0.5, 0.5, 0.5, 0.5, 2.0] * 10 + HOURS, True, id="in every fifth case"),
        pytest.param([*HOURS, 1.1, *[None] * 8, *HOURS], True, id="before cases that compare nothing"),
        pytest.param([*HOURS, 3.5, *HOURS], True, id="once, but far over"),
        pytest.param([*HOURS, 1.1], True, id="with no case left to clear it"),
    ],
)
def test_a_difference_over_its_limit(shares, fails):
    ledger = ledger_after(shares)
    assert bool(ledger.failures) == fails
    assert bool(ledger.notes) != fails
    assert ledger.tolerance_used == {"mean": max(filter(None, shares))}


def test_a_suspect_gets_fresh_cases_though_the_tokens_are_spent():
    server, ledger = SimpleNamespace(tokens_spent=0, purpose="check", killed=False), Ledger(lambda violation: None)
    reply, shares = TARGET.dialect.read(exchange({}, [{"token_ids": [5]}])), [0.5] * TRUSTED_CASES + [1.1, 0.5, 0.5]

    def body(case):
        server.tokens_spent += 1
        expect(reply).within("logprobs", "mean", shares.pop(0), expected="close", observed="far")

    with recording_into(ledger):
        Scenario(body, server, ledger, TRUSTED_CASES + 1, True, Budget(None)).run(st.lists(st.integers()), "1")
    assert (shares, ledger.failures) == ([], 0)


def test_a_stored_case_is_sent_again_and_no_other_clears_it():
    ledger, reply = Ledger(lambda violation: None), TARGET.dialect.read(exchange({}, [{"token_ids": [5]}]))

    def body(case):
        expect(reply).within("logprobs", "mean", case[0], expected="close", observed="far")

    stored = [[share] for share in (*[0.5] * TRUSTED_CASES, 2.0, 0.5, 0.5)]
    with recording_into(ledger):
        Scenario(body, SimpleNamespace(killed=False), ledger, 0, True, Budget(None)).rerun(stored)
    assert ledger.failures
