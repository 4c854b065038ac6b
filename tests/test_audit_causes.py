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


@pytest.mark.parametrize(("model", "name"), FILES)
def test_the_audit_names_what_was_planted_and_nothing_else(model, name):
    file = FILES[model, name]

    report = audit_of(file.lines, *models_of(file, model), logprobs_mode=file.mode, sampling=file.sampling)

    assert not outcome_of(file, report).problems, [each.likely_cause for each in report.findings]
    assert report.audit["rollouts"]["compared"] == len(file.lines)


def test_the_recordings_serve_for_every_cause_and_for_twenty_healthy_files():
    assert {cause for file in FILES.values() for cause in file.planted} == set(CAUSES)
    assert sum(not file.planted for file in FILES.values()) >= 20


@pytest.mark.extended
def test_the_example_has_a_hidden_top_k_in_two_groups(tmp_path):
    example = Path(__file__).parents[1] / "examples" / "rollouts.jsonl"
    words = [example, "--model", "smollm2", "--logprobs-mode", "processed_logprobs"]

    ended = finish(start(tmp_path, *words, command=[*COMMAND, "audit"]), tmp_path)

    (finding,) = ended.report["findings"]
    assert (ended.status, finding["cause"]) == (1, "hidden-filter")
    assert finding["rollouts"] == [f"prompt{group}-{nth}" for group in (2, 6) for nth in range(4)]
    assert "top_k 20" in finding["likely_cause"]
