"""Simulated runs for the statistical tests. They measure our tests, and claim nothing about vLLM."""

import itertools

import numpy as np
from made_up import TARGET, exchange

from vllm_conformance.checks.closeness import rule_on_bias, rule_on_mean, rule_on_sequence
from vllm_conformance.checks.distribution import ENOUGH_INFORMATION, log_evidence, log_threshold, outcomes_at
from vllm_conformance.checks.filters import View
from vllm_conformance.contract.expect import Ledger, expect, recording_into
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.runner.confirmation import Confirmation
from vllm_conformance.wire.request import NEUTRAL

VOCABULARY = 2000
MAIN_POOL = "generate at temperature 1"
POOLS = {
    MAIN_POOL: ({}, 188),
    "chat at temperature 1": ({}, 48),
    "generate at other temperatures": ({"temperature": 0.35}, 32),
    "chat at other temperatures": ({"temperature": 0.35}, 32),
    "seeded requests": ({}, 48),
    "n above 1": ({}, 48),
    "top_k": ({"temperature": 2.0, "top_k": 10}, 32),
    "top_p": ({"temperature": 2.0, "top_k": 12, "top_p": 0.9}, 32),
    "min_p": ({"temperature": 2.0, "min_p": 0.1}, 32),
}
"""A quick run's settings and tokens for each pool; the main one has these beyond the traffic that tops it up."""


def _log_softmax(scores):
    return scores - np.logaddexp.reduce(scores)


def _chances(logprobs, params, temperature_error):
    """vLLM's sampler, on logprobs sorted best first."""
    chances = np.exp(_log_softmax(logprobs / (params["temperature"] * temperature_error)))
    chances[chances < params["min_p"] * chances[0]] = 0
    if params["top_k"]:
        chances[logprobs < logprobs[params["top_k"] - 1]] = 0
    if params["top_p"] < 1:
        chances[np.cumsum(chances) - chances >= params["top_p"] * chances.sum()] = 0
    return chances / chances.sum()


def logprobs_of(random, spread):
    """Best first, from logits that are rounded as in bfloat16, so that many tie."""
    return _log_softmax(np.sort(np.round(random.normal(0, spread, VOCABULARY) * 8) / 8)[::-1])


def kept_by_vllm(logprobs, params):
    return int(np.count_nonzero(_chances(logprobs, NEUTRAL | params, 1.0)))


def distribution_alarms(runs, temperature_error=1.0, seed=0):
    """In how many runs some pool raises an alarm."""
    random, alarmed = np.random.default_rng(seed), np.zeros(runs, bool)
    for name, (settings, tokens) in POOLS.items():
        params = NEUTRAL | {"logprobs": 20} | settings
        log_ratios, information, left = 0, 0.0 if name == MAIN_POOL else ENOUGH_INFORMATION, tokens
        while left:
            left -= information >= ENOUGH_INFORMATION
            logprobs = logprobs_of(random, random.uniform(2, 4))
            scaled = (logprobs / params["temperature"]).tolist()
            scores = View(scaled[0], scaled[:20], scaled[19], TARGET.tolerance.slack, params["temperature"] == 1)
            if (outcomes := outcomes_at(scores, params, TARGET)) is None:
                continue
            listed = len(outcomes.scores) - outcomes.has_tail
            # A draw beyond the listed tokens is the tail, or adds nothing if the tail's mass is unknown.
            table = np.pad(outcomes.log_ratios().T, ((0, 1), (0, 0)))
            ranks = random.choice(VOCABULARY, runs, p=_chances(logprobs, params, temperature_error))
            log_ratios = log_ratios + table[np.minimum(ranks, listed)]
            information += outcomes.information
        alarmed |= log_evidence(log_ratios) > log_threshold(name)
    return int(alarmed.sum())


def agreement_shares(runs, lengths, moe, of_the_reference=False, spread=0.05, bias=0.0, seed=0):
    """For each run, the largest share of a limit.

    Differences have heavy tails and a part that a sequence shares. An MoE also has router flips of about 1 nat.
    """
    random = np.random.default_rng(seed)

    def differences():
        found = random.laplace(0, spread / 2**0.5, sum(lengths))
        found += random.normal(0, spread / 5, len(lengths)).repeat(lengths)
        return found + random.normal(0, 1, len(found)) * (random.random(len(found)) < 0.01) if moe else found

    for _ in range(runs):
        # The run measures its noise on a few dozen values, and never sees the difference between decode and prefill.
        noise = float(random.normal(0, spread / 2, 24).std())
        tolerance = Tolerance.from_noise(noise, "bfloat16", moe, {})
        if of_the_reference:
            tolerance = tolerance.fitted(np.abs(differences()).tolist())
        values = (bias + differences()).tolist()
        sequences = [values[start:end] for start, end in itertools.pairwise([0, *itertools.accumulate(lengths)])]
        rulings = [
            *(rule_on_sequence(each, tolerance) for each in sequences),
            rule_on_bias(sequences, tolerance),
            rule_on_mean(np.abs(values), tolerance),
        ]
        yield max(ruling.share for ruling in rulings if ruling)


def agreement_alarms(runs, **conditions):
    return sum(share > 1 for share in agreement_shares(runs, **conditions))


def ledger_after(shares):
    """Of a scenario whose cases each use one of these shares of a limit, or compare nothing."""
    ledger, reply = Ledger(lambda violation: None), TARGET.dialect.read(exchange({}, [{"token_ids": [5]}]))
    confirmation = Confirmation(ledger)
    with recording_into(ledger):
        for share in shares:
            with confirmation.case():
                if share is not None:
                    expect(reply).within("logprobs", "mean", share, expected="close", observed=share)
    confirmation.close()
    return ledger


RESCORING, LOAD, CACHE_HIT = [20, 8, 8, 8, 8, 8, 8, 1], [6] * 5, [12]
RECORDING = [1] * 60 + [3] * 40 + [6] * 60 + [16] * 40 + [32] * 3 + [110]
AGREEMENTS = {
    f"{name}, {'MoE' if moe else 'dense'}": {"lengths": lengths, "moe": moe, "of_the_reference": name == "reference"}
    for name, lengths in [("rescoring", RESCORING), ("load", LOAD), ("cache hit", CACHE_HIT), ("reference", RECORDING)]
    for moe in (False, True)
}
