"""`score` lets no other weights pass for a run's own. The reference is loaded in this process, to save its start."""

import json
import shutil
from dataclasses import asdict
from functools import cache

import pytest
from proofs import _score_here
from runs import RELEASED_RUN
from safetensors.numpy import load_file, save_file

from vllm_conformance.commands import score as score_module
from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.conclude import conclude
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.judging.tally import without_notes_of
from vllm_conformance.reference import reference
from vllm_conformance.results.caveats import caveats
from vllm_conformance.servers.catalog import resolve_model
from vllm_conformance.servers.miniature import Miniature, miniature_folder
from vllm_conformance.servers.model_facts import load_model_facts
from vllm_conformance.servers.weights import fingerprint

SERVED, OTHER = Miniature("qwen3"), Miniature("qwen3", seed=1)


@cache
def facts_of_every_miniature(texts):
    return load_model_facts(resolve_model("mini-qwen3"), texts)


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setattr(reference, "run_worker", _score_here)
    monkeypatch.setattr(score_module, "load_model_facts", lambda _, texts, say: facts_of_every_miniature((*texts,)))


@pytest.fixture
def copy(tmp_path):
    return lambda miniature, name: shutil.copytree(miniature_folder(miniature), tmp_path / name)


def print_of(folder):
    return fingerprint(resolve_model(str(folder)))


@pytest.fixture
def made_with(tmp_path):
    """A stored run of the served miniature, with `--reference off` and this `--model`."""

    def edited(weights, recorded=True, **settings):
        folder = shutil.copytree(RELEASED_RUN, tmp_path / "run")
        report = json.loads((folder / "report.json").read_bytes())
        model = weights and {"name": str(weights), "source": str(weights), "revision": None}
        report["settings"] |= {"model": model, "weights": asdict(print_of(weights)) if weights and recorded else None}
        report["settings"] |= settings
        (folder / "report.json").write_text(json.dumps(report))
        return folder

    return edited


def score(folder, model=None, **options):
    return score_module.score_run(folder, model and str(model), None, "cpu", "auto", print, **options)


@pytest.mark.parametrize("recorded", [True, False])
def test_other_weights_do_not_clear_a_failure(made_with, copy, recorded):
    run = made_with(claimed := copy(OTHER, "claimed"), recorded)
    assert score(run).verdict == "fail"
    shutil.rmtree(claimed)
    assert score(run, copy(OTHER, "moved")).verdict == "fail"
    before = (run / "report.json").read_bytes()
    with pytest.raises(ConformanceError, match="The logprobs fit miniature:qwen3, but"):
        score(run, "mini-qwen3")
    assert (run / "report.json").read_bytes() == before


def test_a_later_checkpoint_in_the_same_folder_is_other_weights(made_with, copy):
    run = made_with(folder := copy(OTHER, "latest"))
    shutil.rmtree(folder)
    copy(SERVED, "latest")
    with pytest.raises(ConformanceError, match="other weights"):
        score(run)


@pytest.mark.parametrize("recorded", [True, False])
def test_weights_that_have_moved_pass_even_after_a_wrong_guess(made_with, copy, tmp_path, recorded):
    run = made_with(folder := copy(SERVED, "here"), recorded)
    folder.rename(tmp_path / "there")
    wrong = score(run, guess := copy(OTHER, "guess"))
    assert (wrong.verdict, f"the weights of {guess}" in caveats(wrong)[0]) == ("fail", True)
    right = score(run, tmp_path / "there")
    assert (right.verdict, bool(caveats(right))) == ("pass", not recorded)


def test_a_run_without_a_model_says_which_weights_failed_before(made_with, copy):
    run = made_with(None)
    assert score(run, guess := copy(OTHER, "guess")).verdict == "fail"
    report = score(run, "mini-qwen3")
    assert (report.verdict, caveats(report)[-1]) == ("pass", f"an earlier score failed against {guess}")


def test_a_max_kl_leaves_a_run_incomplete_until_it_is_scored(made_with, copy):
    run = StoredRun.open(made_with(copy(SERVED, "weights"), max_kl=0.5))
    conclude(run, None)
    run.folder.save(run.report)
    assert (run.report.verdict, "--max-kl" in run.report.problems[0]) == ("incomplete", True)
    report = score(run.folder.path)
    assert (report.verdict, report.settings["max_kl"]) == ("pass", 0.5)
    assert [score(run.folder.path, **given).verdict for given in ({"max_kl": 1e-9}, {})] == ["fail", "fail"]


def test_a_fingerprint_ignores_how_the_tensors_are_split_and_sees_one_that_changed(copy):
    whole, split = copy(SERVED, "whole"), copy(SERVED, "split")
    tensors = load_file(split / "model.safetensors")
    (split / "model.safetensors").unlink()
    files = {name: f"model-{nth % 2}.safetensors" for nth, name in enumerate(tensors)}
    (split / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    for file in set(files.values()):
        assert print_of(split) is None
        save_file({name: tensors[name] for name in tensors if files[name] == file}, split / file)
    assert print_of(split) == print_of(whole)
    tensors["model.norm.weight"][0] += 1
    save_file(tensors, whole / "model.safetensors")
    assert print_of(split).tensors != print_of(whole).tensors


def test_the_notes_are_those_of_the_latest_pass(made_with, copy, monkeypatch):
    run = made_with(copy(SERVED, "served"))
    with monkeypatch.context() as little_memory:
        little_memory.setattr("vllm_conformance.reference.swapping.longest_that_fits", lambda model: 12)
        assert "whose cache fits the memory" in score(run).notes[-1]
    assert not [text for text in score(run).notes if "left out" in text]


def test_a_note_that_several_clauses_gave_is_renewed_too():
    kept = ["Of 2 lines, one was sent: the first.", "chat.turns: a, b: c"]
    notes = ["reference.sampled, rollout.reference: stale", "reference.sampled, own.rule: shared", *kept]
    assert list(without_notes_of({"reference.sampled", "rollout.reference"}, notes)) == ["own.rule: shared", *kept]


def test_a_run_that_never_sent_a_clauses_traffic_does_not_gain_that_clause(made_with, copy, monkeypatch):
    monkeypatch.setattr(reference, "draw_jobs", lambda sources: [])
    report = score(made_with(copy(SERVED, "served")))

    assert report.verdict == "pass"
    assert {"rollout.reference", "sampling.tail"}.isdisjoint(clause.id for clause in report.clauses)
