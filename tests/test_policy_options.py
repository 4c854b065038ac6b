"""Every command that makes runs hands `--weights` and `--adapter` to them."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from runs import COMMAND, RELEASED_RUN, VLLM, call
from test_matrix import copied_matrix

from vllm_conformance import cli
from vllm_conformance.commands import bisect, upgrade
from vllm_conformance.commands.matrix import local
from vllm_conformance.commands.matrix.policies import with_absolute_folders
from vllm_conformance.errors import ConformanceError
from vllm_conformance.options import RunOptions

URL = "http://127.0.0.1:1"


@pytest.mark.parametrize(
    "words",
    [
        ("upgrade", "--from", URL, "--to", URL, "--disruptive", "--model", "mini-qwen3"),
        ("replay", RELEASED_RUN, "finish.stop-id", "--url", URL, "--disruptive"),
        ("bisect", RELEASED_RUN, "finish.stop-id", "--good", "a", "--bad", "b"),
        ("matrix", "--vllm", VLLM, "--model", "mini-qwen3"),
    ],
    ids=lambda words: words[0],
)
def test_the_run_gets_them(words, monkeypatch, tmp_path):
    def instead_of_a_run(options, *arguments, **keywords):
        got.weights, got.adapters = options.weights, options.adapters
        raise ConformanceError("no run is made")

    got = SimpleNamespace()
    for module, name in [(upgrade, "ChildRun"), (bisect, "ChildRun"), (local, "ChildRun"), (cli, "run_suites")]:
        monkeypatch.setattr(module, name, instead_of_a_run)
    monkeypatch.setattr(bisect, "releases_between", lambda good, bad, say: [good, bad])
    call(*words, "--weights", "auto", "--adapter", "auto", "--out", tmp_path).assert_refused("no run is made")
    assert (got.weights, got.adapters) == (["auto"], ["auto"])


@pytest.mark.live
@pytest.mark.extended
def test_an_upgrade_pushes_weights_to_both_sides(run, miniature):
    words = ("--model", "mini-qwen3", "--weights", "auto", "--disruptive", "--only", "weights.reload", "--workers", 0)
    result = run("--from", miniature, "--to", miniature, *words, command=(*COMMAND, "upgrade"))
    sides = [replace(result, folder=result.folder / side).outcomes for side in ("from", "to")]
    assert (result.status, sides) == (0, [{"weights.reload": "pass"}] * 2), result.output


def test_a_ray_node_gets_absolute_folders(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    given = RunOptions(adapters=["auto", "pol= a=b", "served"])
    assert with_absolute_folders(given) == replace(given, adapters=["auto", f"pol={tmp_path}/a=b", "served"])


@pytest.mark.parametrize(("option", "prefix", "name"), [("weights", "", "weights"), ("adapters", "pol=", "adapter")])
def test_a_matrix_resumes_only_with_the_same_files(tmp_path, option, prefix, name):
    (folder := tmp_path / "step").mkdir()
    (file := folder / "model.safetensors").write_text("1")
    out, given = tmp_path / "matrix", {option: [f"{prefix}{folder}"]}
    copied_matrix("a", out=out, **given)
    assert copied_matrix("a", out=out, **given) == (["pass"], [])
    file.write_text("22")
    for changed in (given, {option: ["auto"]}, {}):
        with pytest.raises(ConformanceError, match=rf"other options \({name}\)"):
            copied_matrix("a", out=out, **changed)
