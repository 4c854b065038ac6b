"""The `lifecycle.` clauses where timing, or the server's build, could give a wrong verdict."""

from dataclasses import replace

import pytest
from faults import SEEDED
from faults.edits import map_outputs
from proxy import Raw, pieces_of, proxy
from real_servers import GPU_NOISE
from runs import VLLM

pytestmark = pytest.mark.live

LOST_TOKEN = next(fault for fault in SEEDED if fault.name == "aborted_stream_misses_a_token")


def merged(events, count):
    """As vLLM sends them to a reader that lags: the first `count` chunks in one."""
    first = next(events)
    (piece,) = pieces_of(first)
    for _ in range(count - 1):
        (later,) = pieces_of(next(events))
        piece["token_ids"] += later["token_ids"]
        piece["logprobs"]["content"] += later["logprobs"]["content"]
    yield first
    yield from events


def loses_the_tokens_after_a_merged_chunk(call):
    """Without them, what is left is the true start of the output."""

    def edit(events):
        chunks = merged(events, 3)
        yield next(chunks)
        lost = next(chunks)
        yield lost | {"choices": [pieces_of(lost)[0] | {"token_ids": [], "logprobs": None}]}
        yield from chunks

    call.edit_events = edit


def loses_a_token_and_hides_the_usage(call):
    def edit(events):
        for nth, event in enumerate(events):
            if nth != 1 and (event == "[DONE]" or pieces_of(event)):
                yield event if event == "[DONE]" else event | {"usage": None}

    call.edit_events = edit


@pytest.mark.parametrize("edit", [loses_the_tokens_after_a_merged_chunk, loses_a_token_and_hides_the_usage])
def test_a_token_that_an_aborted_stream_lost_is_missed(servers, edit):
    judgement = servers.judge(replace(LOST_TOKEN, edit=edit), GPU_NOISE)
    assert judgement.result.outcome == "fail", judgement


def test_a_sleep_that_offloads_nothing_is_no_pass(servers):
    sleep = next(fault for fault in SEEDED if fault.clause == "lifecycle.sleep")
    result = servers.judge(replace(sleep, edit=lambda call: None), GPU_NOISE).result
    assert (result.outcome, "offload no weights" in result.reason) == ("not-applicable", True)


def with_newer_weights_in_memory(reloads):
    """The real server gets no call that would disturb it, but for the reset of its cache."""

    def edit(call):
        if call.path == "/collective_rpc":
            reloads.append(call)
            call.path = "/reset_prefix_cache"
        elif call.path.startswith(("/pause", "/resume")):
            return Raw(200)
        elif call.route and reloads:
            map_outputs(call, lambda logprob: logprob - 1)
        return None

    return edit


def test_anothers_weights_are_reloaded_only_by_name_and_then_not_blamed(run, miniature, tmp_path):
    relies = "{clause: lifecycle.reload-weights, breaks: silent, effect: stale weights}"
    (client := tmp_path / "own.yaml").write_text(
        f"name: own\nversion: '1'\ncalls: [{{path: /health}}]\nrelies_on: [{relies}]\n"
    )
    with proxy(miniature, with_newer_weights_in_memory(reloads := []), every_path=True) as url:
        common = ("--url", url, "--disruptive", "--workers", 0)
        unnamed = run(*common, "--only", "client.own", "--client", client)
        assert (unnamed.outcomes["lifecycle.reload-weights"], reloads) == ("not-applicable", []), unnamed.output
        named = run(*common, "--only", "lifecycle.reload-weights")
    assert (named.status, named.report["findings"], len(reloads)) == (2, [], 1), named.output
    assert "other weights in memory than on disk" in named.output


@pytest.mark.extended
@pytest.mark.server("its own")
def test_aborts_on_several_api_processes(run):
    only = "lifecycle.abort,lifecycle.continue"
    result = run("--vllm", VLLM, "--model", "mini-qwen3", "--only", only, "--", "--api-server-count", 2)
    assert (result.status, result.outcomes["lifecycle.continue"]) == (0, "pass"), result.output
    assert result.known_faults <= {"abort-reaches-one-process"}
