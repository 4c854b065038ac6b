import json
import shutil
import socket
import subprocess
import sys
from dataclasses import asdict
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import numpy as np
import pytest
from safetensors.numpy import load_file

from vllm_conformance.contract.model_facts import ModelFacts
from vllm_conformance.errors import ConformanceError
from vllm_conformance.servers import hub_worker
from vllm_conformance.servers.catalog import resolve_model
from vllm_conformance.servers.miniature import Miniature, miniature_folder
from vllm_conformance.servers.model_facts import load_model_facts


@pytest.fixture(autouse=True)
def empty_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CONFORMANCE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)


def files_of(miniature):
    folder = miniature_folder(miniature)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    shutil.rmtree(folder)
    return files


def test_a_seed_fixes_a_miniature():
    assert files_of(Miniature("qwen3")) == files_of(Miniature("qwen3")) != files_of(Miniature("qwen3", seed=1))


def test_miniature_weights_are_exact_in_bfloat16():
    weights = load_file(miniature_folder(Miniature("qwen3-moe")) / "model.safetensors")
    assert not any((values.view(np.uint32) & 0xFFFF).any() for values in weights.values())


def test_facts_of_the_miniature_moe(tmp_path, monkeypatch):
    (tmp_path / "transformers.py").write_text("raise SystemExit('imported from the current directory')")
    monkeypatch.chdir(tmp_path)
    facts = load_model_facts(resolve_model("mini-qwen3-moe"), [" of", " to in it", "<think>", "<|endoftext|>"])
    assert [len(ids) for ids in facts.encoded] == [1, 3, 1, 1]
    assert facts.eos_ids == [facts.eos_id, *facts.encoded[3]]
    assert (facts.vocab_size, facts.tokenizer_size, facts.special_ids) == (1664, 1641, [1634, 1635, 1636])
    assert (facts.dtype, facts.moe, facts.sampling_defaults["top_k"]) == ("bfloat16", True, 20)
    assert ModelFacts(**json.loads(json.dumps(asdict(facts)))) == facts


@pytest.mark.parametrize(
    ("missing", "message"), [("config.json", "is not a model"), ("tokenizer.json", "no tokenizer")]
)
def test_a_folder_that_is_no_model(missing, message):
    folder = miniature_folder(Miniature("qwen3"))
    (folder / missing).unlink()
    with pytest.raises(ConformanceError, match=message):
        load_model_facts(resolve_model(str(folder)), [])


def test_a_missing_folder(tmp_path):
    with pytest.raises(ConformanceError, match="does not exist"):
        load_model_facts(resolve_model(str(tmp_path / "absent")), [])


def test_a_model_that_the_hub_lacks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        with pytest.raises(ConformanceError, match=r"owner/name .*HTTP 404"):
            load_model_facts(resolve_model("owner/name"), [])
        hub.shutdown()


def test_an_unreachable_hub(monkeypatch):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{not_listening.getsockname()[1]}")
        with pytest.raises(ConformanceError, match="cannot be reached"):
            load_model_facts(resolve_model("owner/name"), [])


def test_importing_servers_loads_nothing_heavy():
    script = "import sys, vllm_conformance.servers.launch; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "transformers", "numpy", "huggingface_hub"} & set(loaded)


def test_a_template_that_writes_the_date_is_rendered_for_three_days(tmp_path):
    folder = shutil.copytree(miniature_folder(Miniature("qwen3")), tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%j') }} {{ messages[0].content }}")
    rendered = hub_worker.template(str(folder), None, False, [{"role": "user", "content": "Hello"}], {})
    assert [text.split()[1] for text in rendered["prompts"]] == ["Hello"] * 3
