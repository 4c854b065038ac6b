"""`--prompts` and `--sampling` on a real vLLM."""

import json

import pytest
from proxy import Raw, proxy
from runs import COMMAND

from vllm_conformance.resources import DATA_ROOT

pytestmark = pytest.mark.live

CLAUSE = "rollout.own-traffic"
SETTINGS = {"temperature": 2.0, "top_k": 2, "max_tokens": 16, "n": 2, "stop": ["zz"]}
ROWS = [{"token_ids": [900, 901]}, {"prompt": "Lighthouse"}, {"messages": [{"role": "user", "content": "Hi"}], "id": 1}]


@pytest.fixture
def own(tmp_path):
    def flags(rows=ROWS, settings=SETTINGS):
        (path := tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return "--prompts", path, "--sampling", json.dumps(settings)

    return flags


def test_a_fault_on_one_line_is_found_named_and_replayed_without_the_file(run, miniature, own, tmp_path):
    asked = []

    def top_k_is_ignored_for_one_prompt(call):
        if "X-Prompt-Line" in call.headers:
            asked.append(call.asked)
        if call.body.get("prompt") == "Lighthouse":
            del call.params["top_k"]

    too_long, too_long_a_text = {"token_ids": [5] * 512}, {"prompt": "a " * 600}
    with proxy(miniature, top_k_is_ignored_for_one_prompt) as url:
        result = run("--url", url, "--only", CLAUSE, "--workers", 0, *own([*ROWS, too_long, too_long_a_text]))
        assert len(asked) == 4
        (tmp_path / "prompts.jsonl").unlink()
        again = run(result.folder, "--url", url, command=[*COMMAND, "replay"])
    assert all(SETTINGS.items() <= params.items() and "top_p" not in params for params in asked)
    assert result.outcomes["sampling.top-k"] == "fail", result.output
    for each in (result, again):
        assert each.status == 1, each.output
        assert {finding["where"].partition(",")[0] for finding in each.report["findings"]} == {"line 2 of the prompts"}
    held_back, refused = result.report["problems"]
    assert ("line 4: not sent" in held_back, "line 5: refused by the server" in refused) == (True, True)
    assert "4 were sent, 3 judged by every reply rule and 0 compared with the reference (there" in result.output


@pytest.mark.extended
@pytest.mark.parametrize(
    "server", [pytest.param(each, marks=pytest.mark.server(each)) for each in ("dense", "processed")]
)
@pytest.mark.parametrize("settings", [{}, SETTINGS, SETTINGS | {"stream": True, "seed": 1, "logprobs": 0}])
def test_a_healthy_server_passes_and_the_reference_scores_every_line(run, servers, server, own, settings):
    with servers.under(server) as url:
        result = run("--url", url, "--model", "mini-qwen3", "--only", CLAUSE, *own(settings=settings))
    assert (result.status, result.outcomes) == (0, {CLAUSE: "pass", "reference.sampled": "pass"}), result.output
    assert result.report["coverage"]["own_traffic"]["compared_with_the_reference"] == len(ROWS)


@pytest.mark.extended
def test_plain_pytest_sends_them_whatever_is_selected(run, miniature, own):
    command = [COMMAND[0].replace("vllm-conformance", "pytest"), "suites/test_logprobs.py", "-k", "one_logprob"]
    result = run(
        "--url",
        miniature,
        *(f"{a}={b}" for a, b in zip(*[iter(own())] * 2, strict=True)),
        command=command,
        cwd=DATA_ROOT,
    )
    assert (result.status, result.report["coverage"]["own_traffic"]["judged"]) == (0, len(ROWS)), result.output


@pytest.mark.extended
def test_a_replay_whose_line_is_refused_is_no_pass(run, miniature, own):
    def refuses_the_second_line(call):
        return Raw(400, b'{"error": {"message": "no"}}') if call.headers.get("X-Prompt-Line") == "2" else None

    first = run("--url", miniature, "--only", CLAUSE, *own())
    with proxy(miniature, refuses_the_second_line) as url:
        again = run(first.folder, CLAUSE, "--url", url, command=[*COMMAND, "replay"])
    assert (first.status, again.status) == (0, 2), again.output
    assert again.report["problems"] == ["the stored prompts, line 2: refused by the server: no."]


@pytest.mark.extended
def test_an_upgrade_sends_each_line_once_to_each_side(run, miniature, own):
    result = run("--from", miniature, "--to", miniature, "--only", CLAUSE, *own(), command=[*COMMAND, "upgrade"])
    assert result.status == 0, result.output
    for side in ("from", "to"):
        assert (result.folder / side / "exchanges" / "main.jsonl").read_text().count("X-Prompt-Line") == len(ROWS)
