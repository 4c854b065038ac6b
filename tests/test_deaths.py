"""How a lost server is told: in whole sentences, once, with the cause and the log."""

import json
import re
from pathlib import Path

import pytest

from vllm_conformance.results.report import KILLED_SERVER, Finding, Report
from vllm_conformance.runner.death import explain_deaths
from vllm_conformance.servers.server_log import with_the_error
from vllm_conformance.wire.connection import describe
from vllm_conformance.wire.losses import DIED, got, signs_of, state_after

ENGINE_DEAD = "EngineCore encountered an issue. See stack trace (above) for the root cause."
LOSS = f"{DIED}. POST /x got HTTP 500. After that, /health got HTTP 503."
END = with_the_error("vLLM 0.32.0 lost its engine", "RuntimeError: boom.\n  in a kernel\n")


@pytest.mark.parametrize(
    ("status", "body", "said"),
    [
        (500, json.dumps({"error": {"message": ENGINE_DEAD}}), "HTTP 500: EngineCore encountered an issue."),
        (503, "", "HTTP 503."),
        (503, "{}", "HTTP 503."),
        (500, json.dumps({"error": {"message": " "}}), "HTTP 500."),
        (502, "upstream said:", "HTTP 502: upstream said."),
        (None, "the answer broke off (reset)", "an answer that broke off (reset)."),
    ],
)
def test_any_answer_makes_a_whole_sentence(status, body, said):
    assert got("POST /x", describe(status, body)) == f"POST /x got {said}"


@pytest.mark.parametrize("problems", [[LOSS, "Another."], ["Another."]], ids=["under a request", "between requests"])
def test_the_death_of_our_own_server_is_one_problem_with_its_cause_and_log(problems):
    explain_deaths(report := Report({}, problems=problems), END, {}, Path("run/server.log"))
    death, other = report.problems
    assert death.startswith(
        f"{DIED} when vLLM 0.32.0 lost its engine, and its log shows: RuntimeError: boom; in a kernel."
    )
    assert death.endswith(". The server's full log is run/server.log.")
    assert ("POST /x" in death, other) == (LOSS in problems, "Another.")
    assert not re.search(r"[.:;] ?[.:;]|  |\n", death)


def test_of_someone_elses_server_only_its_own_log_can_tell():
    explain_deaths(report := Report({}, problems=["Another.", LOSS]), None, {}, None)
    assert report.problems == ["Another.", f"{LOSS} Look for the cause in the server's own log."]
    explain_deaths(healthy := Report({}), None, {}, None)
    assert healthy.problems == healthy.notes == []


def test_a_request_that_kills_our_own_server_gets_the_cause_from_the_log():
    finding = Finding("errors.x", "", KILLED_SERVER, "alive", "dead", "", [], [], 1)
    explain_deaths(report := Report({}, findings=[finding]), None, {"errors.x": END}, Path("server.log"))
    assert (report.problems, report.notes) == ([], [f"errors.x: {END} The server's full log is server.log."])


def test_the_words_of_a_stored_run_still_count_as_a_death():
    stored = "The server died: POST /x got HTTP 500: ; then /health got HTTP 503: ."
    assert (state_after(stored), signs_of(stored)[:7], state_after("Interrupted by SIGINT.")) == (
        "dead",
        "POST /x",
        None,
    )
