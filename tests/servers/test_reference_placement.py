"""The reference takes only what is free, and leaves itself room to work. The GPUs are made up."""

import json
import shutil
import socket
from collections import Counter
from types import SimpleNamespace

import pytest
from made_up_machine import GIB, QWEN3_30B, give_gpus, hub_with_a_large_model

from vllm_conformance.errors import ConformanceError
from vllm_conformance.reference import placement
from vllm_conformance.reference.jobs import Orders
from vllm_conformance.reference.launch import run_worker
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.servers.miniature import Miniature, miniature_folder
from vllm_conformance.wire.address import is_this_machine


@pytest.fixture
def place(tmp_path, monkeypatch):
    """Gives the placement, and the GPUs on which torch would have made a context."""
    from vllm_conformance.reference import model

    def place(used, parameters, device="auto", readable=True, error=None):
        opened = set()

        def mem_get_info(index):
            opened.add(index)
            if error:
                raise error
            return (80 - used[index]) * GIB, 80 * GIB

        give_gpus(tmp_path, monkeypatch, used if readable else [])
        monkeypatch.setattr("torch.cuda.device_count", lambda: len(used))
        monkeypatch.setattr("torch.cuda.mem_get_info", mem_get_info)
        monkeypatch.setattr(placement, "free_memory", lambda: 32 * GIB)
        return model._placement(parameters, device, "auto"), opened

    return place


@pytest.mark.parametrize(
    ("used", "parameters", "options", "expected"),
    [
        ([70, 0, 0, 0], 10**9, {}, ("cuda:1", "float32", {1})),
        ([0, 0, 0, 0], 10**9, {"readable": False}, ("cuda:0", "float32", {0})),
        ([40, 40], 10**9, {}, ("cpu", "float32", set())),
        ([40, 40], 10**9, {"device": "cuda:1"}, ("cuda:1", "float32", {1})),
        ([0, 0], 10**9, {"device": "cpu"}, ("cpu", "float32", set())),
        ([0, 0, 0], 10**9, {"device": '{"": 2}'}, ({"": 2}, "float32", {2})),
        ([0, 0, 0], 10**9, {"device": "balanced"}, ("balanced", "float32", {0, 1, 2})),
        ([0], QWEN3_30B, {}, ("cuda:0", "bfloat16", {0})),
        ([0], 20 * 10**9, {}, ("cuda:0", "bfloat16", {0})),
        ([0, 70, 0, 0, 0], QWEN3_30B, {}, ("sequential", "float32", {0, 2})),
    ],
)
def test_only_the_gpus_that_it_uses_are_opened(place, used, parameters, options, expected):
    found, opened = place(used, parameters, **options)
    assert (found.device_map, found.dtype, opened) == expected


def test_a_gpu_that_torch_counts_and_cannot_start(place):
    error = RuntimeError("The NVIDIA driver on your system is too old")
    assert place([0], 10**9, error=error)[0].device_map == "cpu"
    with pytest.raises(ConformanceError, match=r"too old.*too large"):
        place([0], QWEN3_30B, error=error)
    with pytest.raises(ConformanceError, match=r"too old.*suits the driver"):
        place([0], 10**9, "cuda", error=error)


def test_the_30b_on_eight_gpus_leaves_each_room_for_attention(place):
    import torch
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM
    from transformers.integrations.accelerate import _get_device_map

    with torch.device("meta"):
        model = Qwen3MoeForCausalLM(Qwen3MoeConfig(num_hidden_layers=48, head_dim=128))
    assert model.num_parameters() == QWEN3_30B
    found, _ = place([1] * 8, QWEN3_30B)
    held = Counter()
    for name, gpu in _get_device_map(model, found.device_map, found.max_memory, None).items():
        held[gpu] += sum(each.nbytes for each in model.get_submodule(name).parameters())
    assert (held.keys(), max(held.values()) < (79 - 16) * GIB) == ({0, 1}, True)


def test_weights_that_would_not_fit_are_not_fetched(tmp_path, monkeypatch):
    give_gpus(tmp_path, monkeypatch, [0], cuda="11.8")  # No torch that the extra allows can use this one.
    monkeypatch.setattr(placement, "free_memory", lambda: 24 * GIB)
    monkeypatch.setattr("vllm_conformance.reference.launch.cuda_of_torch", lambda packages: 13)
    with (
        hub_with_a_large_model(tmp_path, monkeypatch, 2 * QWEN3_30B) as asked,
        pytest.raises(ConformanceError, match=r"need 58\.9 GiB, and free are 24\.0 GiB on cpu"),
    ):
        run_worker(ModelEntry("m", "owner/large"), [], device="auto", dtype="auto", vocab_size=1664, say=print)
    assert not [path for path in asked if path.endswith(".safetensors")]


@pytest.mark.parametrize("quantisation", [{"quant_method": "awq", "bits": 4}, {"quant_method": "our-own"}])
def test_a_quantised_checkpoint_that_cannot_be_loaded(tmp_path, quantisation):
    from vllm_conformance.reference.model import load_model

    config = shutil.copytree(miniature_folder(Miniature("qwen3")), tmp_path / "weights") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {"quantization_config": quantisation}))
    with pytest.raises(ConformanceError, match=r"is quantised .* Give the unquantised checkpoint as --model"):
        load_model(Orders(str(config.parent), "cpu", "auto", 1664, False))


@pytest.mark.parametrize(
    ("host", "own"),
    [("Trainer-1", True), ("alias", True), ("192.0.2.1", True), ("[::ffff:192.0.2.1]", True), ("other", False)],
)
def test_this_machine_is_known_by_its_names_and_addresses(monkeypatch, host, own):
    addresses = {"alias": "192.0.2.1", "other": "192.0.2.2"}
    interface = SimpleNamespace(family=socket.AF_INET, address="192.0.2.1")
    monkeypatch.setattr("socket.gethostname", lambda: "trainer-1")
    monkeypatch.setattr("socket.getaddrinfo", lambda name, *_, **__: [(0, 0, 0, "", (addresses.get(name, name), 0))])
    monkeypatch.setattr("psutil.net_if_addrs", lambda: {"eth0": [interface]})
    assert is_this_machine(f"http://{host}:8000") == own
