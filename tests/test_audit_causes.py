"""Audits of rollouts that a real vLLM made: healthy files pass, and each planted cause is named with its rollouts.

`benchmarks/audit_causes.py` plants the same causes in more and larger files.
"""

from pathlib import Path

import pytest
from audits import audit_of
from corpus.batches import COMPACT
from corpus.outcome import files_of, models_of, outcome_of
from runs import COMMAND, finish, start

from vllm_conformance.results.causes import CAUSES

FILES = {(model, name): file for model in COMPACT for name, file in files_of(model).items()}

QUICK = {
    "mini-qwen3": [
        *("quiet", "greedy", "groups", "endings", "turns-with-trainer", "processed-filters", "mixed-settings"),
        *("processed-stated-as-raw", "cooler-processed", "cooler-raw", "top-p-processed", "top-k-raw"),
        *("ignored-top-k-raw", "constant-offset", "loss-mask-lost", "three-steps-away", "first-half-far-named"),
        *("positions-stop", "shifted-late", "two-swapped", "eos-called-length", "one-seed-for-a-group"),
        *("trainer-shifted", "engine-shifted-trainer-right", "one-shifted-among-200", "three-causes-at-once"),
    ],
    "mini-qwen3-moe": ["plain-with-trainer", "turns", "some-routing-one-row-late"],
}
"""The others run with `-m extended`."""

_FAINT = "one step moves the logprobs little more than the noise that an audit excuses"
FALL_SHORT = {
    ("mini-qwen3", "some-one-step-away"): _FAINT,
    ("mini-qwen3", "second-half-a-step-away"): _FAINT,
    ("mini-qwen3", "second-half-a-step-away-named"): _FAINT,
    ("mini-qwen3", "one-a-step-away-among-200"): _FAINT,
    ("mini-qwen3", "penalty-processed"): "a miniature seldom repeats a token, so only some rollouts show the penalty",
    ("mini-qwen3-moe", "some-one-step-away"): _FAINT,
}


def marked(model, name):
    marks = [] if name in QUICK[model] else [pytest.mark.extended]
    if reason := FALL_SHORT.get((model, name)):
        marks.append(pytest.mark.xfail(reason=reason, raises=AssertionError))
    return pytest.param(model, name, marks=marks)


@pytest.mark.parametrize(("model", "name"), [marked(*key) for key in FILES])
def test_the_audit_names_what_was_planted_and_nothing_else(model, name):
    file = FILES[model, name]

    report = audit_of(file.lines, *models_of(file, model), logprobs_mode=file.mode, sampling=file.sampling)

    assert not outcome_of(file, report).problems, [each.likely_cause for each in report.findings]
    assert report.audit["rollouts"]["compared"] == len(file.lines)


def test_the_recordings_serve_for_every_cause_and_for_twenty_healthy_files():
    assert {cause for file in FILES.values() for cause in file.planted} == set(CAUSES)
    assert sum(not file.planted for file in FILES.values()) >= 20
    assert {(model, name) for model, names in QUICK.items() for name in names} | set(FALL_SHORT) <= set(FILES)


@pytest.mark.extended
def test_the_example_has_a_hidden_top_k_in_two_groups(tmp_path):
    example = Path(__file__).parents[1] / "examples" / "rollouts.jsonl"
    words = [example, "--model", "smollm2", "--logprobs-mode", "processed_logprobs"]

    ended = finish(start(tmp_path, *words, command=[*COMMAND, "audit"]), tmp_path)

    (finding,) = ended.report["findings"]
    assert (ended.status, finding["cause"]) == (1, "hidden-filter")
    assert finding["rollouts"] == [f"prompt{group}-{nth}" for group in (2, 6) for nth in range(4)]
    assert "top_k 20" in finding["likely_cause"]


def test_a_hidden_penalty_is_named():
    file = FILES["mini-qwen3", "penalty-processed"]

    report = audit_of(file.lines, logprobs_mode=file.mode, sampling=file.sampling)

    assert [finding.cause for finding in report.findings] == ["hidden-penalty"]
