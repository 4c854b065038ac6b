"""The HTML and Markdown views: what they say, in which order, and that text from outside stays text."""

import base64
import hashlib
import os
import re
import shutil
import subprocess
import threading
from dataclasses import fields, replace
from html.parser import HTMLParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from made_up import TARGET, exchange
from summaries import as_read

from vllm_conformance.reference import figures
from vllm_conformance.reference.jobs import Job, Scores
from vllm_conformance.reference.scored import Scored
from vllm_conformance.results.answer import answer_of
from vllm_conformance.results.cells import Cell
from vllm_conformance.results.changes import Change, Changes, Drift
from vllm_conformance.results.comment import prose
from vllm_conformance.results.figures import LABELS
from vllm_conformance.results.html import changes_html, matrix_html, report_html
from vllm_conformance.results.junit import junit_xml
from vllm_conformance.results.markdown import changes_markdown, matrix_markdown, report_markdown
from vllm_conformance.results.plots import BOTTOM, LEFT, RIGHT, TOP, plots
from vllm_conformance.results.report import (
    Breach,
    ClauseResult,
    ClientResult,
    Evidence,
    Finding,
    KnownFault,
    Report,
    Waiver,
)
from vllm_conformance.results.terminal import last_screen
from vllm_conformance.results.text import printable

SECTIONS = ["verdict", "findings", "changes", "clients", "waivers", "plots", "clauses", "provenance"]
MARKUP = (
    "\"'></title></pre></code><script>document.body.id='ran';fetch('/ran')</script>"
    "<img src=/img onerror=fetch('/ran')><link rel=stylesheet href=/css>&amp;{{7*7}}"
)
HOSTILE = [
    MARKUP,
    "`a` ``b`` | c\n\n# heading\n- [link](/x) ![i](/y) <b> **bold** @someone #1 :+1: www.example.invalid\\",
    "\x00\x1b[31m\r\x7f\x85\u2028\u202e\ud800 é",
    "`" * 100,
]


def changes_with(words, times=1):
    lists = {each.name: [Change(words, words)] * times for each in fields(Changes) if each.type == list[Change]}
    return Changes(
        words, words, **lists, drift=Drift(9, 0.1, 0.2, 0.3), problems=[words] * times, notes=[words] * times
    )


def finding_with(words):
    shown = Evidence(words, words, {words: words}, 200, words)
    return Finding(*[words] * 6, [shown], [words], 2, KnownFault(*[words] * 4), None, words, [words])


def report_with(words, times=1):
    """A report with these words in every place that takes free text."""
    named = dict.fromkeys(["suite_version", "started", "profile", "seed", "vllm", "variant", "command"], words)
    model = dict.fromkeys(["name", "source", "revision"], words)
    client = ClientResult(words, words, True, "broken", [words], [Breach(words, words, "silent", words, words)])
    client.unchecked = client.notes = [words]
    return Report(
        named | {"hardware": words, "only": [words], "server_flags": [words], "model": model},
        server=dict.fromkeys(["url", "version", "served_name", "logprobs_mode", "root"], words),
        clauses=[ClauseResult(words, words, "known", words, excused=words)]
        + [ClauseResult(words, words, "not-run", f"{number}{words}", excused=words) for number in range(times)],
        findings=[finding_with(words)] * times,
        problems=[words] * times,
        coverage={"summary": words},
        drift=[words],
        reference={"dtype": words, "rollouts": {"tokens": 1, words: 0.5}, "logprob_pairs": [[-1, -2]]}
        | {"model": words + "2", "same_weights": None, "failed_with": [words]},
        notes=[words],
        clients=[client, replace(client, named=False)] * times,
        waivers=[Waiver(words, words, words, words, words, "expired")] * times,
        changes=changes_with(words, times),
    )


def matrix_with(words):
    return matrix_html(words, cells_with(words))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.sections = [], {None: ""}
        self.feed(html.encode().decode())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        if name := dict(attributes).get("id"):
            self.sections[name] = ""

    def handle_data(self, data):
        self.sections[list(self.sections)[-1]] += data

    @property
    def shape(self):
        # A rule's backticks do make `code`.
        return [(tag, list(attributes)) for tag, attributes in self.elements if tag != "code"]

    @property
    def text(self):
        return "".join(self.sections.values())


def in_order(text, *parts):
    return re.search(".*".join(map(re.escape, parts)), text, re.DOTALL)


@pytest.mark.parametrize("words", HOSTILE, ids=["markup", "markdown", "controls", "backticks"])
@pytest.mark.parametrize(
    "view",
    [lambda words: report_html(report_with(words)), lambda words: changes_html(changes_with(words)), matrix_with],
)
def test_text_stays_text_in_html(view, words):
    page = Page(view(words))
    assert page.shape == Page(view("plain")).shape
    assert printable(words) in page.text
    assert page.text.replace("\n", "").isprintable()


def cells_with(words):
    return [Cell(words, words, words, words, "fail", words)]


@pytest.mark.parametrize("words", [*HOSTILE, "", " ", "`"], ids=range(7))
@pytest.mark.parametrize(
    "view, made", [(report_markdown, report_with), (changes_markdown, changes_with), (matrix_markdown, cells_with)]
)
def test_text_stays_text_in_markdown(view, made, words):
    shown = r"\x60" * 50 if words == "`" * 100 else printable(words)
    assert shown in as_read(view(made(words)))


@given(st.lists(st.sampled_from([*"`*_~[]()<>!\\&#@:|$=+-.'1a \n", "www", "GH-1", "decade1", "http://", "1. "])))
@settings(deadline=None, derandomize=True)
@example(["1. a"])
@example(["a-www."])
@example(["a ", ":smile:", " GH-12 a/b#3 www.a.b a@b.c deadbee"])
def test_prose_keeps_every_word_and_makes_nothing_but_code(parts):
    words = "a" * (not "".join(parts).strip(" `")) + "".join(parts)
    assume("`" * 8 not in words)
    read = as_read(f"- {prose(words)}\n")
    assert read.replace("`", "").split() == printable(words).replace("`", "").split()


def test_a_sentence_in_markdown_is_code_only_where_it_must_be():
    sentence = "Do not upgrade to 0.32.0: my-grpo would crash, because `token` became `token_id` (in 1,200 replies)."
    assert prose(sentence) == sentence
    assert prose("(of exp(x)), [1, 2].") == "(of `exp(x)`), `[1, 2]`."
    assert prose("Ask @me, with --strict.") == "Ask `@me`, with `--strict`."


@pytest.mark.parametrize("words, times", [("x", 400), ("x" * 100, 40), ("\U000e0001```x" * 2000, 8)], ids=range(3))
def test_a_comment_fits_on_a_pull_request_and_says_what_it_left_out(words, times):
    comment = report_markdown(report_with(words, times))
    assert len(comment) < 60_000
    assert in_order(comment, "## FAIL", "Could not be checked", "more in the HTML report", "### Clients", "requests")


@pytest.mark.parametrize(
    "clause, strict, verdict, reason",
    [
        (ClauseResult("a", "", "pass"), False, "PASS", "Clauses that hold: 1 of the 1 checked"),
        (ClauseResult("a", "", "fail"), False, "FAIL", "Clauses that fail: 1"),
        (ClauseResult("a", "", "known"), False, "PASS", "only --strict would count: 1"),
        (ClauseResult("a", "", "known"), True, "FAIL", "which --strict counts: 1"),
        (ClauseResult("a", "", "fail", excused="waived"), True, "PASS", "faults are excused: 1"),
        (ClauseResult("a", "", "not-run"), False, "INCOMPLETE", "should have been checked and were not: 1"),
        (ClauseResult("a", "", "not-applicable"), False, "INCOMPLETE", "No clause was checked"),
    ],
)
def test_the_verdict_comes_with_its_reason_even_in_a_bare_report(clause, strict, verdict, reason):
    report = Report({}, strict, clauses=[clause])
    page, sentence = Page(report_html(report)), answer_of(report).sentence.replace("`", "")
    assert f"{verdict} {sentence}" in page.sections["verdict"]
    assert as_read(report_markdown(report)).startswith(f"{verdict}: {sentence}\n")
    assert reason in page.sections["clauses"]


@pytest.mark.parametrize("view", [lambda report: Page(report_html(report)).text, report_markdown])
def test_what_needs_attention_comes_first(view):
    report = Report(
        {},
        clauses=[
            ClauseResult("a.waived", "", "fail", excused="we never send that"),
            ClauseResult("a.red", "", "fail"),
            ClauseResult("a.dense", "", "not-applicable", "a dense model"),
            ClauseResult("a.lost", "", "not-run", "the server died"),
        ],
        findings=[
            replace(finding_with(name), known_fault=None, likely_cause=None, also_breaks=[])
            for name in ("a.waived", "a.red")
        ],
        clients=[ClientResult("bystander", "1", False, "broken"), ClientResult("ours", "1", True)],
        waivers=[Waiver("fine", "2030-01-01", status="applied"), Waiver("stale", "2020-01-01", status="expired")],
    )
    shown = view(report)
    assert in_order(shown, "died", "a.red", "we never send that", "a.waived", "ours", "bystander", "stale", "fine")
    assert in_order(shown, "died", "a dense model")


VERDICT_LINES = [
    lambda report: last_screen(report, Path("run"))[-1],
    lambda report: as_read(report_markdown(report)).partition("What was measured")[0],
    lambda report: Page(re.sub("(?s)<ul class=.rows.*?</ul>", "", report_html(report))).sections["verdict"],
]
SERVER = {"url": "u", "version": "1", "served_name": "m", "logprobs_mode": "unknown", "root": "/my models/<a>"}
MODEL = {"name": "m", "source": "a/b", "revision": None}


@pytest.mark.parametrize("line", VERDICT_LINES, ids=["terminal", "markdown", "html"])
@pytest.mark.parametrize(
    ("model", "reference", "said"),
    [
        (None, {}, "the weights, EOS ids and chat template were not checked: give --model '/my models/<a>'"),
        (None, {"model": "c/d", "same_weights": None}, "the EOS ids and chat template were not checked"),
        (MODEL, {}, "the weights were not checked"),
        (MODEL, {"model": "c/d"}, "the weights of c/d, which could not be shown to be those of the run's model"),
        (MODEL, {"model": "c/d", "same_weights": True}, None),
        (MODEL, {"dtype": "float32"}, None),
    ],
)
def test_the_verdicts_own_line_says_what_it_does_not_cover(line, model, reference, said):
    clauses = [ClauseResult("a", "", "pass"), ClauseResult("reference.sampled", "", "not-applicable")]
    reference = reference and {"rollouts": None} | reference
    shown = line(Report({"model": model}, server=SERVER, clauses=clauses, reference=reference)).replace("`", "")
    assert (
        in_order(shown, "PASS", *said.split(": ")) if said else not re.search("weights of c/d|were not checked", shown)
    )


@pytest.mark.parametrize(
    "view", [lambda report: "".join(last_screen(report, Path("run"))), lambda report: Page(report_html(report)).text]
)
def test_how_near_a_run_came_to_its_limits_and_what_rounding_explains(view):
    used = [("a", "pass", {"mean": 0.2, "token": 0.3}), ("b", "pass", {"mean": 0.51}), ("c", "fail", {"mean": 4.0})]
    clauses = [ClauseResult(name, "", outcome, tolerance_used=shares) for name, outcome, shares in used]
    reference = {"dtype": "float32", "thresholds": {}, "rollouts": dict.fromkeys(["tokens", *LABELS], 1)}
    reference["rounding"] = {"precision": "bfloat16", "estimated": True, "mean_abs_diff": 0.0341}
    shown = view(Report({}, clauses=clauses, reference=reference))
    assert "used at most mean 51% (b), token 30% (a)" in shown
    assert "bfloat16 rounding and noise explain an estimated 0.034." in shown


def test_every_view_of_a_run_that_could_not_start_is_an_error_with_its_cause():
    clauses = [ClauseResult("a.b", "", "not-run", "the run stopped early")]
    report = Report({"url": "http://host"}, clauses=clauses, problems=["It answered HTTP 401."])
    for page in (Page(report_html(report)).sections["verdict"], report_markdown(report)):
        assert "http://host" in page and in_order(page, "INCOMPLETE", "HTTP 401", "No clause was checked")
    assert in_order("".join(last_screen(report, Path("run"))), "HTTP 401", "INCOMPLETE")
    assert re.search(b'name="run">\\s*<error message="INCOMPLETE: [^"]*t answered HTTP 401', junit_xml(report))


def test_a_finding_is_not_excused_while_it_breaks_a_clause_that_counts():
    clauses = [ClauseResult("a", "", "fail", excused="waived"), ClauseResult("b", "", "fail")]
    report = Report({}, clauses=clauses, findings=[replace(finding_with("a"), known_fault=None, also_breaks=["b"])])
    assert "excused" not in Page(report_html(report)).sections["findings"]


def test_the_policy_allows_the_one_style_sheet_and_nothing_else():
    html = report_html(Report({}))
    digest = base64.b64encode(hashlib.sha256(re.search("<style>(.*)</style>", html, re.DOTALL)[1].encode()).digest())
    (policy,) = [found["content"] for _, found in Page(html).elements if "http-equiv" in found]
    assert policy == f"default-src 'none'; style-src 'sha256-{digest.decode()}'; base-uri 'none'; form-action 'none'"


def test_the_matrix_links_each_cell_that_ran_and_only_relatively():
    cells = [
        Cell("0.30", "dense", None, "runs/a #1", "pass", "all hold"),
        Cell("0.32", "moe", "router", "javascript:x", "fail", "2 fail"),
        Cell("0.32", "dense", None, "c", "not-run", "needs 2 GPUs"),
    ]
    page = Page(matrix_html("fail", cells))
    links = [found["href"] for tag, found in page.elements if tag == "a"]
    assert links == ["./runs/a%20%231/report.html", "./javascript%3Ax/report.html"]
    grid = ["0.30", "0.32", "dense", "all hold", "needs 2 GPUs", "moe", "router", "not in the matrix", "2 fail"]
    assert in_order(page.sections["matrix"], *grid)


def test_plot_data_is_bounded_and_keeps_the_worst_token():
    rows = [[-3.0 if index == 4321 else -1.01] for index in range(8000)]
    source = TARGET.dialect.read(exchange({}, [{"token_ids": [5] * len(rows)}], prompt=[7] * 100)).only
    scored = Scored(source, [], Job([], 99, [[5]] * len(rows), [[-1.0]] * len(rows)), Scores(rows, [], [], []))
    found = figures.figures([scored])
    pairs, bins = found["logprob_pairs"], found["error_by_position"]
    assert 500 < len(pairs) <= 600 and [-1.0, -3.0] in pairs
    assert len(bins) <= 32 and sum(each["tokens"] for each in bins) == len(rows)
    assert [each["first"] <= 4421 <= each["last"] for each in bins if each["largest"] == 2.0] == [True]


@pytest.mark.parametrize("value", [0.0, 1e-9, 0.3, 1e4])
def test_points_lie_inside_the_frame(value):
    reference = {
        "logprob_pairs": [[-value, -value], [float("nan"), 0.0]],
        "error_by_position": [{"first": 1, "last": 1, "tokens": 1, "mean": value, "largest": value}],
        "routing_overlap_by_layer": {"3": min(value, 1.0)},
    }
    circles = [found for tag, found in Page(report_html(Report({}, reference=reference))).elements if tag == "circle"]
    assert len(circles) == 4
    assert all(LEFT <= float(each["cx"]) <= RIGHT and TOP <= float(each["cy"]) <= BOTTOM for each in circles)


def test_a_plot_without_data_says_why():
    assert all("no reference pass" in plot.caption for plot in plots(Report({})))
    assert "score RUN" in plots(Report({}, reference={"rollouts": None}))[0].caption
    captions = [plot.caption for plot in plots(Report({}, reference=figures.figures([])))]
    assert in_order("".join(captions), "no sampled token", "no token was scored", "no expert routing")


@pytest.fixture
def browse(tmp_path):
    """Loads a page from loopback in Chromium. Gives its DOM, and the paths that it asked for."""
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if "CI" in os.environ else pytest.skip)("no chromium on PATH, and CHROMIUM is not set")
    command = [chromium, "--headless", "--dump-dom", "--virtual-time-budget=1000", f"--user-data-dir={tmp_path}"]
    command += ["--no-first-run", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    command += [f"--disable-{what}" for what in ("gpu", "quic", "background-networking", "component-update", "sync")]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []

    def load(html):
        asked = set()

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                asked.add(self.path)
                self.send_response(200)
                self.send_header("Content-Type", "text/html")
                self.end_headers()
                self.wfile.write(html.encode() if self.path == "/" else b"")

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            try:
                url = f"http://127.0.0.1:{server.server_port}/"
                done = subprocess.run([*command, url], capture_output=True, encoding="utf-8", timeout=120)
            finally:
                server.shutdown()
        assert done.returncode == 0, done.stderr
        return Page(done.stdout), asked - {"/favicon.ico"}

    return load


def test_in_a_browser_hostile_text_makes_nothing_runs_nothing_and_fetches_nothing(browse):
    words = "".join(HOSTILE)
    # Without the policy, which would hide a failure to escape. The last script shows that one would have run.
    html, removed = re.subn("<meta http-equiv[^>]*>", "", report_html(report_with(words)))
    page, asked = browse(html + "<script>fetch('/control')</script>")
    assert removed == 1
    assert asked == {"/", "/control"}
    assert [name for name in page.sections if name != "known"] == [None, *SECTIONS]
    assert [tag for tag, _ in page.elements if tag in ("script", "img", "link")] == ["script"]
    assert not [name for _, found in page.elements for name in found if name in ("src", "href", "onerror")]
    assert all(printable(MARKUP) in page.sections[name] for name in SECTIONS)
