"""`audit.groups`: a repeated sample is found wherever its copies lie, and likely repeats are left alone."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from audits import audit_of, causes, in_this_process
from corpus import edits
from corpus.store import recorded

from vllm_conformance.auditing.groups import FACTS, LENGTHS, Search
from vllm_conformance.auditing.options import AuditOptions
from vllm_conformance.commands.audit import audit_sources
from vllm_conformance.rollout_files.reading import read_records

MODEL = "mini-qwen3"


def outcome(report):
    return next(each.outcome for each in report.clauses if each.id == "audit.groups")


def copies(line, count):
    return [line | {"id": f"{line['id']}-{nth}"} for nth in range(count)]


def ids(lines):
    return {each["id"] for each in lines}


def cut(line, tokens):
    short = {key: line[key][:tokens] for key in ("token_ids", "logprobs")}
    return edits.without("finish_reason")(line) | short


def test_real_groups_pass_even_if_the_file_is_given_twice():
    lines = recorded(MODEL, "groups")
    with in_this_process(), tempfile.TemporaryDirectory() as scratch:
        sources = [(name, read_records(lines, name)) for name in ("a", "a", "copy")]
        report = audit_sources(sources, AuditOptions([MODEL], out=Path(scratch, "run")), print).report
    assert (outcome(report), report.findings) == ("pass", [])


def test_a_shared_seed_is_a_fault_unless_it_is_stated():
    lines = recorded(MODEL, "one-seed")[:8]
    assert outcome(audit_of(lines, sampling={"seed": 7})) == "not-applicable"
    unstated = causes(audit_of([edits.stating(seed=None)(each) for each in lines]))
    assert unstated.keys() == {"repeated-sample"}
    assert len(unstated["repeated-sample"]) > 4
    assert causes(audit_of([edits.stating(seed=7, n=8)(each) for each in lines])) == unstated


def test_only_the_copies_are_listed_however_far_apart():
    first, *others = recorded(MODEL, "groups")
    repeated, begins_alike = copies(first, 4), cut(first, 4) | {"id": "alike", "finish_reason": "abort"}
    report = audit_of([repeated[0], *others[:9], repeated[1], begins_alike, *others[9:], *repeated[2:]])
    assert causes(report) == {"repeated-sample": ids(repeated)}
    assert "4 of the 12 rollouts of one prompt are the same 48 tokens" in report.findings[0].likely_cause


@pytest.mark.parametrize("batch", ["cool", "top-k", "processed-filters", "turns"])
def test_a_copied_group_is_found_under_any_settings(batch):
    lines = copies(recorded(MODEL, batch)[0], 4)
    report = audit_of(lines, logprobs_mode="processed_logprobs" if "processed" in batch else None)
    assert causes(report)["repeated-sample"] == ids(lines)


def test_likely_repeats_are_no_fault():
    """The tokens are all the best ones, so any of these settings gives them again and again."""
    settings = [{"temperature": 0.0}, {"temperature": 0.02}, {"temperature": 1.0, "top_k": 1}]
    settings += [{"temperature": 1.0, "top_p": 0.01}, {"temperature": 1.0}]  # The last is misstated.
    greedy = [edits.stating(**each)(line) for each, line in zip(settings, recorded(MODEL, "greedy"), strict=False)]
    short = copies(cut(recorded(MODEL, "plain")[-1], 1), 2)
    report = audit_of([*(each for line in greedy for each in copies(line, 8)), *short])
    assert "repeated-sample" not in causes(report)


@pytest.mark.parametrize("chances", [[0.999, 0.001], [0.5, 0.5], np.full(50_000, 2e-5), 1 / np.arange(1, 10**5)])
def test_a_prompt_that_recurs_very_often_has_repeats_by_chance(chances):
    chances, count = np.divide(chances, np.sum(chances)), 30_000
    drawn = np.random.default_rng(0).choice(len(chances), count, p=chances)
    facts = np.zeros(count, FACTS)

    def repeats():
        columns = (np.repeat(each[:, None], len(LENGTHS), 1) for each in (drawn, -np.log(chances[drawn])))
        return list(Search(facts, np.ones(count, bool)).repeats(*columns))

    assert not repeats()
    if (rarest := chances.argmin()) and chances[rarest] < 0.01:
        drawn[:200] = rarest
        assert set(repeats()[0].members) >= set(range(200))
