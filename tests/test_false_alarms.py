"""Each statistical test keeps its rate in 10,000 simulated healthy runs, and still has power."""

import pytest
from simulation import AGREEMENTS, agreement_alarms, agreement_shares, distribution_alarms, ledger_after

from vllm_conformance.checks.distribution import FALSE_ALARM_RATE

RUNS = 10_000


def test_a_right_sampler():
    assert distribution_alarms(RUNS) <= FALSE_ALARM_RATE * RUNS


@pytest.mark.parametrize("error", [1.2, 0.8])
def test_a_temperature_wrong_by_a_fifth(error):
    assert distribution_alarms(RUNS, error) > 0.99 * RUNS


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.extended] * name.startswith("reference")) for name in AGREEMENTS]
)
def test_healthy_noise(name):
    assert agreement_alarms(RUNS, **AGREEMENTS[name]) <= 1


def test_a_night_of_ten_thousand_cases_on_a_server_so_noisy_that_dozens_go_over_a_limit():
    shares = list(agreement_shares(RUNS, **AGREEMENTS["rescoring, dense"], spread=0.08))
    assert sum(share > 1 for share in shares) > 24
    assert ledger_after(shares).failures == 0


def test_a_bias_of_three_hundredths_against_the_reference():
    assert agreement_alarms(100, **AGREEMENTS["reference, dense"], bias=0.03) == 100
