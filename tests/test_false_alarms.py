"""Each statistical test keeps its rate in 10,000 simulated healthy runs, and still has power."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from made_up import TARGET
from simulation import (
    AGREEMENTS,
    agreement_alarms,
    agreement_shares,
    distribution_alarms,
    kept_by_vllm,
    ledger_after,
    logprobs_of,
)

from vllm_conformance.checks.distribution import FALSE_ALARM_RATE
from vllm_conformance.checks.precision import COARSE
from vllm_conformance.checks.survivors import Head
from vllm_conformance.families.sampling import doubts
from vllm_conformance.families.sampling.independence import weigh_copying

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


def test_the_bounds_on_what_the_filters_keep_hold_and_are_mostly_tight():
    random, tight = np.random.default_rng(0), 0
    for _ in range(2000):
        params = {
            "temperature": random.choice([0.3, 1.0, 2.0]),
            "top_k": int(random.choice([0, 1, 3, 12, 19, 50])),
            "top_p": random.choice([1.0, 0.3, 0.6, 0.95]),
            "min_p": random.choice([0.0, 0.05, 0.4]),
        }
        logprobs = logprobs_of(random, random.uniform(2, 6))
        head = Head.of(logprobs[:19].tolist(), params["temperature"], TARGET.tolerance.slack, random.random() < 0.8)
        least, most = head.kept(params)
        assert least <= min(kept_by_vllm(logprobs, params), 19) <= most, params
        tight += least == most
    assert tight > 1200


@pytest.mark.parametrize(("bet", "chance"), [("never", 0.2), ("never", 0.01), ("mostly", 0.5), ("mostly", 0.2)])
def test_a_doubt_about_a_healthy_server_reaches_any_level_no_more_often_than_stated(bet, chance):
    """At the very edge of health, and judged after every trial. The real level is too rare to simulate."""
    steps = []
    for happened in (False, True):
        getattr(doubt := doubts.Doubt(), bet)(None, happened, chance)
        steps.append(doubt.log_evidence)
    highest = np.take(steps, np.random.default_rng(0).random((RUNS, 600)) < chance).cumsum(axis=1).max(axis=1)
    for rate in (0.1, 0.01):
        assert rate / 10 < (highest > -math.log(rate)).mean() < 1.2 * rate


def test_many_trials_at_once_weigh_what_they_do_one_by_one():
    happened, chances = np.array([True, False, False, True]), np.array([0.1, 0.7, 0.02, 0.0])
    together, apart = doubts.Doubt(), doubts.Doubt()
    together.never_each(None, happened, chances)
    for each in zip(happened, chances, strict=True):
        apart.never(None, *each)
    assert (together.log_evidence, together.seen) == (pytest.approx(apart.log_evidence), apart.seen)


def test_any_number_of_cases_stays_within_the_rate():
    thresholds = (doubts.case_threshold(SimpleNamespace(tokens_spent=20 * nth)) for nth in range(100_000))
    assert sum(doubts.MOST_DOUBTS * math.exp(-each) for each in thresholds) <= doubts.FALSE_ALARM_RATE


def test_independent_samples_give_no_evidence_on_average_even_with_few_likely_tokens():
    random, chances, ratios = np.random.default_rng(0), np.array([0.5, 0.3, 0.15, 0.05]), []
    for source, tokens in random.choice(4, (4000, 2, 8), p=chances).tolist():
        sample = SimpleNamespace(token_ids=tokens)
        weigh_copying(doubt := doubts.Doubt(), sample, chances[tokens].tolist(), [source], {0: 2.0, 1: 1.0})
        ratios.append(math.exp(doubt.log_evidence))
    assert 0.9 < np.mean(ratios) < 1.02


@pytest.mark.parametrize("bias", [0, 100])
def test_a_float32_logprob_is_seldom_coarse(bias):
    """Logits in bfloat16, and a sum that is rounded at their height, as some kernels do."""
    logits = (np.round(np.random.default_rng(0).normal(0, 3, (4000, 16)) * 8) / 8 + bias).astype(np.float32)
    values = logits[:, 0] - np.logaddexp.reduce(logits, axis=1)
    usable = values[(values > -8) & (values < -0.25)].tolist()
    for is_coarse in COARSE.values():
        assert np.mean(list(map(is_coarse, usable))) < 1 / 25
