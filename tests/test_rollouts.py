"""Our own logic for rollouts, on simulated numbers. It claims nothing about vLLM."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import TARGET, exchange, target

from vllm_conformance.checks.closeness import Comparison, expect_close
from vllm_conformance.contract.depth import AIMS, Depth
from vllm_conformance.contract.expect import Ledger, recording_into
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.families.rollout import cases, groups, length
from vllm_conformance.judging.depth import DepthReached
from vllm_conformance.probe.depth import CPU_SECONDS, GPU_SECONDS, Pace, affordable, can_rescore_whole
from vllm_conformance.wire.completion import Completion, Position, Score
from vllm_conformance.wire.request import NEUTRAL, Request

LENGTH = 8192
EXCHANGE = replace(exchange({}, []), sender="rollout.long-outputs")


def output(token_ids=(), logprobs=()):
    positions = [Position(Score(*each), ()) for each in zip(token_ids, logprobs, strict=True)]
    return Completion(
        EXCHANGE, Request("generate", [7], NEUTRAL), 0, [7], list(token_ids), "length", None, positions, None
    )


def found(check, *arguments):
    with recording_into(ledger := Ledger(lambda violation: None)):
        check(*arguments)
    assert ledger.checks
    return [each.smallest for each in ledger.symptoms.values()]


def rounding(random, moe):
    """With a power law's tail, and twice as large at the end. An MoE also has router flips."""
    differences = random.standard_t(3, LENGTH) * np.linspace(0.02, 0.04, LENGTH)
    return differences + moe * random.normal(0, 1, LENGTH) * (random.random(LENGTH) < 0.01)


def judged(random, moe, of_the_reference, fault=0):
    healthy = rounding(random, moe)[:, None].tolist() if of_the_reference else None
    comparison = Comparison(output(), None, (rounding(random, moe) + fault)[:, None].tolist(), healthy=healthy)
    return found(expect_close, "logprobs", [comparison], Tolerance.from_noise(0.0, "bfloat16", moe, {}))


every_kind = pytest.mark.parametrize(
    ("moe", "of_the_reference"), [(a, b) for a in (False, True) for b in (False, True)]
)


@every_kind
@pytest.mark.parametrize("runs", [15, pytest.param(2500, marks=pytest.mark.extended)])
def test_heavy_tails_and_rounding_that_grows_raise_no_alarm(moe, of_the_reference, runs):
    random = np.random.default_rng(0)
    assert not any(judged(random, moe, of_the_reference) for _ in range(runs))


@every_kind
@pytest.mark.parametrize(("start", "end"), [(1024, LENGTH), (LENGTH - 80, LENGTH), (4096, 4224)])
def test_a_fault_is_found_with_its_position_however_late_or_short(moe, of_the_reference, start, end):
    random, positions = np.random.default_rng(1), np.arange(LENGTH)
    fault = random.normal(0, 0.8, LENGTH) * ((positions >= start) & (positions < end))
    (violation,) = judged(random, moe, of_the_reference, fault)
    first, *rest = violation.where.partition("part from position ")[2].split()
    assert abs(int(first) - start) < 40
    assert ("until" in rest) == (end < LENGTH)


def test_a_fault_from_the_start_is_not_said_to_begin_later():
    random = np.random.default_rng(2)
    (violation,) = judged(random, False, True, random.normal(0, 0.8, LENGTH))
    assert "part from" not in violation.where


def sampled_group(random, spread):
    """From a Markov chain. With a wide `spread` it is nearly certain, so healthy members are often identical."""
    logits = random.normal(0, spread, (50, 50))
    logprobs, paths = logits - np.logaddexp.reduce(logits, 1, keepdims=True), np.zeros((64, 25), int)
    for step in range(24):
        paths[:, step + 1] = (logprobs[paths[:, step]] + random.gumbel(size=(64, 50))).argmax(1)
    return [output(path[1:].tolist(), logprobs[path[:-1], path[1:]].tolist()) for path in paths]


@pytest.mark.parametrize("spread", [1, 4, 30])
@pytest.mark.parametrize("runs", [10, pytest.param(1000, marks=pytest.mark.extended)])
def test_independent_members_raise_no_alarm_however_alike(spread, runs):
    random = np.random.default_rng(0)
    assert not any(found(groups.expect_independent, sampled_group(random, spread), TARGET) for _ in range(runs))


def test_one_copy_among_64_is_found():
    members = sampled_group(np.random.default_rng(0), 2)
    (violation,) = found(groups.expect_independent, [*members[:63], members[20]], TARGET)
    assert "member 63 repeats 24 tokens" in violation.observed


def test_a_seeded_group_may_lose_a_few_members_to_noise_but_not_its_last_16():
    random = np.random.default_rng(0)
    first, other = sampled_group(random, 1), sampled_group(random, 1)
    assert not found(groups.expect_repeated, first, first[:58] + other[58:], TARGET)
    assert found(groups.expect_repeated, first, first[:48] + other[48:], TARGET)


def one_case(test):
    return settings(max_examples=1, deadline=None, database=None)(given(st.data())(test))


GPU, SLOW_CPU = Pace(8192, 0.4, 0.007, 0.009), Pace(1024, 3.0, 0.06, 0.08)


def test_a_gpu_reaches_every_aim():
    depth = affordable(AIMS, GPU, 16, GPU_SECONDS)
    assert replace(depth, seconds=0.0) == AIMS
    assert depth.seconds < GPU_SECONDS


@one_case
def test_a_slow_server_keeps_to_its_time_and_says_what_fell_short(data):
    slow = target(context_length=8192, depth=affordable(Depth(context=8192), SLOW_CPU, 128, CPU_SECONDS))
    assert 0.9 * CPU_SECONDS < slow.depth.seconds <= CPU_SECONDS
    with recording_into(ledger := Ledger(lambda violation: None)):
        length.note_length(slow, data.draw(cases.long_outputs(slow)))
    assert "time allowed a context of 2048, not 8192" in ledger.notes[0]
    assert "No long output went without max_tokens" in ledger.notes[-1]


@one_case
def test_short_outputs_still_reach_the_end_of_the_context(data):
    _, *late = data.draw(cases.long_outputs(target(context_length=8192, depth=Depth(output=1000))))
    assert [(len(each.prompt), each.params.get("max_tokens")) for each in late] == [(7192, None)] * 2


@one_case
def test_a_configured_cap_is_not_asked_to_fill_the_context(data):
    batch = data.draw(cases.long_outputs(target(context_length=8192, output_cap=2048)))
    assert [(each.route, each.params["max_tokens"]) for each in batch] == [("generate", 8176)] * 2


@pytest.mark.parametrize(
    ("chunk", "lacking", "safe"),
    [(1024, "disruption", True), (8192, "disruption", False), (None, "runner_v2", False), (8192, "", True)],
)
def test_long_prompt_logprobs_are_asked_only_where_their_logits_fit(chunk, lacking, safe):
    model, absent = replace(TARGET.model, vocab_size=151_936), dict.fromkeys([lacking, "speculation"], "")
    assert can_rescore_whole(target(context_length=40_960, prefill_chunk=chunk, model=model, absent=absent)) == safe


def test_depth_is_counted_from_the_replies():
    def reply(prompt, token_ids, started, seconds=1.0, purpose="check", n=1):
        made = exchange({}, n * [{"token_ids": token_ids}], prompt=prompt)
        return TARGET.dialect.read(replace(made, started=started, seconds=seconds, purpose=purpose))

    turns = [reply([1], [2], 0), reply([1, 2, 3], [4], 2), reply([1, 2, 3, 4, 5], [6, 7], 4)]
    group = [reply([9], [1], 10 + nth / 10, n=2) for nth in range(3)]
    later = [reply([9], [1], 20), reply([8], [1, 2, 3], 5, seconds=30), reply([1], [2] * 9, 40, purpose="probe", n=9)]
    counted, merged = DepthReached(), DepthReached()
    for each in (*turns, *group, *later):
        counted.add(each)
    merged.merge(counted)
    due = {"longest_output": 3, "longest_context": 7, "largest_group": 6, "largest_crowd": 4, "most_turns": 3}
    assert merged.to_json() == due
