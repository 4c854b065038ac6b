"""Each statistical test keeps its rate in 10,000 simulated healthy runs, and still has power."""

import itertools

import pytest
from simulation import AGREEMENTS, agreement_alarms, distribution_alarms

from vllm_conformance.checks.distribution import FALSE_ALARM_RATE

RUNS = 10_000


def test_a_right_sampler():
    assert distribution_alarms(RUNS) <= FALSE_ALARM_RATE * RUNS


@pytest.mark.parametrize("error", [1.2, 0.8])
def test_a_temperature_wrong_by_a_fifth(error):
    assert distribution_alarms(RUNS, error) > 0.99 * RUNS


@pytest.mark.parametrize("name", AGREEMENTS)
def test_healthy_noise(name):
    assert agreement_alarms(RUNS, **AGREEMENTS[name]) <= 1


def test_a_night_of_ten_thousand_cases_on_a_server_so_noisy_that_fixed_limits_fail_it():
    rescoring, numbers = AGREEMENTS["rescoring, dense"] | {"spread": 0.08}, itertools.count(1)
    nightly = rescoring | {"tolerance_of": lambda noise: rescoring["tolerance_of"](noise).for_case(next(numbers))}
    assert agreement_alarms(RUNS // 10, **rescoring) > 3
    assert agreement_alarms(RUNS, **nightly) == 0


def test_a_bias_of_five_hundredths_against_the_reference():
    assert agreement_alarms(100, **AGREEMENTS["reference, dense"], bias=0.05) == 100
