"""The nightly profile fills its budget, and remembers what failed."""

import json
import re

import pytest
from proxy import proxy

from vllm_conformance.commands.matrix.plan import plan
from vllm_conformance.contract.clause import Clause, Phase
from vllm_conformance.options import RunOptions
from vllm_conformance.resources import DATA_ROOT
from vllm_conformance.runner.budget import time_shares


def scenario(name, phase, tokens):
    return Clause(name, "", phase, None, tokens, ())


def test_time_is_shared_by_tokens_and_the_last_of_a_phase_takes_what_is_left():
    parallel = [scenario(name, Phase.PARALLEL, tokens) for name, tokens in [("a", 100), ("b", 100), ("c", 100)]]
    others = [scenario("d", Phase.QUIET, 100), scenario("e", Phase.QUIET, 0), scenario("f", Phase.LETHAL, 100)]
    shares = time_shares([*parallel, *others], start=0, end=1000, workers=2)
    assert shares == {"a": (2 / 3, 675), "b": (1, 675), "c": (1, 675), "d": (1, 900)}


def test_every_qwen3_entry_has_the_variants_of_the_workflow():
    workflow = (DATA_ROOT / ".github" / "workflows" / "gpu.yml").read_text()
    variants = re.findall(r"--variant (\S+)", workflow) + re.search(r"RL_VARIANTS \|\| '(.*)'", workflow)[1].split()
    models = ["qwen3-0.6b", "qwen3-30b-a3b", "qwen3-30b-a3b-r3"]
    assert len(plan(["0.35.0"], models, variants, RunOptions(), beside_gpus=True)) == 3 * 7


@pytest.mark.live
def test_a_budget_is_filled_with_longer_prompts_and_larger_batches(run, miniature, tmp_path):
    only = ("--only", "isolation.load,logprobs.rescoring,finish.stop-id", "--failures", tmp_path / "kept")
    result = run("--url", miniature, "--profile", "nightly", "--budget", 0.5, *only, "--workers", 0)
    assert result.status == 0, result.output
    assert result.report["seconds"] > 0.9 * 30
    cases = {path.stem: [json.loads(line) for line in path.open()] for path in (result.folder / "cases").iterdir()}
    assert len(cases["isolation.load"][0]) > 128
    assert len(cases["finish.stop-id"]) > 1


@pytest.mark.live
def test_a_rare_failure_is_retried_first_on_a_later_night(run, miniature, tmp_path):
    def ignores_one_drawn_stop(call):
        stops = call.params.get("stop_token_ids")
        # A batch arrives in any order, and losing a stop id shows only in a request that samples it.
        if stops and call.route == "generate" and call.params.get("allowed_token_ids", [None])[0] in stops:
            seen.append((call.body["token_ids"], stops))
            if seen[-1] in seen[12:13]:
                del call.params["stop_token_ids"]

    seen = []
    words = ("--profile", "nightly", "--only", "finish.stop-id", "--workers", 0, "--failures", tmp_path / "kept")
    with proxy(miniature, ignores_one_drawn_stop) as url:
        first = run("--url", url, *words, "--seed", 1)
        (kept,) = (tmp_path / "kept").glob("*/*.json")
        kept.with_name("broken.json").write_text("{")
        later = run("--url", url, *words, "--seed", 2, "--budget", 0.001)
    assert (first.status, later.status) == (1, 1), later.output
    assert (
        json.loads(next((later.folder / "cases" / "finish.stop-id.jsonl").open()))
        == first.report["findings"][0]["case"]
    )
    assert "broken.json is damaged" in later.output
