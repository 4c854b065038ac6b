"""What an audit shows: the answer first, figures that can be checked by hand, and text that stays text."""

import json
import math
import re
from copy import deepcopy
from dataclasses import replace
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import numpy as np
import pytest
from audits import audit_of, in_this_process
from corpus import edits
from corpus.checkpoints import checkpoint
from corpus.store import recorded
from summaries import as_read
from test_views import HOSTILE, MARKUP, Page, in_order

from vllm_conformance.auditing.excerpts import WINDOW, excerpt
from vllm_conformance.auditing.figures import _by_rollout
from vllm_conformance.auditing.inspection import Audited
from vllm_conformance.auditing.metrics import Metrics
from vllm_conformance.auditing.options import AuditOptions
from vllm_conformance.auditing.token_gaps import TokenGaps
from vllm_conformance.commands.audit import audit_sources
from vllm_conformance.resources import SCHEMAS
from vllm_conformance.results.audit.advice import advice
from vllm_conformance.results.causes import CAUSES
from vllm_conformance.results.html import report_html
from vllm_conformance.results.junit import junit_xml
from vllm_conformance.results.markdown import report_markdown
from vllm_conformance.results.report import Finding
from vllm_conformance.results.terminal import last_screen, report_summary
from vllm_conformance.results.terminal.layout import Room
from vllm_conformance.results.text import for_a_log, printable
from vllm_conformance.rollout_files.reading import read_records
from vllm_conformance.rollout_files.rollout import Damage, Rollout
from vllm_conformance.servers.hub import ask_resident_worker

MODEL = "mini-qwen3"
LOG_COMMANDS = "\n::error::a ##[error]b ##vso[task.complete]c ##teamcity[buildProblem]"


def screen(report):
    return last_screen(report, Path("run"))


def heads(report):
    return [
        screen(report)[0],
        report_markdown(report).splitlines()[0].replace("`", ""),
        Page(re.search("<h1>.*</h1>", report_html(report))[0]).text,
        f"{report.verdict.upper()} {ElementTree.fromstring(junit_xml(report))[0][0][0].get('value')}",
    ]


def assert_answers(report, *words):
    for head in heads(report):
        assert in_order(head, *words), head
    document = json.loads(json.dumps(report.to_json(), allow_nan=False))
    jsonschema.validate(document, json.loads((SCHEMAS / "report.schema.json").read_bytes()))


@cache
def healthy():
    return audit_of(recorded(MODEL, "quiet"))


@cache
def faulty():
    """The engine's logprobs are shifted in two rollouts, and the trainer's in another."""
    lines = [each | {"id": f"r{nth}"} for nth, each in enumerate(recorded(MODEL, "plain", trainer=True))]
    lines[3], lines[9] = edits.shifted(1)(lines[3]), edits.shifted(1)(lines[9])
    lines[5] = edits.shifted(-1, "trainer_logprobs")(lines[5])
    return audit_of(lines)


def test_a_pass_says_that_all_is_rounding_and_fits_a_screen():
    gap = healthy().audit["gap"]
    assert_answers(healthy(), "PASS", "All is rounding in the 16 rollouts", f"{gap['engine']:.2g}", "bfloat16")
    assert len(screen(healthy())) <= 16
    assert in_order("\n".join(screen(healthy())), "all were compared", "raw_logprobs (assumed", "audit.trainer")


def test_an_audit_speaks_of_no_server():
    assert "Does not concern this audit: MoE routing" in report_summary(healthy(), Path("run"), Room())


def test_a_pass_above_rounding_says_what_it_cannot_tell_apart():
    assert_answers(report := audit_of(recorded(MODEL, "plain")), "PASS", "rounding and noise")
    assert in_order(screen(report)[2], "nearby checkpoint", "--model")


def test_a_pass_says_at_once_if_the_ends_were_not_compared(monkeypatch):
    monkeypatch.setattr("vllm_conformance.reference.swapping.longest_that_fits", lambda model: 40)
    assert_answers(audit_of(recorded(MODEL, "quiet")[:2]), "PASS", "memory was too small", "2 rollouts")


def test_a_trainer_that_replays_the_filters_is_not_shown_as_off():
    lines = [each | {"trainer_logprobs": each["logprobs"]} for each in recorded(MODEL, "processed-top-k")[:4]]
    report = audit_of(lines, logprobs_mode="processed_logprobs")
    assert (report.verdict, report.audit["gap"]["trainer"]) == ("pass", report.audit["gap"]["engine"])


def test_a_failure_says_who_is_off_why_and_in_how_many():
    assert_answers(faulty(), "FAIL", "engine is off in 2 of 16 rollouts", "shifted by one", "1 more finding (trainer)")
    for view in ("\n".join(screen(faulty())), Page(report_html(faulty())).text, as_read(report_markdown(faulty()))):
        assert in_order(view, "Cause", "shifted", "Evidence", "r3, r9", "Next", "Cause", "trainer", "r5", "Next")
        assert not re.search(
            r"\b(server|repl(y|ies)|curl|requests)\b", re.split("Not checked|Each is one", view)[0], re.I
        )
    messages = [each.get("message") for each in ElementTree.fromstring(junit_xml(faulty())).iter("failure")]
    assert in_order(" ".join(messages), "engine is off in 2 of 16", "in 1 of 16 rollouts the trainer is off")


def test_every_cause_has_advice_of_its_own():
    findings = [Finding(*[""] * 6, [], [], 1, cause=cause) for cause in (*CAUSES, None)]
    assert len(set(map(advice, findings))) == len(findings)


def test_with_several_checkpoints_it_says_which_each_part_fits():
    far = checkpoint(MODEL, "far")
    report = audit_of([*recorded(MODEL, "quiet")[:4], *recorded(MODEL, "far-then-own")[:2]], MODEL, far)
    shown = "\n".join(screen(report))
    assert in_order(
        shown, "Fits", f"4 rollouts: {MODEL}", "Fits", "2 rollouts", "positions", f"fit {far}", f"fit {MODEL}"
    )


def test_when_nothing_fits_it_says_so():
    report = audit_of(recorded(MODEL, "far")[:4], MODEL, checkpoint(MODEL, "step"))
    assert_answers(report, "FAIL", "4 of 4 rollouts", "nothing fits")


def test_it_says_what_replay_would_recover():
    lines = recorded("mini-qwen3-moe", "plain")[:4]
    report = audit_of([edits.rolled_routing(0)(lines[0]), *lines[1:]], "mini-qwen3-moe")
    assert_answers(report, "FAIL", "in 1 of 4 rollouts", "routed_experts")
    assert in_order("\n".join(screen(report)), "Routing:", "as saved would not help", "Routing:", "put right would")


def test_a_sample_is_called_one():
    report = deepcopy(healthy())
    report.audit["rollouts"]["read"], report.audit["tokens"]["read"] = 1600, 100 * report.audit["tokens"]["read"]
    assert_answers(report, "PASS", "random sample of 16 of the 1,600 rollouts")
    assert in_order("\n".join(screen(report)), "1,600 rollouts", "(1.00% of the tokens)", "1,584", "NOT compared")


def test_an_audit_that_compared_nothing_does_not_speak_of_rounding():
    lines = [each | {"loss_mask": [0] * len(each["token_ids"])} for each in recorded(MODEL, "quiet")[:2]]
    assert_answers(report := audit_of(lines), "INCOMPLETE", "not whole", "audit.logprobs could not be checked")
    assert "rounding" not in screen(report)[0]


def test_the_worst_rollouts_are_those_at_fault_with_their_own_tokens():
    worst, lines = faulty().audit["worst"], recorded(MODEL, "plain")
    assert {each["rollout"]: each["cause"] for each in worst} == {"r3": "shifted", "r9": "shifted", "r5": "trainer"}
    shown = next(each for each in worst if each["rollout"] == "r5")
    assert shown["token_ids"] == (lines[5]["prompt_token_ids"] + lines[5]["token_ids"])[shown["first"] :]
    assert shown["mean_gaps"]["trainer"] > 10 * shown["mean_gaps"]["engine"]
    classes = [found.get("class") for _, found in Page(report_html(faulty())).elements if "title" in found]
    assert len(classes) == 2 * sum(len(each["text"]) for each in worst)
    assert {"prompt", "gap0", "gap4"} <= set(classes)


def test_the_plots_single_out_the_rollouts_at_fault():
    points, bins = faulty().audit["gap_by_rollout"], faulty().audit["gap_by_position"]
    assert [each["number"] for each in points if each["at_fault"]] == [4, 6, 10]
    assert sum(each["tokens"] for each in bins["engine"]) == faulty().audit["tokens"]["compared"]
    assert in_order(Page(report_html(faulty())).sections["plots"], "by position", "at fault", "by rollout", "at fault")


def test_of_many_rollouts_few_are_plotted_and_the_one_at_fault_is_among_them():
    means = np.column_stack([np.random.default_rng(0).random(200_000), np.full(200_000, np.nan)])
    points = _by_rollout(means, np.arange(len(means)) == 77_777)
    assert len(points) <= 601
    assert [each["number"] for each in points if each["at_fault"]] == [77_778]
    assert max(each["engine"] for each in points) == round(means[:, 0].max(), 5)


@pytest.mark.parametrize(
    ("cause", "change", "seen"), [(None, None, 3000), ("x", 900, 900), ("finish-reason", None, 4999)]
)
def test_a_long_rollout_is_shown_around_its_fault_with_tool_tokens_marked(cause, change, seen):
    mask = np.arange(4900) % 10 > 0
    rollout, places = Rollout("f", 1, [1] * 100, [2] * 4900, np.full(4900, -1.0), loss_mask=mask), np.flatnonzero(mask)
    gaps = np.where(abs(places + 100 - 3000) < 5, 2.0, 0.01)
    finding = Finding(*[""] * 6, [], [], 1, cause=cause)
    shown = excerpt(rollout, TokenGaps(0, places + 100, gaps, gaps * np.nan, gaps, change), finding)
    assert shown["first"] <= seen < shown["first"] + WINDOW == shown["first"] + len(shown["token_ids"])
    assert [kind == "masked" for kind in shown["kinds"]] == [gap is None for gap in shown["gaps"]["engine"]]
    assert shown["kinds"].count("masked") == WINDOW // 10


def test_the_pieces_of_a_text_add_up_to_it():
    from tokenizers import Tokenizer

    folder, text = checkpoint(MODEL), "naïve 猫 🙂\n  <b>the end"
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    asked = {"revision": None, "trust_remote_code": False, "sequences": [[*ids, 2**40, -1]]}
    (pieces,) = ask_resident_worker("pieces", str(folder), **asked)["pieces"]
    assert (len(pieces), "".join(pieces)) == (len(ids) + 2, f"{text}<id {2**40}><id -1>")


def metrics_of(trainer):
    """d is 0.2 in one rollout, and -0.1 and 0 in the other. The rest is masked, or not finite."""
    first = Rollout("f", 1, [1], [2, 2], np.array([-1.0, 0]), None, np.array([True, False]), trainer=trainer)
    second = Rollout("f", 2, [1], [2, 2, 2], np.array([-2.0, -3, np.nan]), trainer=trainer)
    metrics = Metrics()
    for rollout, own in ((first, [-0.8, -9.0]), (second, [-2.1, -3.0, -1.0])):
        metrics.see([Audited(0, replace(rollout, trainer_logprobs=np.array(own)), None)])
    (found,) = metrics.conclude()
    assert (found["against"], found["tokens"], found["not_finite"]) == ("trainer", 3, 1)
    return {each["name"]: each for each in found["values"]}


def test_each_metric_follows_its_trainers_formula():
    e, found = math.exp, metrics_of(None)
    k3 = (e(0.2) - 1.2 + e(-0.1) - 0.9) / 3
    expected = {
        "train_rollout_logprob_abs_diff": (0.2 + 0.05) / 2,
        "training/rollout_probs_diff_mean": (e(-0.8) - e(-1) + e(-2) - e(-2.1)) / 3,
        "rollout_corr/kl": -0.1 / 3,
        **dict.fromkeys(["rollout_corr/k3_kl", "mismatch_kl", "gen_kl_error"], k3),
        "token_mult_prob_error": (e(0.2) + e(0.1) + 1) / 3,
        "policy_kl_error": (e(-0.2) - 0.8 + e(0.1) - 1.1) / 3,
        **dict.fromkeys(["policy/rollout_train_logprobs_abs_diff_mean", "sampling/sampling_logp_difference/mean"], 0.1),
        **dict.fromkeys(["policy/rollout_train_logprobs_abs_diff_max", "sampling/sampling_logp_difference/max"], 0.2),
    }
    assert {name: each["value"] for name, each in found.items()} == pytest.approx(expected, rel=1e-5)
    assert (found["gen_kl_error"]["over_limit"], found["mismatch_kl"]["over_limit"]) == (True, False)


@pytest.mark.parametrize(
    ("trainer", "names"),
    [
        ("vime", ["train_rollout_logprob_abs_diff"]),
        ("slime", ["train_rollout_logprob_abs_diff"]),
        ("prime-rl", ["mismatch_kl"]),
        ("NeMo-RL", ["token_mult_prob_error", "gen_kl_error", "policy_kl_error"]),
    ],
)
def test_a_trainers_file_gets_only_its_own_metrics(trainer, names):
    assert list(metrics_of(trainer)) == names


def test_the_metrics_say_whose_logprobs_they_compare():
    assert in_order("\n".join(screen(healthy())), "against transformers', since the trainer's", "mismatch_kl")
    assert in_order("\n".join(screen(faulty())), "against the trainer's,", "mismatch_kl", "OVER its limit 0.015")
    values = {each["formula"]: each["value"] for each in healthy().audit["metrics"][0]["values"]}
    assert values["mean |d|"] == pytest.approx(healthy().audit["gap"]["engine"], rel=1e-3)


def audit_named(words, out):
    """The words are a file's name, a rollout's id and text, and what is wrong with a line."""
    lines = recorded(MODEL, "quiet")[:3]
    rollouts = [replace(each, file=words, id=words) for each in read_records([edits.shifted(1)(lines[0]), *lines[1:]])]
    with in_this_process():
        source = (words, [*rollouts, Damage(words, 4, words)])
        report = audit_sources([source], AuditOptions([MODEL], out=out), print).report
    report.audit["worst"][0]["text"][0] = words + "."
    return report


def test_text_from_a_file_stays_text_in_every_view(tmp_path):
    words = "".join(HOSTILE) + LOG_COMMANDS
    report, plain = audit_named(words, tmp_path / "a"), audit_named("plain", tmp_path / "b")
    page = Page(report_html(report))
    assert page.shape == Page(report_html(plain)).shape
    assert all(printable(words) in page.sections[name] for name in ("verdict", "findings", "worst", "damaged"))

    lines = screen(report)
    assert len(lines) == len(screen(plain))
    assert all(line.isprintable() and not re.search(r"^\s*::|##\w*\[", line) for line in lines)

    assert printable(MARKUP).split()[0] in as_read(report_markdown(report))

    assert printable(words) in ElementTree.parse(tmp_path / "a" / "junit.xml").find(".//failure").text
    assert json.loads((tmp_path / "a" / "report.json").read_bytes())["findings"][0]["rollouts"] == [words]
    assert_answers(plain, "FAIL", "engine is off in 1 of 3", "not whole: 1 line is damaged and was not checked.")


def test_a_damaged_line_is_the_answer_when_nothing_else_is_wrong():
    report = replace(healthy(), problems=["2 lines are damaged and were not checked: a, line 1: cut; a, line 2: cut."])
    assert_answers(report, "INCOMPLETE", "not whole: 2 lines are damaged and were not checked;", "all is rounding")


def test_only_what_a_ci_log_would_obey_is_spelled_out():
    assert for_a_log("  ::error::x") == r"  \x3a:error::x"
    assert for_a_log("## a std::map[1]") == "## a std::map[1]"
