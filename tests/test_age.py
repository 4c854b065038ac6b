"""A fault keeps the date on which it was first seen, from baseline to baseline."""

import itertools
import shutil

import pytest
from nights import ASSUMPTION, KNOWN, MIN_TOKENS, ONE_EACH, STOP, night, nights, stored, when
from runs import RELEASED_RUN

from vllm_conformance.commands.matrix.plan import Job
from vllm_conformance.commands.matrix.run import run_matrix
from vllm_conformance.judging.conclude import conclude
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.options import RunOptions
from vllm_conformance.results.age import age, hand_on
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.report import report_from_json


def chained(reports):
    """Each night sees only the stored report of the night before."""
    for baseline, report in itertools.pairwise(reports):
        hand_on(report_from_json(baseline.to_json()), report)
    return reports[-1]


@pytest.mark.parametrize("clause", [STOP, "client.mine"])
@pytest.mark.parametrize(
    ("marks", "first"),
    [(".FEEEEEEEE", 2), ("F?F", 1), ("F- ?FE", 1), ("F.FE", 3), ("F?.F", None), (".F", None)],
)
def test_only_a_night_that_rules_a_fault_out_ends_its_age(clause, marks, first):
    last = chained(nights({clause: marks}))
    assert list(last.clauses[0].first_seen.values()) == ([when(first)] if first else [])
    assert not last.not_rechecked


def test_a_guard_that_is_not_listed_has_held():
    assert chained(nights({"shape.schema": "F F", STOP: "..."})).clauses[0].first_seen == {}


def test_a_known_fault_keeps_its_age_in_another_clause():
    last = chained(nights({STOP: "K.", MIN_TOKENS: ".K"}))
    assert last.clauses[1].first_seen == {KNOWN.id: when(1)}


def test_another_fault_in_the_same_clause_is_new():
    reports = nights({STOP: "FF"})
    reports[1].clauses[0].faults["another"] = []
    assert list(chained(reports).clauses[0].first_seen) == [f"subject of {STOP}"]


@pytest.mark.parametrize(
    ("day", "words"), [(1.5, "earlier the same day"), (2, "1 day ago"), (1.95, "1 day ago"), (31, "30 days ago")]
)
def test_the_age_is_counted_from_the_runs_own_start(day, words):
    report = chained([night(each, {STOP: "F", "client.mine": "F"}) for each in (1, day)])
    assert age(report, report.findings) == f"first seen on 2026-12-01, {words}"
    assert age(report, breaches=[("mine", report.clients[0].breaches[0])]) == age(report, report.findings)
    assert report.clauses[1].first_seen == {ASSUMPTION: when(1)}


def test_a_new_fault_has_no_age_and_a_damaged_date_is_none():
    first, second = nights({STOP: "FF", ONE_EACH: ".F"})
    assert age(chained([first, second]), second.findings[1:]) is None
    first.settings["started"] = "yesterday"
    assert age(chained([first, second]), second.findings) is None


def test_a_baseline_from_the_first_release_gives_its_start(tmp_path):
    run = StoredRun.open(shutil.copytree(RELEASED_RUN, tmp_path / "run"))
    run.report.settings["started"] = "2026-12-27T01:00:00+00:00"
    conclude(run, StoredRun.open(RELEASED_RUN))
    assert age(run.report, run.report.findings) == "first seen on 2026-12-25, 2 days ago"


def test_a_matrix_keeps_the_age_over_a_cell_that_was_incomplete(tmp_path):
    class Runner:
        most_gpus = 0

        def run(self, jobs, workers, ended):
            (job,), report = jobs, next(reports)
            if job.options.baseline:
                hand_on(RunFolder(job.options.baseline).load(), report)
            stored(report, job.options.out)
            for name in ("surface.json", "report.html"):
                (job.options.out / name).touch()
            ended(job, "")

    reports = iter(nights({STOP: "F?F"}))
    for day in range(3):
        options = RunOptions(vllm="1", model="a", out=tmp_path / str(day), baseline=day and tmp_path / str(day - 1))
        run_matrix([Job("a", options, 0)], Runner(), options, 0, False, print)
    assert list(RunFolder(tmp_path / "2" / "a").load().clauses[0].first_seen.values()) == [when(1)]
