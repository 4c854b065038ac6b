"""A replay passes only on the run's own cases."""

import shutil

import pytest
from runs import COMMAND, RELEASED_RUN

from vllm_conformance.commands.replay import replaying
from vllm_conformance.contract.clause import select
from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.judging.tally import Tally
from vllm_conformance.options import RunOptions
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.report import BASE_RELOAD, REFUSED_UPDATE, RELOAD, ClauseResult
from vllm_conformance.runner.recall import recall_for_replay
from vllm_conformance.runner.suites import all_clauses
from vllm_conformance.wire.cases import add_case
from vllm_conformance.wire.request import Request


@pytest.mark.parametrize(
    ("clause", "stored", "problem"),
    [
        ("finish.stop-id", ["finish.stop-id"], None),
        ("finish.stop-id", ["logprobs.rescoring"], "has no stored cases for finish.stop-id"),
        ("finish.min-tokens-alone", [], None),  # Its finding holds its case.
        ("finish.length", ["traffic.mixed"], None),
        ("finish.length", ["finish.stop-id"], "has no stored cases for finish.length"),
        ("finish.length", [], "has no stored cases for finish.length"),
        ("finish.eos", ["traffic.mixed"], "did not have finish.eos"),
        ("finish.stop", ["traffic.mixed"], "did not have finish.stop"),
    ],
)
def test_a_clause_without_stored_cases_leaves_a_problem(tmp_path, clause, stored, problem):
    run, tally = StoredRun.open(shutil.copytree(RELEASED_RUN, tmp_path / "run")), Tally(RunOptions())
    run.report.clauses.append(ClauseResult("finish.length", "", "pass"))
    for sender in stored:
        add_case(run.folder.cases, sender, [Request("generate", [7], {"max_tokens": 1})])
    recall_for_replay(RunFolder(tmp_path), run.target, run, select(all_clauses(), [clause]), tally=tally)
    assert [problem in each for each in tally.problems] == [True] * bool(problem)


@pytest.mark.live
def test_new_cases_that_pass_leave_the_replay_incomplete(run, miniature):
    result = run(RELEASED_RUN, "finish.stop-id", "--url", miniature, command=(*COMMAND, "replay"))
    assert (result.status, result.outcomes) == (2, {"finish.stop-id": "pass"}), result.output
    assert "has no stored cases for finish.stop-id" in result.output


@pytest.mark.parametrize("clause", [RELOAD, BASE_RELOAD, REFUSED_UPDATE])
def test_the_weights_of_a_running_server_are_reloaded_only_if_the_user_names_the_clause(clause):
    run, options = StoredRun.open(RELEASED_RUN), RunOptions(url="http://host", disruptive=True)
    run.report.findings[0].clause = clause
    assert replaying(run, clause, options).only == [clause]
    with pytest.raises(ConformanceError, match="you must name it"):
        replaying(run, None, options)
