import json
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from vllm_conformance.results.curl import curl_line
from vllm_conformance.results.junit import junit_xml
from vllm_conformance.results.merge import merge_findings
from vllm_conformance.results.report import ClauseResult, Finding, Report
from vllm_conformance.results.terminal import last_screen

HOSTILE = "</failure>\x1b[2J\x00\ud800'$(echo no)\"\n"


def report(*outcomes, required=False, **fields):
    clauses = [ClauseResult(f"shape.{nth}", "rule", each, required=required) for nth, each in enumerate(outcomes)]
    return Report({}, clauses=clauses, **fields)


def finding(clause, seen_in, observed="2"):
    return Finding(clause, "rule", "subject", "1", observed, "", [], seen_in, 9)


@pytest.mark.parametrize(
    ("made", "verdict"),
    [
        (report("pass", "known", "not-applicable"), "pass"),
        (report("pass", "known", strict=True), "fail"),
        (report("fail", "not-run"), "fail"),
        (report("pass", "not-run"), "incomplete"),
        (report("pass", "not-applicable", required=True), "incomplete"),
        (report("pass", problems=["The server died"]), "incomplete"),
        (report("not-applicable"), "incomplete"),
        (report(), "incomplete"),
    ],
)
def test_the_verdict_and_junit_agree(made, verdict):
    suite = ElementTree.fromstring(junit_xml(made))[0]
    assert made.verdict == verdict
    assert (suite.get("failures") == suite.get("errors") == "0") == (verdict == "pass")


def test_a_finding_absorbs_those_of_its_family_that_it_covers():
    found = [finding("finish.eos", ["a"]), finding("finish.stop", ["a", "b"]), finding("finish.length", ["c"])]
    merged = merge_findings([*found, finding("shape.usage", ["a"])])
    assert {each.clause: each.also_breaks for each in merged} == {
        "finish.stop": ["finish.eos"],
        "finish.length": [],
        "shape.usage": [],
    }


def test_text_from_a_server_stays_text():
    made = report("fail", findings=[finding("shape.0", ["a"], HOSTILE)], problems=[HOSTILE])
    assert "</failure>\\x1b[2J" in ElementTree.fromstring(junit_xml(made)).find(".//failure").text
    assert all(line.isprintable() for line in last_screen(made, Path("run")))


def test_a_curl_line_carries_any_text_unchanged():
    line = curl_line("http://host/path", {"text": HOSTILE}, None)
    shown = subprocess.run(["bash", "-c", 'curl() { printf %s "${@: -1}"; }; ' + line], capture_output=True, check=True)
    assert json.loads(shown.stdout) == {"text": HOSTILE}
