"""The one sentence, the next steps and the faults of made-up reports, which claim nothing about vLLM."""

import json
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from made_up import TARGET
from runs import RELEASED_RUN

from vllm_conformance import cli
from vllm_conformance.commands.matrix import on_ray
from vllm_conformance.judging.clients.assess import _refusal
from vllm_conformance.judging.clients.contract import Call, Contract
from vllm_conformance.judging.clients.mode import assess_mode
from vllm_conformance.judging.field_changes import tie_to_clients
from vllm_conformance.judging.tally import Tally
from vllm_conformance.judging.waivers import apply_waivers
from vllm_conformance.options import RunOptions
from vllm_conformance.results.answer import answer_of, answer_of_matrix
from vllm_conformance.results.answer.kinship import RELATED
from vllm_conformance.results.cells import NO_BASELINE, Cell
from vllm_conformance.results.changes import Change, Changes
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.report import (
    AS_IN_THE_BASELINE,
    LOST_SERVER,
    Breach,
    ClauseResult,
    ClientResult,
    Finding,
    KnownFault,
    Report,
    Waiver,
)
from vllm_conformance.runner.suites import all_clauses

TOKEN = "choices[].logprobs.content[].token"
NO_TOKEN = Breach(f"generate: {TOKEN} is there", "-", "raises", "KeyError", because="`token` is missing", field=TOKEN)
CUT = KnownFault("cut", "ids are cut off", "<0.33", None, "Ask for one more.", "0.33", "silent", "0.33 is free of it.")


def found(clause, harm="silent", seen=range(10), **more):
    ids = [str(each) for each in seen]
    return Finding(
        clause, "", f"{clause}'s subject", "1", "2", "", [], ids, 100, harm=harm, effect=f"{clause} is off", **more
    )


def report_of(*findings, breaches=(), settings=(), **more):
    clauses = [ClauseResult("shape.schema", "", "pass")]
    clauses += [ClauseResult(each.clause, "", each.outcome, faults={each.key: []}) for each in findings]
    clients = [ClientResult("my-grpo", "1", True, "broken", breaches=list(breaches))] * bool(breaches)
    clauses += [ClauseResult("client.my-grpo", "", "fail", faults={b.assumption: [] for b in breaches})] * bool(
        breaches
    )
    given = {"model": {"name": "m", "source": "m"}, "started": "2026-12-31T02:00:00+00:00"} | dict(settings)
    return Report(given, server={"url": "-"}, clauses=clauses, findings=list(findings), clients=clients, **more)


def test_an_upgrade_names_the_client_and_the_renamed_field():
    client = ClientResult("my-grpo", "1", True, "broken", breaches=[NO_TOKEN])
    place = "generate reply: choices[].logprobs.content[]."
    changed = {"bytes": "removed", "token": "removed", "rank": "added (integer)", "token_id": "added (integer)"}
    fields = tie_to_clients([Change(place + name, how) for name, how in changed.items()], [client])
    assert [each.what.removeprefix(place) for each in fields if each.matters] == ["token", "token_id"]

    changes = Changes("vLLM 0.30.0", "vLLM 0.32.0", [Change("my-grpo", "-", fault=NO_TOKEN.assumption)])
    answer = answer_of(report_of(breaches=client.breaches, settings={"upgrade": True}, changes=changes))
    assert answer.sentence == "Do not upgrade: my-grpo would crash, because `token` became `token_id` in logprobs."
    assert answer.next_steps[0] == "Stay on vLLM 0.30.0 for now."
    assert "read `token_id`" in answer.next_steps[1]


def test_an_unrelated_new_field_is_not_taken_for_a_new_name():
    client = ClientResult("my-grpo", "1", True, "broken", breaches=[NO_TOKEN])
    fields = [Change(f"generate reply: {TOKEN}", "removed"), Change("generate reply: choices[].token_id", "added (x)")]
    assert [each.matters for each in tie_to_clients(fields, [client])] == [True, False]
    assert client.breaches == [NO_TOKEN]


@pytest.mark.parametrize(
    ("harms", "start"),
    [
        (["cosmetic", "loud", "silent"], "Do not train on this server: c.silent is off; there are 2 more faults."),
        (["cosmetic", "loud"], "Do not rely on this server: b.loud is off; there is 1 more cosmetic fault."),
        (["cosmetic"], "This server fails, but only cosmetically: a.cosmetic is off."),
        (["cosmetic", None], "Do not rely on this server: b.None is off;"),
    ],
)
def test_the_gravest_fault_makes_the_sentence(harms, start):
    answer = answer_of(
        report_of(*(found(f"{family}.{harm}", harm) for family, harm in zip("abc", harms, strict=False)))
    )
    assert (answer.verdict, [each.harm for each in answer.faults]) == ("fail", harms[::-1])
    assert answer.sentence.startswith(start)


def test_one_fault_is_told_once_with_its_clauses_and_clients():
    late = found("reference.sampled", seen=range(80), cause="shifted", likely_cause="they are late (1.5 to 0.02)")
    signs = [found("logprobs.greedy"), found("sampling.top-k", seen=[200]), found("logprobs.rescoring", seen=range(5))]
    apart = [found("shape.usage", "cosmetic"), found("logprobs.range", seen=range(300, 310))]
    breach = Breach("logprobs.rescoring holds", "-", "silent", "its ratios are wrong", "logprobs.rescoring")
    answer = answer_of(report_of(*signs, *apart, late, breaches=[breach]))
    assert [set(each.clauses) for each in answer.faults] == [
        {"reference.sampled", "logprobs.greedy", "sampling.top-k", "logprobs.rescoring", "client.my-grpo"},
        {"logprobs.range"},
        {"shape.usage"},
    ]
    assert "my-grpo would silently get wrong data, because reference.sampled is off" in answer.sentence
    assert "they are late" in answer.sentence


def test_wrong_logprobs_explain_only_what_is_judged_by_them():
    late = found("reference.sampled", seen=range(90), cause="shifted")
    apart = [found(name) for name in ("sampling.seed-repeats", "logprobs.precision", "isolation.own-tokens")]
    assert [len(each.clauses) for each in answer_of(report_of(late, *apart)).faults] == [1, 1, 1, 1]
    assert set(RELATED) <= {each.id for each in all_clauses()}


def test_one_error_in_several_scenarios_is_one_fault_and_two_errors_are_two():
    def refused(clause, seen, observed):
        return replace(found(clause, "loud", seen), subject="answer", observed=observed)

    findings = [
        refused("a.b", [1], "HTTP 500: x 1"),
        refused("c.d", [2], "HTTP 500: x 2"),
        refused("e.f", [3], "HTTP 400"),
    ]
    assert [each.clauses for each in answer_of(report_of(*findings)).faults] == [["a.b", "c.d"], ["e.f"]]


def test_other_weights_do_not_explain_a_wrong_sampler():
    weights = found("reference.sampled", seen=range(90), cause="other-weights")
    answer = answer_of(report_of(weights, found("reference.prompt"), found("sampling.top-k")))
    assert [each.clauses for each in answer.faults] == [["reference.sampled", "reference.prompt"], ["sampling.top-k"]]


def test_a_known_fault_counts_once_it_breaks_a_named_client():
    known = found("logprobs.chosen-ids", known_fault=CUT)
    assert answer_of(report_of(known)).sentence == "This server passes 1 check; 1 known fault of vLLM remains."
    breach = Breach("logprobs.chosen-ids holds", "-", "raises", "IndexError", known.clause, CUT.title)
    answer = answer_of(report_of(known, breaches=[breach]))
    assert answer.sentence == "Do not train on this server: my-grpo would crash, because ids are cut off."
    assert answer.next_steps == ["Ask for one more. 0.33 is free of it."]


def test_a_known_fault_counts_if_an_upgrade_brings_it():
    changes = Changes("a", "b", regressed=[Change("logprobs.chosen-ids", "pass -> known; ", fault="cut")])
    report = report_of(found("logprobs.chosen-ids", known_fault=CUT), settings={"upgrade": True}, changes=changes)
    assert answer_of(report).sentence == "Do not upgrade: ids are cut off."


def test_a_client_that_the_baseline_excuses_stays_in_the_sentence_with_its_age():
    report = report_of(breaches=[NO_TOKEN], changes=Changes("a", "a"))
    report.clauses[-1].excused = AS_IN_THE_BASELINE
    report.clauses[-1].first_seen = {NO_TOKEN.assumption: "2026-12-29T02:00:00+00:00"}
    answer = answer_of(report)
    assert (answer.verdict, answer.sentence) == (
        "pass",
        "Nothing got worse, but my-grpo would still crash, because `token` is missing "
        "(first seen on 2026-12-29, 2 days ago).",
    )
    cells = [
        Cell("v", "m", None, "a", "pass", "This server passes."),
        Cell("v", "n", None, "b", "pass", answer.sentence),
    ]
    assert "my-grpo would still crash" in answer_of_matrix(cells).sentence


def test_the_new_fault_leads_though_an_older_one_in_its_clause_is_graver():
    old = replace(NO_TOKEN, assumption="old", breaks="silent", because="it was so before")
    changes = Changes("a", "a", [Change("my-grpo", "-", fault=NO_TOKEN.assumption)])
    report = report_of(breaches=[old, NO_TOKEN], changes=changes)
    report.clauses[-1].first_seen = {"old": "2026-12-30T02:00:00+00:00"}
    answer = answer_of(report)
    assert answer.sentence == "This run is worse than its baseline: my-grpo would crash, because `token` is missing."
    assert [each.standing for each in answer.faults] == ["counts", "excused"]


def test_a_sign_off_tells_waived_faults_from_the_rest():
    waivers = [Waiver("accepted", "2999-01-01", fault="cut")]
    report = report_of(known := found("logprobs.chosen-ids", known_fault=CUT), strict=True, waivers=waivers)
    apply_waivers(report)
    assert answer_of(report).sentence == "You can sign off: this server passes 1 check; 1 waived fault remains."
    report = report_of(known, found("finish.length"), strict=True, waivers=waivers)
    apply_waivers(report)
    assert answer_of(report).sentence == "Do not sign off yet: finish.length is off."


@pytest.mark.parametrize(
    ("report", "words"),
    [
        (report_of(problems=["The server died. Its log is x."]), "the run is incomplete: the server died."),
        (report_of(found("a.b"), problems=["The disk is full."]), "also, the run is incomplete: the disk is full."),
        (replace(report_of(), clauses=[ClauseResult("a.b", "", "not-run", "why")]), "a.b could not be checked."),
        (replace(report_of(), clauses=[ClauseResult("a.b", "", "not-applicable", "why")]), "none of the clauses"),
        (report_of(settings={"model": None}), "however, the weights, EOS ids and chat template were not checked."),
        (report_of(settings={"only": ["shape"]}), "--only"),
        (report_of(changes=Changes("a", "b", lost=[Change("a.b", "not-applicable: why")])), "a.b can no longer be"),
        (report_of(changes=Changes("a", "b", regressed=[Change("logprobs", "0.4 off")])), "logprobs got worse"),
        (report_of(changes=Changes("a", "b", problems=["The first run is not whole."])), "first run is not whole"),
    ],
)
def test_what_qualifies_a_verdict_is_in_its_sentence(report, words):
    assert words in answer_of(report).sentence


def test_a_pass_advises_on_the_logprobs_mode_that_a_named_client_expects():
    client, contract = (
        ClientResult("own", "1", True),
        Contract("own", "1", calls=[], logprobs_mode="processed_logprobs"),
    )
    assess_mode(contract, TARGET, client, binding=True)
    answer = answer_of(replace(report_of(), clients=[client]))
    assert (answer.verdict, len(answer.next_steps)) == ("pass", 1)
    assert "--logprobs-mode processed_logprobs" in answer.next_steps[0]


def test_the_command_to_paste_keeps_a_users_words_apart():
    settings = {"folder": "my runs/$(x)", "url": "http://h:1", "suites": ["a b.py"]}
    step = answer_of(report_of(found("finish.length"), settings=settings)).next_steps[-1]
    assert shlex.split(step.split("`")[1]) == [
        *("vllm-conformance", "replay", "my runs/$(x)", "finish.length", "--url", "http://h:1", "--suite", "a b.py")
    ]


def test_a_matrix_answers_with_its_worst_run():
    outcomes = {"a": "pass", "b": "not-run", "c": "fail"}
    cells = [Cell("0.35.0", name, None, name, outcome, f"About {name}.") for name, outcome in outcomes.items()]
    assert answer_of_matrix(cells).sentence == "1 of 3 runs fails, namely 0.35.0 c: About c."
    assert answer_of_matrix(cells[:2]).sentence == "1 of 2 runs has no answer, namely 0.35.0 b: About b."


def test_a_run_of_the_first_release_has_an_answer_and_report_json_carries_it(tmp_path):
    RunFolder(tmp_path).save(report := RunFolder(RELEASED_RUN).load())
    assert json.loads((tmp_path / "report.json").read_bytes())["answer"] == answer_of(report).sentence
    assert "1 known fault" in answer_of(report).sentence


@pytest.mark.parametrize(
    ("settings", "changed", "sentence"),
    [
        ({}, {}, "You can upgrade from a to b: nothing got worse."),
        ({"only": ["shape"]}, {}, "Nothing got worse from a to b in what --only chose."),
        ({"deselected": ["a.b"]}, {}, "Nothing got worse from a to b in what pytest chose."),
        ({}, {"waived": [Change("a.b", "-")]}, "You can upgrade from a to b: nothing got worse except what is waived."),
        (
            {},
            {"other_clients": [Change("prime-rl (559b447)", "-")]},
            "You can upgrade from a to b: nothing got worse; however, prime-rl would now break, which counts only with "
            "--client.",
        ),
    ],
)
def test_an_upgrade_is_cleared_only_as_far_as_it_was_shown(settings, changed, sentence):
    report = report_of(settings={"upgrade": True} | settings, changes=Changes("a", "b", **changed))
    assert answer_of(report).sentence == sentence


def test_a_run_that_pytest_narrowed_is_no_sign_off():
    report = report_of(settings={"deselected": ["a.b"]}, strict=True)
    assert answer_of(report).sentence == "This server passes 1 check out of those that pytest chose."


def test_a_waived_client_that_breaks_only_now_did_not_break_before():
    changes = Changes("a", "b", waived=[Change("my-grpo", "-", fault=NO_TOKEN.assumption)])
    report = report_of(
        breaches=[NO_TOKEN], changes=changes, waivers=[Waiver("-", "2999-01-01", None, "client.my-grpo")]
    )
    apply_waivers(report)
    assert answer_of(report).sentence.startswith("Nothing got worse except what is waived, but my-grpo would crash,")


def test_a_strict_upgrade_does_not_blame_the_new_release_for_an_old_fault():
    old, changes = found("logprobs.chosen-ids", known_fault=CUT), Changes("a", "b")
    report = report_of(old, found("finish.length", "loud"), settings={"upgrade": True}, strict=True, changes=changes)
    report.clauses[1].first_seen = {"cut": "2026-12-31T01:00:00+00:00"}
    assert answer_of(report).sentence.startswith("Do not sign off yet: ids are cut off;")
    changes.regressed.append(Change("finish.length", "pass -> fail; ", fault="finish.length's subject"))
    assert answer_of(report).sentence.startswith("Do not upgrade: finish.length is off;")


def test_harm_is_not_called_only_cosmetic_while_something_is_unchecked():
    report = report_of(found("shape.usage", "cosmetic"))
    report.clauses.append(ClauseResult("reference.prompt", "", "not-run", "it ran out of memory"))
    assert answer_of(report).sentence == (
        "Do not rely on this server: shape.usage is off; also, the run is incomplete: reference.prompt could not be "
        "checked."
    )


def test_a_replay_does_not_take_any_fault_for_the_stored_one():
    report = report_of(found("shape.accepted"), settings={"replay": "run", "only": ["shape.usage"]}, strict=True)
    assert answer_of(report).sentence == "The replayed requests show a fault on this server: shape.accepted is off."


REFUSED = Breach("it answers", "HTTP 500", "raises", "-", because="its request gets HTTP 500", like="shape.accepted")


def test_a_lost_server_does_not_swallow_a_broken_client():
    loss = replace(found("shape.accepted"), subject=LOST_SERVER)
    answer = answer_of(report_of(loss, breaches=[REFUSED], problems=["The server died."]))
    assert "my-grpo would crash, because its request gets HTTP 500;" in answer.sentence


def test_a_client_that_breaks_now_is_not_blamed_on_an_old_fault_of_the_same_kind():
    changes = Changes("a", "a", [Change("my-grpo", "-", fault=REFUSED.assumption)])
    report = report_of(found("shape.accepted"), breaches=[REFUSED], changes=changes)
    report.clauses[1].excused = AS_IN_THE_BASELINE
    answer = answer_of(report)
    assert answer.sentence.endswith("my-grpo would crash, because its request gets HTTP 500.")
    assert [each.standing for each in answer.faults] == ["counts", "excused"]


def test_a_waiver_is_not_offered_for_a_known_fault_that_breaks_a_client():
    known = found("logprobs.chosen-ids", known_fault=CUT)
    breach = Breach("logprobs.chosen-ids holds", "-", "raises", "IndexError", known.clause, CUT.title)
    for breaches in ([], [breach]):
        steps = answer_of(report_of(known, breaches=breaches, strict=True, settings={"folder": "run"})).next_steps
        assert ("--waivers" in steps[-1]) == (not breaches)


@pytest.mark.parametrize(
    "given",
    [
        {"url": "http://h:1", "disruptive": True, "weights": ["auto", "/a b"], "max_kl": 0.001},
        {"url": "http://h:1", "render_url": "http://h:2", "worker_urls": ["http://h:3", "http://h:4"]},
        {"vllm": "0.32.0", "models": Path("ours.yaml"), "reference": "cpu", "reference_dtype": "float32"},
        {},
    ],
)
def test_the_command_to_paste_has_the_options_that_the_fault_may_need(given):
    options = RunOptions(**given)
    settings = json.loads(json.dumps(Tally(options, folder=Path("run")).report([]).settings))
    words = shlex.split(answer_of(report_of(found("a.b"), settings=settings)).next_steps[-1].split("`")[1])
    arguments = cli._parser().parse_args(words[1:])
    arguments.server_flags = []
    expected = options if given else replace(options, vllm=sys.prefix)
    assert replace(cli._options(arguments), seed=0) == expected


def test_a_matrix_that_passes_keeps_a_reservation():
    reason = answer_of(report_of(settings={"model": None})).sentence
    cells = [Cell("v", "m", None, "a", "pass", ""), Cell("v", "n", None, "b", "pass", reason)]
    assert answer_of_matrix(cells).sentence == f"All 2 runs pass, though not cleanly in v n: {reason}"
    assert answer_of_matrix(cells[:1]).sentence == "v m: It passes."


def test_a_matrix_does_not_advise_resuming_a_run_that_only_lacks_a_baseline():
    (step,) = answer_of_matrix([Cell("v", "m", None, "a", "incomplete", f"{NO_BASELINE} It passes.")]).next_steps
    assert "the next --baseline" in step


def test_a_known_fault_counts_if_it_keeps_a_waived_clause_from_being_excused():
    own = found("finish.length")
    report = report_of(own, settings={"folder": "run"}, waivers=[Waiver("-", "2999-01-01", None, own.clause, own.key)])
    report.findings.append(replace(own, subject="another", known_fault=CUT))
    report.clauses[1].faults["cut"] = []
    apply_waivers(report)
    answer = answer_of(report)
    assert (answer.verdict, answer.sentence) == ("fail", "Do not train on this server: ids are cut off.")
    assert "`fault: cut`" in answer.next_steps[-1]


def test_a_cell_from_ray_is_replayed_from_this_machines_files(tmp_path):
    on_the_node = {"folder": "/node/cell", "vllm": "0.32.0", "replay_options": ["--models", "/node/models"]}
    changes = Changes("a", "a", regressed=[Change("a.b", "pass -> fail; ", fault="a.b's subject")])
    (there := RunFolder(tmp_path / "node")).write_json(there.surface, {})
    there.publish(report_of(found("a.b"), settings=on_the_node, changes=changes))
    options = RunOptions(vllm="0.32.0", out=tmp_path / "cell", models=Path("ours.yaml"))
    on_ray._bring_back(on_ray._pack({"cell": there.path}), "/node", options)
    stored = json.loads((options.out / "report.json").read_bytes())
    assert stored["next_steps"] == stored["changes"]["next_steps"]
    assert stored["next_steps"][-1].endswith(f"replay {options.out} a.b --vllm 0.32.0 --models ours.yaml`")


@pytest.mark.parametrize(("path", "like"), [("/v1/completions", "shape.accepted"), ("/tokenize", None)])
def test_only_a_refusal_on_a_generating_route_is_a_sign_of_the_suites_own(path, like):
    reply = SimpleNamespace(exchange=SimpleNamespace(status=500), answer="HTTP 500")
    assert _refusal(Call(path), reply, TARGET).like == like
