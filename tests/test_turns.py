"""A template that rewrites history is noted, and fails no run."""

import jsonschema
import pytest

from vllm_conformance.wire.schemas import load


@pytest.mark.live
def test_a_template_that_drops_reasoning_passes_with_a_note(run, miniature):
    result = run("--url", miniature, "--model", "mini-qwen3", "--only", "chat.turns-extend", "--workers", 1)
    assert (result.status, result.outcomes) == (0, {"chat.turns-extend": "pass"}), result.output
    (note,) = result.report["notes"]
    assert "drops or rewrites the reasoning" in note
    assert f"Note:     {note}" in result.output
    jsonschema.validate(result.report, load("report"))
