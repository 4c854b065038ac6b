"""Each mistake ends in one message and exit status 2."""

import socket
from pathlib import Path

import pytest
from proxy import Raw, proxy
from runs import VLLM

from vllm_conformance.errors import ConformanceError
from vllm_conformance.wire.address import base_url

KEY = "sk-4f9d0c2b7e6a4153"
ONE_CLAUSE = ("--only", "finish.immediate-stop")


@pytest.fixture
def dead_url():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def guarded(call):
    if call.headers.get("Authorization") != f"Bearer {KEY}":
        return Raw(401, b'{"error": "Unauthorized"}')
    return None


@pytest.mark.parametrize(
    "typed", ["http://host:8000", "http://host:8000/", "http://host:8000/v1", "host:8000", " HTTP://host:8000/v1/ "]
)
def test_spellings_of_one_url(typed):
    assert base_url(typed) == "http://host:8000"


def test_a_gateway_prefix_is_kept():
    assert base_url("https://gateway/team/v1") == "https://gateway/team"


@pytest.mark.parametrize("typed", ["ftp://host", "http://", "host:port", "http://me:secret@host", "two words"])
def test_what_is_no_url(typed):
    with pytest.raises(ConformanceError, match="--url") as raised:
        base_url(typed)
    assert "secret" not in str(raised.value)


def test_a_dead_url(run, dead_url):
    result = run("--url", dead_url)
    result.assert_refused("Cannot reach", dead_url)
    assert not result.folder.exists()


@pytest.mark.parametrize("page", [Raw(200, b"<html>Welcome\x1b[2J</html>"), Raw(404, b"Not found"), Raw(200, b"[]")])
def test_a_web_server_that_is_not_vllm(run, dead_url, page):
    with proxy(dead_url, lambda call: page, every_path=True) as url:
        run("--url", url).assert_refused("not a vLLM server")


def test_no_server_named(run):
    run().assert_refused("--url", "--vllm")


def test_an_unknown_clause(run, dead_url):
    run("--url", dead_url, "--only", "finish.stopid").assert_refused("Did you mean finish.stop-id?")


def test_an_unknown_model_name(run, dead_url):
    run("--url", dead_url, "--model", "smol").assert_refused("Unknown model 'smol'", "smollm2")


def test_a_broken_models_file(run, dead_url, tmp_path):
    (tmp_path / "models.yaml").write_text("models:\n  mine:\n    source: a/b\n    gpu: 1\n")
    run("--url", dead_url, "--models", tmp_path / "models.yaml").assert_refused("line 4", "gpu")


def test_an_existing_folder_is_left_alone(run, dead_url, tmp_path):
    (tmp_path / "report.json").write_text("last night's")
    run("--url", dead_url, folder=tmp_path).assert_refused("already exists")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["last night's"]


@pytest.mark.live
@pytest.mark.parametrize("status", [403, 404])
def test_generate_switched_off(run, miniature, status):
    with proxy(miniature, lambda call: Raw(status) if "generate" in call.path else None, every_path=True) as url:
        run("--url", url).assert_refused("--enable-scale-out")


@pytest.mark.live
@pytest.mark.parametrize("env", [{}, {"VLLM_API_KEY": "wrong"}])
def test_a_missing_or_wrong_key(run, miniature, env):
    with proxy(miniature, guarded, every_path=True) as url:
        run("--url", url, env=env).assert_refused("401", "VLLM_API_KEY")


@pytest.mark.live
def test_the_key_is_written_nowhere_even_if_the_server_echoes_it(run, miniature):
    def echoes_the_key(call):
        return guarded(call) or (
            Raw(400, KEY.encode()) if call.params.get("max_tokens") == 6 and call.route == "chat" else None
        )

    with proxy(miniature, echoes_the_key, every_path=True) as url:
        result = run("--url", url, *ONE_CLAUSE, "--only", "shape.accepted", "--workers", 0, env={"VLLM_API_KEY": KEY})
    assert result.status == 1
    assert "$VLLM_API_KEY" in result.output
    written = [path.read_text() for path in Path(result.folder).rglob("*") if path.is_file()]
    assert not [text for text in (result.output, *written) if KEY in text]


@pytest.mark.live
def test_a_model_that_is_not_the_served_one(run, miniature):
    run("--url", miniature, "--model", "smollm2").assert_refused("another tokenizer")


@pytest.mark.live
@pytest.mark.server("its own")
def test_a_server_that_fails_to_start(run):
    result = run("--vllm", VLLM, "--model", "mini-qwen3", "--", "--no-such-flag")
    result.assert_refused("did not start", "--no-such-flag")
    assert result.report["verdict"] == "incomplete"
    assert (result.folder / "server.log").exists()
