"""Real servers whose engine is split in two."""

import pytest
from runs import VLLM


@pytest.mark.extended
@pytest.mark.server("its own")
@pytest.mark.parametrize(("variant", "second_process"), [("tp2", "Worker_TP1"), ("dp2", "EngineCore_DP1")])
def test_a_parallel_server_passes_the_quick_profile(run, variant, second_process):
    result = run("--vllm", VLLM, "--model", "mini-qwen3", "--variant", variant)
    assert (result.status, result.having("fail"), result.having("not-run")) == (0, set(), set()), result.output
    assert {"reference.sampled", "logprobs.rescoring", "isolation.load"} <= result.having("pass")
    assert second_process in (result.folder / "server.log").read_text()
