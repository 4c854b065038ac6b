from types import SimpleNamespace

import pytest
from hypothesis import assume
from hypothesis import strategies as st

from vllm_conformance.contract.expect import Ledger
from vllm_conformance.runner import scenario
from vllm_conformance.runner.budget import Budget
from vllm_conformance.runner.scenario import SHRINK_CASES, Scenario

LISTS = st.lists(st.integers(), min_size=3)


def cases_tried(seed="1", tokens=50, fails=lambda case: False, ends=None, must_check=False, cases=LISTS):
    """Each case costs ten tokens."""
    server, ledger, tried = (
        SimpleNamespace(tokens_spent=0, purpose="check", killed=False),
        Ledger(lambda violation: None),
        [],
    )

    def body(case):
        tried.append(case)
        server.tokens_spent += 10
        ledger.failures += fails(case)

    Scenario(body, server, ledger, tokens, must_check, Budget(ends)).run(cases, seed)
    return tried


def test_the_fixed_case_comes_first_and_drawn_ones_fill_the_budget():
    tried = cases_tried()
    assert tried[0] == [0, 0, 0]
    assert len({repr(case) for case in tried}) == len(tried) == 5


def test_the_seed_picks_the_cases_even_in_ci(monkeypatch):
    monkeypatch.setenv("CI", "true")
    assert cases_tried("1") == cases_tried("1") != cases_tried("2")


def test_only_the_fixed_case_runs_after_the_deadline():
    assert cases_tried(ends=0.0) == [[0, 0, 0]]


def test_more_cases_are_drawn_while_the_condition_is_unmet():
    assert len(cases_tried(tokens=0, must_check=True)) == 3


def test_shrinking_has_a_budget_and_never_repeats_a_case():
    tried = cases_tried(tokens=10_000, fails=any)
    assert 2 < len({repr(case) for case in tried}) == len(tried) <= SHRINK_CASES + 2


def test_an_error_in_the_body_is_raised_as_it_is():
    with pytest.raises(ZeroDivisionError):
        cases_tried(fails=lambda case: 1 / 0)


def test_shrinking_ends_on_time_though_no_smaller_case_is_valid(monkeypatch):
    @st.composite
    def only_two_are_valid(draw):
        case = draw(LISTS)
        draws.append(case)
        assume(case in draws[:2])
        return case

    draws = []
    monkeypatch.setattr(scenario, "time", SimpleNamespace(monotonic=lambda: len(draws)))
    cases_tried(tokens=10_000, fails=any, cases=only_two_are_valid())
    assert 2 < len(draws) <= 2 + scenario.SHRINK_SECONDS
