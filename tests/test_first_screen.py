"""The page, summary.md and JUnit begin with the same answer, and tell each fault once."""

import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from summaries import as_read
from test_views import Page, in_order

from vllm_conformance.results.answer import answer_of, answer_of_changes, answer_of_matrix
from vllm_conformance.results.cells import Cell
from vllm_conformance.results.changes import Change, Changes
from vllm_conformance.results.figures import LABELS
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.html import changes_html, matrix_html, report_html
from vllm_conformance.results.junit import junit_xml, matrix_junit_xml
from vllm_conformance.results.markdown import changes_markdown, matrix_markdown, report_markdown
from vllm_conformance.results.report import ClauseResult, ClientResult, Evidence, Finding, Report

HOLDS = ClauseResult("shape.schema", "", "pass")


def finding(clause, harm, effect, also=()):
    shown = Evidence(clause, "/generate", {}, 200, f"curl {clause}")
    return Finding(
        clause, "", effect, "1", "2", "", [shown], [clause], 9, None, None, None, list(also), harm=harm, effect=effect
    )


def failing():
    found = [
        finding("shape.usage", "cosmetic", "the usage is miscounted"),
        finding("finish.eos", "silent", "`token_ids` lacks a token", ["finish.stop"]),
    ]
    clauses = [ClauseResult(name, "", "fail") for name in ("shape.usage", "finish.stop", "finish.eos")]
    return Report({}, clauses=[HOLDS, *clauses], findings=found)


def incomplete():
    return Report({}, clauses=[HOLDS, ClauseResult("a.b", "", "not-run", "it was too late")], problems=["It died."])


def stored():
    return RunFolder(next((Path(__file__).parent / "stored_runs/format-1").rglob("report.json")).parent).load()


def heads(html, summary):
    page = Page(re.search("<h1>.*</h1>", html)[0]).text
    return {page.replace(" ", ": ", 1), as_read(summary).splitlines()[0]}


def said(answer):
    return f"{answer.verdict.upper()}: {answer.sentence}"


def first_red(xml):
    root = ElementTree.fromstring(xml)
    return [*root.iter("failure"), *root.iter("error")][0]


def at_once(html):
    """What the page shows before anything is opened."""
    flat = "(?:(?!<details).)*?"
    innermost = re.compile(f"<details(?![^>]* open)[^>]*>({flat})</summary>{flat}</details>", re.DOTALL)
    while innermost.search(html):
        html = innermost.sub(r"\1", html)
    return Page(html.partition("<body>")[2]).text


BOTH_VIEWS = pytest.mark.parametrize(
    "view",
    [
        lambda report: at_once(report_html(report)),
        lambda report: re.sub("(?s)(?<=</summary>).*?</details>", "", as_read(report_markdown(report))),
    ],
    ids=["page", "summary"],
)


@pytest.mark.parametrize("made", [failing, incomplete, stored, lambda: Report({}, clauses=[HOLDS])])
def test_every_view_of_a_run_begins_with_the_same_words(made):
    answer, xml = answer_of(report := made()), junit_xml(report)
    assert heads(report_html(report), report_markdown(report)) == {said(answer).replace("`", "")}
    assert ElementTree.fromstring(xml).find(".//property[@name='answer']").get("value") == answer.sentence
    assert ElementTree.fromstring(xml).findtext(".//system-out").startswith(said(answer))
    if report.verdict != "pass":
        assert first_red(xml).get("message").startswith(said(answer))
    steps = [each.replace("`", "") for each in answer.next_steps]
    assert in_order(Page(report_html(report)).sections["verdict"], *steps)
    assert in_order(as_read(report_markdown(report)).partition("What was measured")[0], *steps)


def test_so_does_every_view_of_a_diff_and_of_a_matrix(tmp_path):
    changes = Changes("a", "b", regressed=[Change("x", "y")], answer="Do not use `b`.", next_steps=["Keep a."])
    changes.notes = ["Logprobs were not compared: there are none."]
    html, summary = changes_html(changes), changes_markdown(changes)
    assert heads(html, summary) == {said(answer_of_changes(changes)).replace("`", "")}
    for view in (Page(html).sections["verdict"], summary):
        assert in_order(view, "Keep a.", "Could not be checked", "Logprobs were not compared: there are none")

    cells = [Cell("0.30", "m", None, "a", "pass", "all hold"), Cell("0.32", "m", None, "b", "fail", "tokens are lost")]
    cells.append(Cell("0.32", "big", None, "c", "not-run", "it needs 2 GPUs"))
    assert in_order(Page(matrix_html("fail", cells)).sections["verdict"], "Could not be checked", "0.32 big")
    answer, summary = answer_of_matrix(cells), matrix_markdown(cells)
    assert heads(matrix_html("fail", cells), summary) == {said(answer).replace("`", "")}
    assert in_order(as_read(summary), "FAIL 0.32 m: tokens are lost", "PASS 0.30 m: all hold")
    assert first_red(matrix_junit_xml(cells, tmp_path)).get("message") == said(answer)


@BOTH_VIEWS
def test_the_graver_fault_comes_first_and_is_marked_without_colour(view):
    shown = view(failing())
    assert in_order(shown, "●●● silently wrong data", "lacks a token", "●○○ cosmetic", "the usage is miscounted")
    assert shown.count("●●●") == 1 and "curl finish" not in shown


def test_junit_tells_a_fault_in_one_case_and_the_others_point_to_it():
    cases = {each.get("name"): each for each in ElementTree.fromstring(junit_xml(failing())).iter("testcase")}
    assert list(cases) == ["finish.eos", "shape.usage", "shape.schema", "finish.stop"]
    assert [name for name, each in cases.items() if each.find("failure") is None] == ["shape.schema"]
    assert [name for name, each in cases.items() if "curl finish.eos" in "".join(each.itertext())] == ["finish.eos"]
    assert cases["finish.stop"][0].get("message") == "fail: the same fault as in finish.eos"
    assert cases["shape.usage"][0].get("message") == "fail: the usage is miscounted"


@BOTH_VIEWS
def test_a_clients_note_stands_once(view):
    changes = Changes("a", "b", notes=["ours: it needs a wrapper", "The files changed."])
    clients = [ClientResult("ours", "1", True, notes=["it needs a wrapper"])]
    shown = view(Report({}, clauses=[HOLDS], clients=clients, changes=changes))
    assert shown.count("it needs a wrapper") == shown.count("The files changed.") == 1


def test_a_pass_with_an_excused_fault_names_it_and_is_not_green():
    report = failing()
    report.clauses[1:] = [replace(each, excused="as in the baseline") for each in report.clauses[1:]]
    page, excuse = Page(report_html(report)), answer_of(report).faults[0].excuse
    assert report.verdict == "pass"
    assert [found["class"] for tag, found in page.elements if tag == "header"] == ["excused"]
    assert "lacks a token" in page.sections["verdict"] and excuse in page.sections["findings"]
    assert "lacks a token" in as_read(report_markdown(report)).partition("What was measured")[0]
    assert "lacks a token" in ElementTree.fromstring(junit_xml(report)).findtext(".//system-out")


@BOTH_VIEWS
def test_changes_show_what_matters_and_do_not_retell_a_fault(view):
    changes = Changes("a", "b", fields=[Change("token", "removed", matters=True), *[Change("extra", "added")] * 26])
    changes.regressed = [Change("finish.eos, finish.stop", "pass -> fail; retold"), Change("logprobs", "they moved")]
    changes.flags = [Change("--novel", "added")]
    shown = view(replace(failing(), changes=changes)).partition("What changed")[2]
    assert in_order(shown, "they moved", "finish.eos", "the faults above", "token", "removed", "26 more", "flags", "1")
    assert not re.search("retold|extra|novel", shown)
    assert in_order(Page(report_html(replace(failing(), changes=changes))).text, "retold", "extra", "--novel")


@BOTH_VIEWS
@pytest.mark.parametrize("kl", [0.0001, 0.002])
def test_the_mode_and_the_gap_are_given_and_a_figure_past_a_threshold_is_marked(view, kl):
    reference = {"dtype": "float32", "rollouts": dict.fromkeys(LABELS, 0.004) | {"tokens": 50, "kl_k3": kl}}
    shown = view(Report({}, server={"logprobs_mode": "raw_logprobs"}, clauses=[HOLDS], reference=reference))
    assert "by 0.004 on average" in shown and "raw_logprobs (the model's own" in shown and "kl_k3" not in shown
    assert bool(in_order(shown, "▲", "KL divergence", "past", "NeMo-RL's 0.001")) == ("▲" in shown) == (kl > 0.001)
