"""What a run may do to a server: nothing harmful to a shared one, and a restart of its own."""

import time

import httpx
import pytest
from faults.refusals import ERROR
from proxy import Hangup, Raw, proxy
from runs import VLLM_WITH_ROUTING, finish, start

pytestmark = pytest.mark.live


@pytest.mark.extended
def test_a_server_of_our_own_is_restarted_after_an_input_kills_it(run):
    result = run("--vllm", VLLM_WITH_ROUTING, "--model", "mini-qwen3-moe", "--only", "errors,lifecycle.reload-weights")
    assert result.status == 0, result.output
    assert result.known_faults == {"long-minimum-stops-the-engine", "seeded-chunks-kill", "reload-spoils-experts"}
    assert result.outcomes["errors.long-id-lists"] == result.outcomes["errors.routing-start"] == "pass"
    assert (result.folder / "server.log").read_text().count("Application startup complete") == 3


@pytest.mark.extended
@pytest.mark.server("its own")
def test_a_lora_server_is_killed_only_with_disruptive(run, servers):
    with servers.serving("lora", "mini-qwen3", ["--enable-lora", "--max-lora-rank", "8"]) as server:
        spared = run("--url", server.url, "--model", "mini-qwen3", "--workers", 2)
        assert (spared.status, spared.outcomes["logprobs.prompt"]) == (0, "not-applicable"), spared.output
        killed = run("--url", server.url, "--disruptive", "--only", "errors.scored-batch")
    assert killed.known_faults == {"scored-batch-kills"}, killed.output


def test_anothers_server_that_dies_is_not_blamed_for_the_inputs_that_follow(run, miniature):
    def dies_of_a_negative_id(call):
        call.memory["dead"] = call.memory.get("dead") or min((call.body or {}).get("token_ids") or [0]) < 0
        return Raw(500, ERROR) if call.memory["dead"] else None

    with proxy(miniature, dies_of_a_negative_id, every_path=True) as url:
        result = run("--url", url, "--only", "errors.token-ids,errors.parameters")
    assert (result.status, result.outcomes) == (1, {"errors.token-ids": "fail", "errors.parameters": "not-run"})
    (finding,) = result.report["findings"]
    assert -1 in finding["exchanges"][0]["request"]["token_ids"]
    assert "did not survive errors.token-ids" in result.report["problems"][0]


def in_the_pause(call, stop):
    if call.route and call.memory.pop("paused", False):
        stop()
    call.memory["paused"] = call.path.startswith("/pause")


def while_the_resume_is_under_way(call, stop):
    if call.path == "/resume" and not call.memory.get("stopped"):
        call.memory["stopped"] = True
        stop()
        time.sleep(0.1)
        raise Hangup  # so that only a run that sees the call through gets it to the server


@pytest.mark.parametrize("moment", [in_the_pause, while_the_resume_is_under_way])
def test_a_run_that_is_stopped_during_a_pause_resumes_the_server(miniature, tmp_path, moment):
    with proxy(miniature, lambda call: moment(call, process.terminate), every_path=True) as url:
        process = start(tmp_path, "--url", url, "--only", "lifecycle.pause", "--disruptive")
        result = finish(process, tmp_path)
    assert (result.status, result.outcomes) == (2, {"lifecycle.pause": "not-run"}), result.output
    assert httpx.get(f"{miniature}/is_paused", trust_env=False).json() == {"is_paused": False}
