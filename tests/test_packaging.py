"""The wheel works from any directory, whatever pytest configuration lies there."""

import subprocess
import sys

import pytest
from uv import find_uv_bin

from vllm_conformance.resources import DATA_ROOT

pytestmark = pytest.mark.live


def test_an_installed_wheel_ignores_the_project_around_it(run, miniature, tmp_path):
    project, uv = tmp_path / "project", find_uv_bin()
    subprocess.run([uv, "build", "-q", "--wheel", "--out-dir", tmp_path, DATA_ROOT], check=True)
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, project / ".venv"], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    locked = ["--constraint", DATA_ROOT / "requirements-dev.txt"]
    subprocess.run([uv, "pip", "install", "-q", "--python", project / ".venv", *locked, wheel], check=True)
    (project / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option\n")
    for name in ("conftest.py", "json.py", "hypothesis.py"):
        (project / name).write_text("raise SystemExit('imported from the project')")
    before = set(project.iterdir())

    result = run(
        *("--url", miniature.removeprefix("http://"), "--model", "mini-qwen3", "--only", "shape,reference"),
        command=[project / ".venv/bin/vllm-conformance", "run"],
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
