"""The whole suite on healthy real servers: it must raise no false alarm, and check what it says it does."""

import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import jsonschema
import psutil
import pytest
from faults.contract import alternatives_carry_the_sampled_id, nan_logprob
from faults.edits import each_piece
from proxy import proxy
from real_servers import GPU_NOISE
from runs import VLLM

from vllm_conformance.contract.clause import Phase
from vllm_conformance.resources import DATA_ROOT, FIXTURES, SCHEMAS
from vllm_conformance.results.report import GUARDS
from vllm_conformance.runner.suites import all_clauses

pytestmark = pytest.mark.live

CLAUSES = all_clauses()
EVERY_CLAUSE = {clause.id for clause in CLAUSES}
LETHAL = {clause.id for clause in CLAUSES if clause.phase == Phase.LETHAL}
ROLLOUTS = {clause.id for clause in CLAUSES if clause.family == "rollout"}  # To name one is to ask for `deep`.
ALL_BUT_LETHAL = ("--disruptive", "--only", ",".join(sorted(EVERY_CLAUSE - LETHAL - ROLLOUTS)))  # The server is shared.
SPOILS_AN_MOE = {"lifecycle.reload-weights"}
AVOIDABLE_FAULTS = {"logprobs.chosen-ids", "logprobs.chosen-ids-alone", "finish.min-tokens-alone"}
UPSTREAM_FAULTS = AVOIDABLE_FAULTS | {
    *("isolation.chosen-ids", "stream.prompt-logprobs", "shape.accepted"),
    *("render.sampling-params", "render.derender", "render.routes-agree"),
    *("tools.finish", "tools.hidden-reasoning", "tools.grammar"),
}
OLDER_FAULTS = {
    *("isolation.allowed-ids", "stream.choices", "lifecycle.abort", "lifecycle.pause-abort"),
    "stream.routing",
}
NEVER_HERE = ("megatron", "workers", "render_server", "images", "api_key", "offload", "own_traffic", "adapters")
NEVER_HERE += ("gpu_transport", "weight_transfer", "odd_updates", "bad_updates")
NEVER_HERE += ("sampling_mask", "teacher_scoring", "trace_replay")  # They need model runner V2.
PLAIN_DENSE = ("routed_experts", "small_cache", "speculation")


def assert_healthy(result, *lacking, known=UPSTREAM_FAULTS, deep=False, tools=False):
    """`lacking` names the features that this server does not have. Every other clause must pass."""
    selected = set(result.outcomes)
    absent = {*lacking, *NEVER_HERE, *([] if deep else ["deep"]), *([] if tools else ["tool_parser"])}
    absent |= {"checkpoints"} if result.report["settings"]["url"] else set()
    not_applicable = {clause.id for clause in CLAUSES if {*clause.needs, *clause.evidence} & absent} & selected
    assert (result.status, result.report["verdict"]) == (0, "pass"), result.output
    assert selected >= EVERY_CLAUSE - LETHAL - SPOILS_AN_MOE - (set() if deep else ROLLOUTS)
    assert result.having("not-applicable") == not_applicable
    assert result.having("pass") >= selected - known - not_applicable
    irrelevant = {clause["id"] for clause in result.report["clauses"] if clause["irrelevant"]}
    assert not_applicable & {"chat.megatron-fields", "errors.api-key", "shape.router-fields"} <= irrelevant
    assert irrelevant.isdisjoint({"rollout.own-traffic", "rollout.crowd", "weights.transfer", "isolation.preemption"})


def assert_fits_a_screen(result):
    """Progress included. A path is never broken, so the test's own long one is left out."""
    lines = result.output.replace(str(result.folder), "RUN").splitlines()
    assert (len(lines) <= 45, max(map(len, lines)) <= 120) == (True, True), result.output
    assert (lines[-2], lines[-1][:14]) == ("Results:  RUN", "Verdict:  PASS")
    assert "Broken:" not in result.output


@pytest.mark.server("its own")
@pytest.mark.parametrize(
    ("model", "lacking"),
    [
        ("mini-qwen3", ()),
        pytest.param("smollm2", ("chunked_prefill", "reasoning", "reasoning_parser"), marks=pytest.mark.extended),
    ],
    ids=["miniature", "trained"],
)
def test_a_model_is_signed_off_on_a_server_that_the_run_starts_and_stops(run, tmp_path, model, lacking):
    starter = (FIXTURES / "waivers" / "vllm-0.32.yaml").read_text()
    (waivers := tmp_path / "waivers.yaml").write_text(re.sub(r"expires: \d+", "expires: 2999", starter))
    result = run("--vllm", VLLM, "--model", model, "--strict", "--waivers", waivers, verbose=False)
    assert_healthy(result, *PLAIN_DENSE, *lacking, known=UPSTREAM_FAULTS | {"errors.seeded-chunks"})
    assert_fits_a_screen(result)
    report = result.report
    jsonschema.validate(report, json.loads((SCHEMAS / "report.schema.json").read_bytes()))
    assert report["server"]["logprobs_mode"] == "raw_logprobs"
    assert report["drift"] == []
    assert [client["name"] for client in report["clients"] if client["status"] != "works"] == ["prime-rl"]
    assert "--logprobs-mode" in json.loads((result.folder / "surface.json").read_bytes())["flags"]
    assert 0 < report["reference"]["rollouts"]["mean_abs_diff"] < 0.1
    assert all(report["coverage"]["prompts"].values())
    assert all(counts["set"] and counts["omitted"] for counts in report["coverage"]["parameters"].values())
    recorded = sum(len(path.read_text().splitlines()) for path in (result.folder / "exchanges").iterdir())
    assert report["requests"] == recorded
    assert len(ElementTree.parse(result.folder / "junit.xml").findall(".//testcase")) == len(EVERY_CLAUSE)
    assert "Application startup complete" in (result.folder / "server.log").read_text()
    port = int(report["server"]["url"].rpartition(":")[2])
    assert not [each for each in psutil.net_connections() if each.status == "LISTEN" and each.laddr.port == port]


def test_one_suite_file_still_gets_its_traffic(run, miniature):
    command = [sys.executable, "-m", "pytest", "suites/test_sampling.py", "-k", "top_k"]
    result = run("--url", miniature, command=command, cwd=DATA_ROOT)
    # Random traffic can meet a known fault, which a guard then reports.
    outcomes = {name: each for name, each in result.outcomes.items() if not (name in GUARDS and each == "known")}
    assert (result.status, outcomes) == (0, {"sampling.top-k": "pass"}), result.output


def test_gpu_like_noise_raises_no_alarm_and_plain_pytest_gives_the_same_run_folder(run, servers):
    command = [sys.executable, "-m", "pytest", "suites", "-n", "2"]
    # Rollouts are sized to fit the budget at the measured speed, which one slow moment must not decide here.
    deep = ("--profile", "deep", "--only", "rollout", "--budget", "120")
    with servers.under("dense") as url:
        result = run("--url", url, "--model", "mini-qwen3", *ALL_BUT_LETHAL, *deep, command=command, cwd=DATA_ROOT)
    assert_healthy(result, *PLAIN_DENSE, deep=True, tools=True)
    sizes = {"longest_output": 496, "longest_context": 512, "largest_group": 64, "most_turns": 32}
    assert result.report["depth"].items() >= sizes.items()
    assert result.report["depth"]["largest_crowd"] >= 80
    assert "the engine ran 64 at once" in result.output
    assert "Depth:    up to outputs of 496 tokens" in result.output
    assert result.report["server"]["tolerance"]["noise"] > GPU_NOISE / 2


def test_a_bare_url_run_is_safe_on_a_shared_server_and_names_the_flags_that_check_more(run, miniature):
    calls = []
    with proxy(miniature, calls.append, every_path=True) as url:
        result = run("--url", f"{url}/v1", "--workers", 2)
    lacking = ("model_facts", "reference", "chat_template", "reasoning", "disruption", "chosen_ids")
    assert_healthy(result, *PLAIN_DENSE, *lacking, tools=True)
    assert "give --model" in result.output
    assert "give --disruptive" in result.output

    assert [call.path for call in calls if re.search("pause|resume|sleep|wake|reset|rpc", call.path)] == ["/is_paused"]
    own_ids = [call.body["request_id"] for call in calls if call.route and "request_id" in call.body]
    probe, *aborts = [call.body["request_ids"] for call in calls if "abort" in call.path]
    assert len(probe) == 1
    assert aborts
    assert all(ids and all(any(own in each for own in own_ids) for each in ids) for ids in aborts)
    for params in (call.asked for call in calls):
        assert len(params.get("allowed_token_ids") or params.get("logit_bias") or ()) <= 1024
        assert "logprob_token_ids" not in params
        assert params.get("min_tokens", 0) < 256
        assert not (params.get("min_tokens") and max(params.get("stop_token_ids") or [0]) >= 1664)


@pytest.mark.server("processed")
@pytest.mark.parametrize("noise", [pytest.param(0, marks=pytest.mark.extended), GPU_NOISE])
def test_processed_logprobs_are_detected_and_judged_as_such(run, servers, noise):
    with servers.under("processed", noise) as url:
        result = run("--url", url, "--model", "mini-qwen3", *ALL_BUT_LETHAL, "--workers", 2)
    assert_healthy(result, *PLAIN_DENSE)
    assert result.report["server"]["logprobs_mode"] == "processed_logprobs"


@pytest.mark.server("processed")
def test_filters_that_are_ignored_show_in_processed_mode_too(run, miniature):
    def ignores_one_filter_a_request(call):
        call.params.update({"top_p": 1.0} if call.params.get("top_p", 1) < 1 else {"top_k": 0, "min_p": 0.0})

    with proxy(miniature, ignores_one_filter_a_request) as url:
        result = run("--url", url, "--only", "sampling.top-k,sampling.top-p,sampling.min-p", "--workers", 0)
    assert set(result.outcomes.values()) == {"fail"}, result.output


def test_clauses_with_an_upstream_fault_pass_once_the_request_avoids_it(run, miniature):
    def avoids_the_upstream_faults(call):
        call.params.setdefault("max_tokens", 64)
        if call.route == "generate" and "logprob_token_ids" in call.params:
            call.params["logprob_token_ids"] += [0]
            call.params["logprobs"] = len(call.params["logprob_token_ids"])

    only = ",".join(AVOIDABLE_FAULTS)
    with proxy(miniature, avoids_the_upstream_faults) as url:
        result = run("--url", url, "--only", only, "--disruptive", "--strict")
    assert (result.status, set(result.outcomes.values())) == (0, {"pass"}), result.output


def test_a_known_fault_fails_only_with_strict(run, miniature):
    arguments = ("--url", miniature, "--only", "finish.min-tokens-alone")
    lenient, strict = run(*arguments), run(*arguments, "--strict")
    assert (lenient.status, strict.status) == (0, 1)
    assert lenient.outcomes == strict.outcomes == {"finish.min-tokens-alone": "known"}


def test_a_shared_server_is_spared_what_harms_its_other_users(run, miniature):
    result = run("--url", miniature, "--only", "logprobs.chosen-ids")
    assert (result.status, result.outcomes) == (2, {"logprobs.chosen-ids": "not-applicable"})
    assert "--disruptive" in result.output


def test_one_fault_gives_one_finding_and_its_curl_line_shows_it(run, miniature):
    with proxy(miniature, alternatives_carry_the_sampled_id) as url:
        result = run("--url", url, "--only", "logprobs", "--workers", 0)
        (finding,) = result.report["findings"]
        shown = subprocess.run(["bash", "-c", finding["exchanges"][0]["curl"]], capture_output=True, check=True)
    entry = json.loads(shown.stdout)["choices"][0]["logprobs"]["content"][0]
    assert finding["clause"] == "logprobs.alternative-labels"
    assert [other["token_id"] for other in entry["top_logprobs"][:2]] == [entry["token_id"]] * 2


def test_a_server_that_returns_no_logprobs_blocks_the_clauses_that_need_them(run, miniature):
    def drops_logprobs(call):
        each_piece(call, lambda piece: piece.update(logprobs=None))
        for choice in call.choices:
            choice["logprobs"] = None

    with proxy(miniature, drops_logprobs) as url:
        result = run("--url", url, "--only", "logprobs", "--workers", 0)
    assert (result.status, result.having("pass")) == (1, {"logprobs.prompt"}), result.output
    assert [finding["clause"] for finding in result.report["findings"]] == ["logprobs.one-per-token"]
    assert "already break logprobs.one-per-token" in result.output


def test_an_added_field_is_drift_not_a_failure(run, miniature):
    def adds_a_field(call):
        for choice in call.choices:
            choice["novelty"] = 1

    with proxy(miniature, adds_a_field) as url:
        result = run("--url", url, "--only", "shape.schema", "--workers", 0)
    assert result.status == 0
    assert "generate: choices[].novelty" in result.report["drift"]


def test_an_unreadable_reply_fails_a_run_that_selected_other_clauses(run, miniature):
    with proxy(miniature, nan_logprob) as url:
        result = run("--url", url, "--only", "finish.stop-id")
    assert (result.status, result.outcomes["shape.schema"]) == (1, "fail")


def test_a_required_feature_that_is_absent_makes_the_run_incomplete(run, miniature, tmp_path):
    (tmp_path / "models.yaml").write_text("models: {mini-qwen3: {requires: [routed_experts]}}")
    result = run(
        "--url", miniature, "--models", tmp_path / "models.yaml", "--model", "mini-qwen3", "--only", "finish.eos"
    )
    assert (result.status, result.outcomes) == (2, {"finish.eos": "pass"})
    assert "requires routed_experts" in result.output


@pytest.mark.server("moe")
def test_routing_and_its_replay_even_under_noise(run, servers):
    with servers.under("moe") as url:
        only = ",".join(EVERY_CLAUSE - LETHAL - SPOILS_AN_MOE - ROLLOUTS)
        result = run("--url", url, "--model", "mini-qwen3-moe", "--disruptive", "--only", only, "--workers", 2)
    assert_healthy(result, "small_cache", "speculation", known=UPSTREAM_FAULTS | OLDER_FAULTS)
    reference = result.report["reference"]
    assert reference["rollouts_replayed"]["mean_abs_diff"] < reference["rollouts"]["mean_abs_diff"]
    assert min(reference["routing_overlap_by_layer"].values()) > 0.95


@pytest.mark.extended
@pytest.mark.server("preemption")
def test_a_server_that_preempts(run, miniature):
    result = run("--url", miniature, "--model", "mini-qwen3", "--variant", "preemption", *ALL_BUT_LETHAL)
    assert_healthy(result, "routed_experts", "speculation")


@pytest.mark.extended
@pytest.mark.server("ngram")
def test_a_server_that_speculates(run, miniature):
    result = run("--url", miniature, "--model", "mini-qwen3", "--variant", "ngram")
    assert_healthy(
        result, "routed_experts", "small_cache", "sampling", "logit_bias", "min_p", "chosen_ids", "disruption"
    )


@pytest.mark.server("long")
@pytest.mark.parametrize("noise", [0, GPU_NOISE])
def test_rollouts_fill_a_context_of_8192_and_a_batch_of_256(run, servers, noise):
    with servers.under("long", noise) as url:
        result = run("--url", url, "--model", "mini-qwen3-long", "--profile", "deep")
    assert_healthy(result, *PLAIN_DENSE, "disruption", "chosen_ids", deep=True)
    assert result.report["depth"].items() >= {"longest_output": 8176, "largest_crowd": 256, "most_turns": 64}.items()
    assert not [note for note in result.report["notes"] if note.startswith("rollout.")]


@pytest.mark.extended
@pytest.mark.parametrize(("fault", "outcome"), [(None, "pass"), ("decoding_reads_a_wrong_block_late", "fail")])
def test_without_prompt_logprobs_long_outputs_are_rescored_at_a_sample_of_positions(run, servers, fault, outcome):
    def shows_lora(call):
        if call.path.startswith("/server_info"):
            call.forward()["vllm_config"]["lora_config"] = {"max_loras": 1}

    with servers.under("dense", fault=fault) as real, proxy(real, shows_lora, every_path=True) as url:
        result = run("--url", url, "--model", "mini-qwen3", "--only", "rollout.long-outputs")
    assert result.outcomes == {"rollout.long-outputs": outcome}, result.output
    assert "re-scored at a sample of their positions" in result.output
