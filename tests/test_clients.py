"""Client contracts against real servers, and against the clients' real parsers."""

import copy
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from made_up import TARGET, exchange, target
from proxy import Raw, proxy
from runs import RELEASED_RUN, call
from uv import find_uv_bin

from vllm_conformance.contract.target import LogprobsMode
from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.clients.assess import assess, harmful_faults
from vllm_conformance.judging.clients.contract import (
    CALL_HEADER,
    Call,
    Contract,
    Reliance,
    resolve_clients,
    shipped,
    shipped_files,
)
from vllm_conformance.judging.clients.mode import assess_mode
from vllm_conformance.judging.clients.reading import misreadings
from vllm_conformance.judging.known_faults import faults
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.options import RunOptions
from vllm_conformance.resources import DATA_ROOT
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.report import EDITION, RELOAD, ClauseResult, ClientResult, Report
from vllm_conformance.runner.inputs import Inputs
from vllm_conformance.runner.suites import all_clauses
from vllm_conformance.servers.cache import cache_folder, cache_key
from vllm_conformance.wire.dialect import Dialect
from vllm_conformance.wire.exchange import read_exchanges
from vllm_conformance.wire.request import ROUTES

CLAUSE_IDS = [clause.id for clause in all_clauses()]
CONTRACTS = {contract.name: contract for contract in shipped()}
OWN_CALLS = ("--only", "finish.stop-id", "--workers", 0)
EXAMPLE = re.search(r"```yaml\n(.*?)```", (DATA_ROOT / "docs" / "own-clients.md").read_text(), re.DOTALL)[1]


@pytest.fixture
def naming(tmp_path):
    """Names shipped contracts without the clauses that they rely on, which would take most of the time."""

    def their_calls(name):
        kept = re.sub(r"^relies_on:\n( .*\n)*", "", shipped_files()[name].read_text(), flags=re.MULTILINE)
        (path := tmp_path / f"{name}.yaml").write_text(kept)
        return f"--client={path}"

    return lambda *names: list(map(their_calls, names))


def test_the_shipped_contracts_name_real_clauses_and_faults():
    assert len(resolve_clients(list(shipped_files()), CLAUSE_IDS)) == 6
    assert {fault for each in shipped() for reliance in each.relies_on for fault in reliance.unless} <= faults().keys()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("breaks: silent", "break: silent", "did you mean breaks"),
        ("logprobs.rescoring", "logprobs.rescore", "is no clause"),
        ("{type: number}", "{type: real}", "no JSON Schema"),
        ("token_ids: $prompt", "stream: [1]", "streamed"),
        ("path: /inference/v1/generate", "path: http://elsewhere/", "path"),
        ("    body:", "    headers: {Authorization: Bearer k}\n    body:", "VLLM_API_KEY"),
        ("token_ids: $prompt", "token_ids: 5", "list or a text"),
        ("calls:", "calls: [", "not valid YAML"),
    ],
)
def test_a_broken_contract_is_named_with_its_cause(tmp_path, old, new, cause):
    (tmp_path / "own.yaml").write_text(EXAMPLE.replace(old, new))
    with pytest.raises(ConformanceError, match=f"own.yaml.*{cause}"):
        resolve_clients([str(tmp_path / "own.yaml")], CLAUSE_IDS)


def test_keywords_may_have_any_letter_case(tmp_path):
    for name, text in {
        "clean": EXAMPLE,
        "loud": EXAMPLE.replace(": silent", ": Silent").replace(": token\n", ": TOKEN\n"),
    }.items():
        (tmp_path / name).write_text(text)
    assert resolve_clients([str(tmp_path / "clean")], CLAUSE_IDS) == resolve_clients(
        [str(tmp_path / "loud")], CLAUSE_IDS
    )


def test_an_unknown_client_is_refused_before_any_request(run):
    run("--vllm", "./no-such-environment", "--client", "primerl").assert_refused("prime-rl")
    assert "client.nemo-gym" in call("clauses").output


@pytest.mark.parametrize(
    ("paths", "unless", "harmful"),
    [(["/v1/chat/completions"], [], False), (["/inference/v1/generate"], [], True), (["/tokenize"], ["f"], False)],
)
def test_a_fault_harms_only_a_client_that_meets_it(paths, unless, harmful):
    clause = ClauseResult("a.b", "", "fail", faults={"f": paths})
    assert bool(harmful_faults(Reliance("a.b", "silent", "", unless=unless), clause, CONTRACTS["aiperf"])) == harmful


def test_wrong_weights_harm_a_client_that_never_calls_generate():
    clause = ClauseResult("weights.logprobs", "", "fail", faults={"f": ["/inference/v1/generate"]})
    assert harmful_faults(Reliance(clause.id, "silent", ""), clause, CONTRACTS["nemo-gym"]) == ["f"]


@pytest.mark.parametrize("name", sorted(CONTRACTS.keys() - {"aiperf"}))
def test_a_trainer_relies_on_its_updates_only_where_they_can_be_checked(name):
    updates = [each for each in CONTRACTS[name].relies_on if each.clause.startswith(("weights.", "adapters."))]
    assert {each.optional for each in updates} == {True}


@pytest.mark.live
@pytest.mark.extended
def test_stale_weights_break_a_trainer_only_in_a_run_that_pushes_some(run, servers, tmp_path):
    others = r"^  - \{clause: (?!weights\.|adapters\.).*\n"
    (vime := tmp_path / "vime.yaml").write_text(re.sub(others, "", shipped_files()["vime"].read_text(), flags=re.M))
    words = ("--client", vime, *OWN_CALLS, "--model", "mini-qwen3", "--reference", "off", "--disruptive")
    with servers.under("dense") as url:
        healthy = run("--url", url, *words, "--weights", "auto")
    with servers.under("dense", fault="reload_ignores_its_path") as url:
        plain, pushed = run("--url", url, *words), run("--url", url, *words, "--weights", "auto")
    assert (healthy.status, healthy.outcomes["weights.transfer"]) == (0, "pass"), healthy.output
    assert (plain.status, plain.outcomes["weights.reload"]) == (0, "not-applicable"), plain.output
    assert (pushed.status, pushed.outcomes["client.vime"]) == (1, "fail"), pushed.output
    assert [each["clause"] for each in pushed.report["clients"][0]["breaches"]] == ["weights.reload"]


@pytest.mark.live
def test_0_32_breaks_prime_rl_alone(run, miniature, naming, tmp_path):
    (own := tmp_path / "own.yaml").write_bytes(b"\xef\xbb\xbf" + EXAMPLE.replace("\n", "\r\n").encode())
    result = run("--url", miniature, *naming(*CONTRACTS), "--client", own, *OWN_CALLS)
    assert (result.status, result.having("fail")) == (1, {"client.prime-rl"}), result.output
    assert {each for each in result.having("pass") if "client" not in each} == {"finish.stop-id", "logprobs.rescoring"}
    assert len(result.having("pass")) == 8
    assert "`token` is missing" in result.output


@pytest.mark.live
def test_every_contract_can_fail(run, miniature, naming):
    def empties_the_choices(call):
        for choice in call.choices if CALL_HEADER in call.headers else ():
            choice.update(logprobs=None, token_ids=["1"])

    with proxy(miniature, empties_the_choices) as url:
        result = run("--url", url, *naming(*CONTRACTS), *OWN_CALLS)
    assert result.having("fail") >= {contract.clause_id for contract in shipped()}, result.output


@pytest.mark.live
def test_a_client_breaks_with_a_clause_that_it_relies_on(run, miniature):
    def cuts_at_16(call):
        call.params.setdefault("max_tokens", 16)

    with proxy(miniature, cuts_at_16) as url:
        result = run("--url", url, "--only", "client.aiperf", "--workers", 0)
    (breach,) = result.report["clients"][0]["breaches"]
    assert (result.outcomes["client.aiperf"], breach["clause"]) == ("fail", "finish.omitted-max-tokens")


@pytest.mark.live
def test_a_clause_that_a_client_needs_and_cannot_have_leaves_the_run_incomplete(run, miniature, tmp_path):
    (own := tmp_path / "own.yaml").write_text(EXAMPLE.replace("logprobs.rescoring", "routing.shape"))
    result = run("--url", miniature, "--client", own, "--only", "routing.choices,routing.shape", "--workers", 0)
    assert (result.status, result.outcomes["client.my-trainer"]) == (2, "not-run"), result.output


@pytest.mark.live
def test_a_refused_call_breaks_the_client(run, miniature, naming):
    with proxy(miniature, lambda call: Raw(400) if call.params.get("top_k") == -1 else None) as url:
        result = run("--url", url, *naming("vime", "trl"), *OWN_CALLS)
    assert (result.outcomes["client.vime"], result.outcomes["client.trl"]) == ("fail", "pass")


@pytest.mark.live
def test_a_server_that_cuts_every_output_breaks_every_client(run, miniature, naming):
    def cuts_at_1(call):
        call.params["max_tokens"] = 1

    with proxy(miniature, cuts_at_1) as url:
        result = run("--url", url, *naming("trl", "vime"), *OWN_CALLS)
    assert [each["breaches"][0]["observed"] for each in result.report["clients"]] == [
        "one has 1 tokens of 3",
        "one has 1 tokens of 4",
    ]
    assert all("finish.length" in [each.clause for each in contract.relies_on] for contract in shipped())


def test_an_output_that_fills_the_context_is_not_cut_short(tmp_path):
    call = Call("/inference/v1/generate", {"token_ids": [7], "sampling_params": {"max_tokens": 9}})
    sent = replace(exchange({"max_tokens": 9}, [{"token_ids": [5] * 3}]), headers={CALL_HEADER: call.mark})
    (folder := RunFolder(tmp_path)).exchanges.mkdir()
    (folder.exchanges / "main.jsonl").write_text(json.dumps(vars(sent)) + "\n")
    for context, status in [(4, "works"), (5, "broken")]:
        (result,) = assess([Contract("own", "1", [call])], ["own"], folder, Report({}), target(context_length=context))
        assert result.status == status


@pytest.mark.parametrize(
    ("reasons", "count", "status"),
    [
        (["length"], 1, "broken"),
        (["length"], 8, "works"),
        (["length"], None, "works"),
        (["stop"], 1, "works"),
        (["length", "stop"], 9, "works"),
        (["length", "length"], 9, "broken"),
    ],
)
def test_the_usage_shows_a_cut_output_that_has_no_ids(tmp_path, reasons, count, status):
    call = Call("/v1/completions", {"prompt": "Hello", "max_tokens": 8, "n": len(reasons)})
    choices = [{"index": nth, "text": "a", "finish_reason": each, "logprobs": None} for nth, each in enumerate(reasons)]
    usage = {"prompt_tokens": 1, "completion_tokens": count, "total_tokens": 1 + (count or 0)}
    reply = {"id": "x", "object": "text_completion", "created": 1, "model": "m", "choices": choices, "usage": usage}
    sent = vars(exchange({}, [])) | {"path": call.path, "request": call.body, "response": json.dumps(reply)}
    (folder := RunFolder(tmp_path)).exchanges.mkdir()
    (folder.exchanges / "main.jsonl").write_text(json.dumps(sent | {"headers": {CALL_HEADER: call.mark}}) + "\n")
    assert assess([Contract("own", "1", [call])], ["own"], folder, Report({}), TARGET)[0].status == status


def test_a_named_client_selects_what_it_relies_on():
    relied_on = {each.clause for each in CONTRACTS["trl"].relies_on}
    assert set(Inputs.read(RunOptions(only=["finish.stop"], clients=["trl"])).only) == {"finish.stop", *relied_on}
    assert Inputs.read(RunOptions(clients=["trl"])).only == []


@pytest.mark.live
def test_a_client_that_works_does_not_stand_in_for_what_only_names(run, miniature, tmp_path):
    (own := tmp_path / "own.yaml").write_text(EXAMPLE.replace("logprobs.rescoring", "finish.stop-id"))
    result = run("--url", miniature, "--client", own, "--only", "routing.choices", "--workers", 0)
    assert (result.status, result.having("pass")) == (2, {"client.my-trainer", "finish.stop-id"}), result.output
    assert "No clause that was asked for was checked" in (result.folder / "junit.xml").read_text()


def assessed(contract, clauses=(), edition=EDITION, kept=(), **changes):
    report = Report({}, clauses=list(clauses), edition=edition)
    run = StoredRun.open(RELEASED_RUN)
    return assess([contract], [contract.name], run.folder, report, replace(run.target, **changes), kept)[0]


@pytest.mark.parametrize(("edition", "status"), [(1, "works"), (EDITION, "unchecked")])
def test_a_clause_that_was_not_selected_is_a_gap_except_in_an_older_run(edition, status):
    contract = Contract("own", "1", [], [Reliance("finish.length", "silent", "", optional=True)])
    assert assessed(contract, edition=edition).status == status


def test_a_reload_that_was_withheld_leaves_its_client_unchecked():
    withheld = ClauseResult(RELOAD, "", "not-applicable", "give --only")
    result = assessed(Contract("own", "1", [], [Reliance(RELOAD, "silent", "")]), [withheld])
    assert (result.status, result.unchecked) == ("unchecked", [f"{RELOAD}: give --only"])


def expecting_processed(path="/inference/v1/generate", **params):
    body = {"token_ids": [1], "sampling_params": params} if "generate" in path else params
    return Contract("own", "1", [Call(path, body)], logprobs_mode="processed_logprobs")


@pytest.mark.parametrize("path", [*ROUTES, "/v1/responses"])
@pytest.mark.parametrize(
    ("params", "broken"),
    [
        ({}, False),
        ({"temperature": 1, "top_p": 1.0, "top_k": -1, "min_p": 0, "repetition_penalty": 1.0}, False),
        ({"temperature": None, "top_k": 0, "logit_bias": {}, "presence_penalty": 0.0}, False),
        *(({name: 0.5}, True) for name in ("temperature", "top_p", "min_p", "frequency_penalty", "repetition_penalty")),
        ({"temperature": 0}, True),
        ({"top_k": 20}, True),
        ({"allowed_token_ids": [5]}, True),
        ({"min_tokens": 1}, True),
        ({"min_tokens": 0, "response_format": {"type": "json_object"}}, False),
        ({"structured_outputs": {"json_object": True}}, False),
    ],
)
def test_another_logprobs_mode_breaks_a_client_whose_calls_would_show_it(path, params, broken):
    result = ClientResult("own", "1", True)
    assert assess_mode(expecting_processed(path, **params), TARGET, result, binding=True)
    (said,) = result.breaches if broken else result.notes
    assert "Start vLLM with --logprobs-mode processed_logprobs" in str(said)
    assert len(result.breaches) == broken


def test_the_mode_is_no_breach_where_it_fits_or_the_client_was_stored_before_the_rule():
    contract = expecting_processed(temperature=0.7)
    assert assessed(contract).breaches
    assert not assessed(contract, mode=LogprobsMode(processed=True)).breaches
    assert not assessed(contract, kept=["own"]).breaches
    assert not assess_mode(contract, target(mode_detected=False), ClientResult("own", "1", True), binding=True)


def verdicts(name, nth, folder, edits, package):
    """The contract's and the real parser's, on the server's reply to that call and on each edit of it."""
    sent = CONTRACTS[name].calls[nth]
    recorded = next(each for each in read_exchanges(folder / "exchanges") if each.headers.get(CALL_HEADER) == sent.mark)
    documents = [json.loads(recorded.response)]
    for edit in edits:
        documents.append(copy.deepcopy(documents[0]))
        edit(documents[-1]["choices"][0]["logprobs"])
    replies = [Dialect().read(replace(recorded, response=json.dumps(each))) for each in documents]
    raising = [read for read in sent.reads if read.breaks == "raises"]
    ours = [not any(any(misreadings(read, reply)) for read in raising) for reply in replies]
    client = cache_folder("client-parsers") / cache_key(package, sys.version)
    install = [find_uv_bin(), "pip", "install", "-q", "--python", sys.executable, "--target", client]
    subprocess.run([*install, *package], check=True)
    parser = [sys.executable, Path(__file__).with_name("client_parsers.py"), name.replace("-", "_")]
    environment = os.environ | {"PYTHONPATH": str(client)}
    return ours, json.loads(subprocess.check_output(parser, input=json.dumps(documents), text=True, env=environment))


@pytest.mark.live
@pytest.mark.parametrize(
    "takes", [pytest.param(True, marks=pytest.mark.server("moe"), id="0.30"), pytest.param(False, id="0.32")]
)
def test_prime_rls_parser_agrees_on_both_sides_of_0_32(run, miniature, naming, takes):
    edits = [
        lambda logprobs: logprobs["content"].pop(),
        lambda logprobs: logprobs["content"][0].update(logprob=-9999.0),
        lambda logprobs: logprobs["content"][0].update(token="token_id:99999"),
    ]
    result = run("--url", miniature, *naming("prime-rl"), *OWN_CALLS)
    ours, theirs = verdicts("prime-rl", 0, result.folder, edits, ["renderers==0.1.12", "httpx"])
    assert ours == theirs == [takes, False, False, False]
    assert result.status == (0 if takes else 1)


@pytest.mark.live
def test_trls_parser_agrees(run, miniature, naming):
    edits = [
        lambda logprobs: logprobs["token_logprobs"].pop(),
        lambda logprobs: logprobs.update(tokens=[" the"] * len(logprobs["tokens"])),
        lambda logprobs: logprobs.pop("text_offset"),
    ]
    result = run("--url", miniature, *naming("trl"), *OWN_CALLS)
    ours, theirs = verdicts("trl", 0, result.folder, edits, ["--no-deps", "trl==1.20.0"])
    assert ours == theirs == [True, False, False, True]
