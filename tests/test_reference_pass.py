"""The reference catches a real server that is misconfigured, can be made later, and explains bad weights."""

import json
import shutil
from dataclasses import replace

import pytest
from runs import RELEASED_RUN, call
from safetensors.numpy import load_file, save_file

from vllm_conformance.contract.model_facts import ModelFacts
from vllm_conformance.errors import ConformanceError
from vllm_conformance.reference.jobs import Orders
from vllm_conformance.reference.reference import absent_features
from vllm_conformance.servers.catalog import resolve_model
from vllm_conformance.servers.miniature import Miniature, miniature_folder
from vllm_conformance.servers.model_facts import model_location

GIB = 2**30
ALONE = ("--workers", 0)


def score(folder, *arguments):
    return replace(call("score", folder, *arguments), folder=folder)


@pytest.fixture
def weights(tmp_path):
    return shutil.copytree(model_location(resolve_model("mini-qwen3")), tmp_path / "weights")


@pytest.fixture
def load(weights):
    from vllm_conformance.reference.model import load_model

    return lambda vocab_size=1664, device="cpu": load_model(Orders(str(weights), device, "auto", vocab_size, False))


@pytest.mark.live
@pytest.mark.extended
def test_a_server_with_another_rope_base_than_the_models_agrees_only_with_itself(run, miniature, weights):
    config = json.loads((weights / "config.json").read_bytes())
    (weights / "config.json").write_text(json.dumps(config | {"rope_theta": 1e4}))
    result = run("--url", miniature, "--model", weights, "--only", "reference,logprobs.rescoring", *ALONE)
    assert result.having("pass") == {"logprobs.rescoring"}, result.output
    assert "RoPE" in result.report["findings"][0]["likely_cause"]


@pytest.mark.live
@pytest.mark.extended
def test_score_makes_the_pass_later_and_tells_other_weights(run, miniature, weights):
    later = ("--only", "reference,finish.eos", "--reference", "off")
    made = run("--url", miniature, "--model", "mini-qwen3", *later, *ALONE)
    assert (made.status, made.outcomes["reference.sampled"]) == (0, "not-applicable")
    known = made.report["findings"]  # Some seeds meet an upstream fault.

    wrong = score(made.folder, "--model", miniature_folder(Miniature("qwen3", seed=1)))
    assert (wrong.status, wrong.outcomes["reference.sampled"]) == (1, "fail"), wrong.output
    assert "other weights" in wrong.report["findings"][0]["likely_cause"]
    assert wrong.report["findings"][0]["cause"] == "other-weights"

    right = score(made.folder)
    assert (right.status, right.outcomes["reference.sampled"], right.report["findings"]) == (0, "pass", known), (
        right.output
    )
    assert "NeMo-RL" in right.output

    before = right.report
    score(made.folder, "--model", "smollm2").assert_refused("another vocabulary")
    shutil.rmtree(made.folder / "exchanges")
    score(made.folder).assert_refused("not whole")
    assert right.report == before


def test_a_released_run_is_scored(tmp_path):
    result = score(shutil.copytree(RELEASED_RUN, tmp_path / "run"))
    assert (result.status, result.outcomes["reference.sampled"]) == (0, "pass"), result.output


@pytest.mark.live
@pytest.mark.extended
def test_missing_weights_leave_the_run_incomplete(run, miniature, weights):
    (weights / "model.safetensors").unlink()
    result = run("--url", miniature, "--model", weights, "--only", "reference.prompt", *ALONE)
    assert (result.status, result.outcomes) == (2, {"reference.prompt": "not-run"})
    assert "The weights are missing" in result.output


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "not a run folder"), ("{", "damaged"), ('{"format": 99}', "newer")]
)
def test_score_on_what_is_no_run(tmp_path, content, cause):
    if content:
        (tmp_path / "report.json").write_text(content)
    score(tmp_path).assert_refused(cause)


def test_weights_of_another_vocabulary(load):
    with pytest.raises(ConformanceError, match="vocabulary of 1664"):
        load(vocab_size=49152)


def test_weights_that_lack_a_tensor(load, weights):
    tensors = load_file(weights / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, weights / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(ConformanceError, match="lack 1 tensors"):
        load()


def test_weights_that_are_cut_short(load, weights):
    (weights / "model.safetensors").write_bytes((weights / "model.safetensors").read_bytes()[:100_000])
    with pytest.raises(ConformanceError, match="cannot be read"):
        load()


def test_a_device_map(load):
    assert load(device=json.dumps({"": "cpu"})).device.type == "cpu"


def test_the_best_precision_that_fits():
    from vllm_conformance.reference.model import place

    one_h100 = {"sequential": 79 * GIB, "cpu": 128 * GIB}
    assert place(600_000_000, "auto", "auto", one_h100) == ("sequential", "float32")
    assert place(30_500_000_000, "auto", "auto", one_h100) == ("sequential", "bfloat16")
    with pytest.raises(ConformanceError, match=r"need 58\.8 GiB, and free are 24\.0 GiB on cpu"):
        place(30_500_000_000, "auto", "auto", {"cpu": 24 * GIB})


def test_an_architecture_that_cannot_be_replayed_is_named():
    mixtral = ModelFacts(9, 9, 2, [2], [], "bfloat16", True, {}, [], model_type="mixtral")
    assert "not mixtral" in absent_features(mixtral, "cpu")["routing_replay"]
