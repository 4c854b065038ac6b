"""The reference's limits come from the model and the server's precision."""

import pytest
from drifted import drifted
from real_servers import GPU_NOISE
from runs import call

from vllm_conformance.contract.model_facts import ModelFacts
from vllm_conformance.contract.target import Precision
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.probe.precision import probe_precision
from vllm_conformance.probe.reach import Identity
from vllm_conformance.servers.catalog import resolve_model
from vllm_conformance.servers.model_facts import model_location

REFERENCE = ("--only", "reference", "--workers", 0)


@pytest.fixture
def one_percent_off(tmp_path):
    return drifted(model_location(resolve_model("mini-qwen3")), tmp_path / "drifted", 0.01)


@pytest.mark.live
@pytest.mark.parametrize("noise", [0, pytest.param(GPU_NOISE, marks=pytest.mark.extended)])
def test_weights_that_are_one_percent_off_fail(run, servers, one_percent_off, noise):
    with servers.under("dense", noise) as url:
        result = run("--url", url, "--model", one_percent_off, *REFERENCE, "--max-kl", 0.002)
    assert (result.status, result.outcomes["reference.sampled"]) == (1, "fail"), result.output
    assert "Likely cause (other-weights): " in result.output
    assert {each["cause"] for each in result.report["findings"] if not each["known_fault"]} == {"other-weights"}
    assert "<dd>other-weights</dd>" in (result.folder / "report.html").read_text()
    assert "KL from the reference" in next(each for each in result.report["clauses"] if each["faults"])["faults"]


@pytest.mark.extended
@pytest.mark.server("its own")
def test_a_server_of_the_drifted_copy_is_a_regression(run, servers, one_percent_off):
    healthy = run("--url", servers.url("dense"), "--model", "mini-qwen3", *REFERENCE)
    with servers.serving("drifted", str(one_percent_off), ["--max-model-len", "512"]) as server:
        moved = run("--url", server.url, "--model", "mini-qwen3", *REFERENCE)
    changes = call("diff", healthy.folder, moved.folder)
    assert (healthy.status, moved.status, changes.status) == (0, 1, 1), changes.output
    assert "reference.sampled" in changes.output


@pytest.mark.extended
@pytest.mark.parametrize("off", [False, True], ids=["healthy", "one percent off"])
def test_a_reference_in_bfloat16_estimates_the_rounding_and_says_so(run, miniature, one_percent_off, off):
    model = one_percent_off if off else "mini-qwen3"
    result = run("--url", miniature, "--model", model, *REFERENCE, "--reference-dtype", "bfloat16")
    assert result.status == off, result.output
    assert "was estimated" in result.output


@pytest.mark.extended
@pytest.mark.server("fp8-cache")
def test_a_quantised_server_is_held_to_its_precision_or_to_the_users_limit(run, miniature):
    result = run("--url", miniature, "--model", "mini-qwen3")
    assert result.status == 0, result.output
    assert "The server has a KV cache in fp8" in result.output
    assert call("score", result.folder, "--max-kl", 0.001).status == 1


def precision_of(config=None, checkpoint=None, cache="auto"):
    metrics = f'vllm:cache_config_info{{block_size="16",cache_dtype="{cache}"}} 1.0\n'
    facts = ModelFacts(9, 9, 2, [2], [], "bfloat16", False, {}, [], quantisation=checkpoint)
    return probe_precision(Identity("m", 512, "0.35.0", metrics, config or {}), facts, None)


@pytest.mark.parametrize(
    ("shown", "precision"),
    [
        ({}, Precision("bfloat16")),
        ({"config": {"model_config": {"dtype": "torch.float16"}}}, Precision("float16")),
        ({"config": {"model_config": {"quantization": "fp8"}}}, Precision("bfloat16", "fp8 weights", 8)),
        ({"config": {"model_config": {"quantization": "awq_marlin"}}}, Precision("bfloat16", "awq_marlin weights", 4)),
        ({"checkpoint": {"quant_method": "gptq", "bits": 8}}, Precision("bfloat16", "gptq weights", 8)),
        ({"checkpoint": {"quant_method": "gptq", "bits": 4}}, Precision("bfloat16", "gptq weights", 4)),
        (
            {"checkpoint": {"quant_method": "bitsandbytes", "load_in_8bit": True, "bnb_4bit_quant_type": "fp4"}},
            Precision("bfloat16", "bitsandbytes weights", 8),
        ),
        ({"cache": "fp8_e4m3"}, Precision("bfloat16", "a KV cache in fp8_e4m3", 8)),
        ({"cache": "bfloat16"}, Precision("bfloat16")),
    ],
)
def test_the_precision_is_recognised(shown, precision):
    assert precision_of(**shown) == precision


def test_a_limit_that_the_entry_sets_is_not_fitted():
    tolerance = Tolerance.for_reference(0.0, "float32", False, {"reference_mean": 0.3, "token": 9}).fitted([0.1])
    assert (tolerance.mean, tolerance.token) == (0.3, 0.5)


def test_noise_leaves_the_values_inside_a_reply_exact():
    assert Tolerance.from_noise(0.3, None, None, {}).slack == Tolerance.from_noise(0, None, None, {}).slack
