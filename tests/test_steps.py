"""Cases with steps are stored and sent again, and never leave a server held."""

import json

import httpx
import pytest
from faults.streams import pause_loses_its_query
from made_up import TARGET, target
from proxy import Raw, proxy
from runs import COMMAND

from vllm_conformance import Request, Step
from vllm_conformance.errors import ConformanceError
from vllm_conformance.resources import DATA_ROOT
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.runner.recall import Recall
from vllm_conformance.wire.cases import add_case, read_cases

CLAUSE = "acme.pause-keeps-rollouts"
EXAMPLE = ("--suite", DATA_ROOT / "examples" / "own_clauses", "--disruptive")
REQUEST = Request("generate", [7], {"logprobs": 20})
SUITE = '''
from hypothesis import strategies as st
from vllm_conformance import GREEDY, Phase, Request, Step, clause, expect, play

def scenario(name, steps, phase=Phase.DISRUPTIVE):
    @clause(f"steps.{name}", cases=lambda target: st.just(steps), phase=phase)
    def body(server, target, case):
        """Each request gets its two tokens."""
        for step, replies in zip(case, play(server, target, case) or ()):
            for reply in replies if step.requests else ():
                expect(reply).equal("tokens", observed=len(reply.only.token_ids), expected=2)
    return body

short = Request("generate", [7], GREEDY | {"max_tokens": 2, "ignore_eos": True})
every = [Step.send(short), Step.reset_cache(), Step.sleep(), Step.wake_up(), Step.pause(), Step.begin(short)]
a = scenario("every-kind", [*every, Step.resume(), Step.land(), Step.send(short, short)])
b = scenario("left-paused", [Step.pause(), Step.begin(short)])
c = scenario("too-early", [Step.pause()], Phase.PARALLEL)
d = scenario("too-late", [Step.begin(short.with_params(max_tokens=-1)), Step.reset_cache(), Step.send(short)])
'''


def is_paused(url):
    return httpx.get(f"{url}/is_paused", trust_env=False).json()["is_paused"]


def test_steps_and_requests_share_a_file(tmp_path):
    cases = [[REQUEST], [Step.begin(REQUEST), Step.pause("abort", clear_cache=True), Step.resume()], []]
    for case in cases:
        add_case(tmp_path, "a.b", case)

    assert list(read_cases(tmp_path, "a.b")) == cases


@pytest.mark.parametrize("stored", [{"action": "explode"}, {"action": "send", "requests": [{"no": 1}]}])
def test_a_damaged_step_names_its_file(tmp_path, stored):
    (tmp_path / "a.b.jsonl").write_text(json.dumps([stored]) + "\n")

    with pytest.raises(ConformanceError, match=r"a\.b\.jsonl is damaged"):
        list(read_cases(tmp_path, "a.b"))


@pytest.mark.parametrize(("max_logprobs", "fits"), [(20, True), (5, False)])
def test_steps_go_only_to_a_server_that_their_requests_fit(tmp_path, max_logprobs, fits):
    recall = Recall(RunFolder(tmp_path), target(max_logprobs=max_logprobs))
    recall.add([("a.b", [Step.pause(), Step.begin(REQUEST)])], TARGET)

    assert bool(recall.taken) == fits


@pytest.mark.live
@pytest.mark.extended
def test_a_failing_case_is_kept_and_replayed_step_by_step(run, miniature, tmp_path):
    nightly = ("--profile", "nightly", "--failures", tmp_path / "kept", "--workers", 0)
    with proxy(miniature, pause_loses_its_query, every_path=True) as url:
        found = run("--url", url, *EXAMPLE, "--only", CLAUSE, *nightly)
        again = run(found.folder, "--url", url, *EXAMPLE, command=(*COMMAND, "replay"))
    next_night = run("--url", miniature, *EXAMPLE, "--only", CLAUSE, *nightly, "--baseline", found.folder)

    (finding,) = found.report["findings"]
    assert [step["action"] for step in finding["case"]] == ["begin", "pause", "resume"]
    assert (again.status, again.report["findings"][0]["case"]) == (1, finding["case"]), again.output
    assert f"Fixed\n  {CLAUSE}" in next_night.output
    assert "1 fit this server" in next_night.output


@pytest.mark.live
def test_steps_are_judged_only_if_they_happened_as_written(run, miniature, tmp_path):
    (suite := tmp_path / "steps.py").write_text(SUITE)

    result = run("--url", miniature, "--suite", suite, "--only", "steps", "--disruptive", "--workers", 0)

    assert result.having("pass") == {"steps.every-kind", "steps.left-paused"}, result.output
    assert result.having("not-run") == {"steps.too-early", "steps.too-late"}
    assert "must say phase=Phase.DISRUPTIVE" in result.output
    assert not is_paused(miniature)


@pytest.mark.live
def test_a_pause_whose_reply_is_an_error_is_a_finding_and_is_undone(run, miniature):
    def pauses_and_says_it_failed(call):
        if call.path.startswith("/pause"):
            call.forward()
            return Raw(500)
        return None

    with proxy(miniature, pauses_and_says_it_failed, every_path=True) as url:
        result = run("--url", url, *EXAMPLE, "--only", CLAUSE, "--workers", 0)

    assert result.outcomes[CLAUSE] == "fail", result.output
    assert not is_paused(miniature)
