"""What the `shape.` rules make of replies that are made up."""

from dataclasses import replace

import pytest
from made_up import TARGET, exchange

from vllm_conformance.judging.judge import Judge
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.runner.suites import clause_bodies


@pytest.mark.parametrize(("asked", "outcome"), [(True, "fail"), (False, "not-run")])
def test_generate_owes_the_prompts_ids_only_on_request(tmp_path, asked, outcome):
    sent = exchange({}, [{"token_ids": [5]}])
    reply = TARGET.dialect.read(replace(sent, request=sent.request | {"return_token_ids": asked}))
    rule = {clause: body for clause, body in clause_bodies().items() if clause.id == "shape.prompt-ids"}

    (judgement,) = Judge(TARGET, RunFolder.create(tmp_path / "run")).judge_replies(rule, lambda: [reply])
    assert judgement.result.outcome == outcome
