"""A fault is excused only in its own releases, and only for its exact symptom."""

import pytest
from made_up import exchange, target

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
