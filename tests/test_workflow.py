"""The shell of the action's last steps, run as a runner would run it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from nights import STOP, matrix_of, night
from runs import COMMAND

from vllm_conformance.resources import DATA_ROOT

STEPS = yaml.safe_load((DATA_ROOT / ".github/actions/conformance/action.yml").read_text())["runs"]["steps"]


def test_the_scheduled_jobs_keep_their_nights_whatever_the_verdict():
    jobs = yaml.safe_load((DATA_ROOT / ".github/workflows/gpu.yml").read_text())["jobs"]
    keeping = {name for name, job in jobs.items() if "nights" in job["steps"][-1]["with"]}
    assert keeping == {name for name, job in jobs.items() if "schedule" in job["if"]} == {"nightly", "rl-loop"}
    assert all(step["if"].startswith("always()") for step in STEPS[2:])


@pytest.mark.extended
def test_the_history_is_bounded_and_the_trend_reaches_the_summary(tmp_path):
    checkout, summary = tmp_path / "checkout", tmp_path / "summary"
    for day, mark in enumerate([".", "F", "F", None], 1):
        shutil.rmtree(checkout, ignore_errors=True)
        checkout.mkdir()
        summary.write_text("")
        if mark:
            matrix = matrix_of([night(day, {STOP: mark}, vllm="0.32.0")], checkout / "runs" / "ci")
            (matrix / "summary.md").write_text("the night's own\n")
            (matrix / "cell-0" / "summary.md").write_text("a cell's\n")
        environment = {"PATH": f"{Path(COMMAND[0]).parent}:{os.environ['PATH']}", "HOME": str(tmp_path / "a home")}
        environment |= {"GITHUB_REPOSITORY": "a/b", "GITHUB_JOB": "nightly", "GITHUB_RUN_ID": str(day), "KEEP": "2"}
        environment |= {"GITHUB_STEP_SUMMARY": str(summary), "CONFORMANCE_HISTORY": ""}
        for step in (each for each in STEPS[2:] if "run" in each):
            shell = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
            subprocess.run(shell, cwd=checkout, env=os.environ | environment, check=True)
        told = summary.read_text()
        assert ("## Trend: " in told, "a cell's" in told, "left no results" in told) == (True, False, not mark)
    trend = json.loads((checkout / "runs" / "trend" / "trend.json").read_bytes())
    assert [each["started"][:10] for each in trend["series"][0]["runs"]] == ["2026-12-02", "2026-12-03"]
    kept = [each.name for each in (tmp_path / "a home").rglob("*") if each.is_file()]
    assert sorted(kept) == ["matrix.json"] * 2 + ["report.json"] * 2
