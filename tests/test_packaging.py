"""The wheel works from any directory, whatever pytest configuration lies there."""

import re
import subprocess
import sys

import pytest
from own_clauses import PAGE, RULE
from uv import find_uv_bin

from vllm_conformance.resources import DATA_ROOT

pytestmark = pytest.mark.live


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The `run` command of an environment that holds the wheel and nothing else."""
    folder, uv = tmp_path_factory.mktemp("wheel"), find_uv_bin()
    subprocess.run([uv, "build", "-q", "--wheel", "--out-dir", folder, DATA_ROOT], check=True)
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, folder / ".venv"], check=True)
    (wheel,) = folder.glob("*.whl")
    locked = ["--constraint", DATA_ROOT / "requirements-dev.txt"]
    subprocess.run([uv, "pip", "install", "-q", "--python", folder / ".venv", *locked, wheel], check=True)
    return [folder / ".venv/bin/vllm-conformance", "run"]


def test_the_manuals_first_clause_runs_as_the_manual_says(run, miniature, installed, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "acme.py").write_text(RULE)
    words = re.search(r"^vllm-conformance run --url \S+ (.*)", PAGE, re.MULTILINE)[1].split()

    result = run("--url", miniature, *words, command=installed, cwd=project)

    assert (result.status, result.outcomes) == (0, {"acme.never-empty": "pass"}), result.output
    assert [path.name for path in project.iterdir()] == ["acme.py"]


def test_plain_pytest_sends_the_traffic_when_the_wheel_lies_inside_the_project(run, miniature, installed):
    programs = installed[0].parent
    (programs.parents[1] / "test_acme.py").write_text(RULE)
    command = (programs / "pytest", "-p", "vllm_conformance.plugin", ".")

    result = run("--url", miniature, command=command, cwd=programs.parents[1])

    assert (result.status, result.outcomes) == (0, {"acme.never-empty": "pass"}), result.output
    assert sum(result.report["clauses"][0]["checks"].values()) > 50


def test_an_installed_wheel_ignores_the_project_around_it(run, miniature, installed, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option\n")
    for name in ("conftest.py", "json.py", "hypothesis.py"):
        (project / name).write_text("raise SystemExit('imported from the project')")
    before = set(project.iterdir())

    result = run(
        *("--url", miniature.removeprefix("http://"), "--model", "mini-qwen3", "--only", "shape,reference"),
        command=installed,
        cwd=project,
        env={"PYTEST_ADDOPTS": "-k nothing", "PYTEST_PLUGINS": "no_such_plugin"},
    )

    assert (result.status, set(result.outcomes.values())) == (0, {"pass", "not-applicable"}), result.output
    # The core has no torch, and says what that left unchecked.
    assert result.having("not-applicable") == {
        *("reference.sampled", "reference.alternatives", "reference.prompt"),
        *("shape.router-fields", "shape.router-parameters"),
    }
    assert 'pip install ".[reference]"' in result.output
    assert set(project.iterdir()) == before
