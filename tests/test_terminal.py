"""The screen without -v: what it begins with, that it fits, and that it hides nothing which bears on the verdict."""

import io
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from rich.cells import cell_len
from runs import RELEASED_RUN, call
from test_views import HOSTILE, changes_with, in_order, report_with

from vllm_conformance.results.answer import answer_of
from vllm_conformance.results.cells import Cell
from vllm_conformance.results.changes import Change, Changes
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.report import Breach, ClauseResult, ClientResult, Finding, KnownFault, Report, Waiver
from vllm_conformance.results.terminal import changes_summary, last_screen, matrix_summary, report_summary, show
from vllm_conformance.results.terminal.layout import Room

LOG, SMALL = Room(), Room(80, 23)
SERVER = {"url": "http://host", "version": "1", "served_name": "m", "logprobs_mode": "raw_logprobs"}
SETTINGS = {"model": {"name": "m", "source": "a/b", "revision": None}}
FORGERY = "x" * 100 + " ::error::a ##[error]b [bold]c[/bold] :smile:\nVerdict:  PASS\nerror: none " + "::a " * 60


class Terminal(io.StringIO):
    def isatty(self):
        return True


def summary(report, room=LOG):
    return report_summary(report, Path("my run"), room)


def prose(lines):
    return " ".join(" ".join(lines).split())


def finding(name, harm, known_fault=None):
    found = Finding(f"{name}.rule", "", f"{name} ids", "3", "2", "", [], [name], 9, known_fault)
    return replace(found, harm=harm, effect=f"{name} goes wrong")


def report_of(*findings, **fields):
    clauses = [ClauseResult(each.clause, "", each.outcome, faults={each.key: []}) for each in findings]
    clauses.append(ClauseResult("a.holds", "", "pass"))
    return Report(SETTINGS, server=SERVER, clauses=clauses, findings=list(findings), **fields)


def known(name, harm):
    return finding(name, harm, KnownFault(name, f"{name} is known", "<2", None, f"Avoid {name}.", "2.0"))


@pytest.mark.parametrize("room", [LOG, SMALL])
@pytest.mark.parametrize("strict", [False, True])
def test_a_stored_run_begins_with_its_answer_and_ends_with_its_folder_and_verdict(room, strict):
    report = replace(RunFolder(RELEASED_RUN).load(), strict=strict)
    lines, verdict = summary(report, room), report.verdict.upper()
    assert prose(lines).startswith(f"{verdict}: {answer_of(report).sentence}")
    assert last_screen(report, Path("run"))[0] == f"{verdict}: {answer_of(report).sentence}"
    assert (lines[-2], lines[-1].split()[:2]) == ("Results:  my run", ["Verdict:", verdict])
    assert len(lines) <= room.height
    assert all(len(line) <= room.width or line.lstrip().startswith("vllm-conformance ") for line in lines)
    assert not [line for line in lines if "curl " in line]


def test_many_faults_fit_with_the_gravest_in_full_and_the_rest_counted():
    findings = [finding(f"n{nth}", "cosmetic") for nth in range(40)]
    lines = summary(report_of(*findings, finding("loud", "loud"), finding("grave", "silent")))
    assert len(lines) <= LOG.height
    assert in_order(prose(lines), "Fault 1 of 42 (silently wrong data): grave goes wrong", "expected 3, observed 2")
    assert in_order(prose(lines), "Fault 1 of", "seen in 1 of 9 replies", "loud goes wrong", "more faults", "cosmetic")


def test_a_fault_names_the_client_that_it_breaks():
    breach = Breach("grave.rule holds", "grave ids: expected 3", "raises", "its parser fails", "grave.rule")
    report = report_of(finding("grave", "silent"), clients=[ClientResult("my-grpo", "1", True, "broken", [], [breach])])
    report.clauses.append(ClauseResult("client.my-grpo", "", "fail", faults={breach.assumption: []}))
    assert "my-grpo would crash: its parser fails" in prose(summary(report))


def test_a_pass_says_if_a_named_client_wants_other_logprobs():
    notes = ["Raw media is not checked.", "Start vLLM with --logprobs-mode processed_logprobs."]
    shown = prose(summary(report_of(clients=[ClientResult("my-grpo", "1", True, notes=notes)])))
    assert ("PASS" in shown, "--logprobs-mode processed_logprobs" in shown) == (True, True)


def test_a_clients_own_fault_says_what_it_assumes_and_when_another_mode_matters():
    breach = Breach("`token` is there", "it is missing", "raises", "KeyError")
    own = Finding("client.c", "", "`token`", breach.assumption, breach.observed, "", [], ["reply"], 3)
    client = ClientResult("c", "1", True, "broken", [], [breach], notes=["Start vLLM with --logprobs-mode x."])
    client.caution = "If you sample with a filter, start vLLM with --logprobs-mode x."
    report = report_of(own, clients=[client])
    shown = prose(summary(report))
    assert in_order(shown, "the client assumes that `token` is there; observed: it is missing", client.caution)
    assert "1 of 3" not in shown + prose(last_screen(report, Path("run")))


def test_known_faults_take_a_line_each_and_the_silent_ones_come_first():
    lines = summary(report_of(*(known(f"k{nth}", "loud") for nth in range(50)), known("quiet", "silent")))
    listed = lines[lines.index(next(line for line in lines if line.startswith("51 known faults"))) :]
    assert "1 with silently wrong data, 50 with a loud failure" in listed[0]
    assert listed[1] == "  - quiet is known (fixed in 2.0). Avoid quiet."
    assert len(lines) <= LOG.height


def test_an_excused_fault_keeps_its_excuse_however_long_its_name():
    report = report_of(replace(finding("old", "silent"), effect="very " * 60))
    report.clauses[0].excused = "as in the baseline"
    (fault,) = answer_of(report).faults
    assert in_order(prose(summary(report)), "PASS", "1 excused fault", "very", f"({fault.excuse})")


@pytest.mark.parametrize("room", [LOG, SMALL])
def test_what_qualifies_a_verdict_stays_on_a_crowded_screen(room):
    report = report_of(*(known(f"k{nth}", "silent") for nth in range(50)), problems=["The disk is full."])
    report.clauses.append(ClauseResult("a.lost", "", "not-run", "the server hung"))
    report.settings, report.waivers = {}, [Waiver("we wait", "2020-01-01", "k1", status="expired")]
    shown = prose(summary(report, room)).lower()
    for words in ("the disk is full", "the server hung", "--model", "waiver"):
        assert words in shown


def test_changes_are_shown_if_they_fail_or_matter_and_else_counted():
    fields = [*(Change(f"field{nth}", "added") for nth in range(26)), Change("token", "removed", matters=True)]
    changes = Changes("old", "new", lost=[Change("a.rule", "pass -> not-run")], fields=fields)
    shown = prose(changes_summary(changes, LOG))
    assert in_order(shown, "FAIL", "a.rule: pass -> not-run", "token: removed", "fields (26)", "Verdict: FAIL")
    assert "field0" not in shown


def test_diff_prints_the_summary_unless_asked_for_more():
    brief, whole = (call("diff", RELEASED_RUN, RELEASED_RUN, verbose=each).output for each in (False, True))
    assert brief.splitlines()[0] == whole.splitlines()[0]
    assert ("-v shows more" in brief, "-v shows more" in whole) == (True, False)


def test_a_matrix_lists_its_worst_cells_first_and_counts_the_rest():
    cells = [Cell("1", f"m{nth}", None, "f", "pass", "All holds.") for nth in range(60)]
    lines = matrix_summary([*cells, Cell("2", "last", None, "f", "fail", "Ids are lost.")], Path("run"), LOG)
    assert in_order(prose(lines), "FAIL 2 last: Ids are lost.", "PASS 1 m0", "More cells:", "(cells: 1 fail, 60 pass)")
    assert len(lines) <= LOG.height


def test_a_command_and_a_path_are_never_broken():
    command = shlex.join(["vllm-conformance", "replay", "/a  very/" + "long " * 20, "finish.stop-id"])
    assert SMALL.step(f"Send it again with `{command}`.") == ["  - Send it again with", f"      {command}"]
    for whole in ("`--logprobs-mode processed_logprobs`", "'/my  models/a b'", "/" + "a-b/" * 30):
        assert any(whole in line for line in SMALL.item(f"{'word ' * 14}{whole} end"))


def test_wide_characters_count_as_two_columns():
    assert max(map(cell_len, [*SMALL.item("語語 " * 99), *SMALL.item("語" * 99, 1)])) <= SMALL.width


@pytest.mark.parametrize("words", [*HOSTILE, FORGERY], ids=range(5))
@pytest.mark.parametrize("room", [LOG, SMALL])
def test_text_stays_text(words, room):
    failing = report_with(words, 3)
    failing.findings = [replace(each, known_fault=None, effect=words) for each in failing.findings]
    failing.clauses[0] = ClauseResult(words, words, "fail")
    for lines in (
        summary(report_with(words, 3), room),
        summary(failing, room),
        changes_summary(changes_with(words), room),
        matrix_summary([Cell(words, words, words, words, "fail", words)], Path(words), room),
    ):
        show(lines, log := io.StringIO())
        assert log.getvalue().splitlines() == lines
        assert all(line.isprintable() and "##[" not in line for line in lines)
        assert [line for line in lines if line.startswith(("Verdict:", "error:"))] == lines[-1:]
        assert not [line for line in lines if line.lstrip().startswith("::")]


def test_colour_is_for_a_terminal_whose_user_wants_it(monkeypatch):
    def printed(stream):
        show(["FAIL: [red]no[/red]"], stream)
        return stream.getvalue()

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert printed(io.StringIO()) == "FAIL: [red]no[/red]\n"
    assert in_order(printed(Terminal()), "31mFAIL", "[red]no[/red]")
    monkeypatch.setenv("NO_COLOR", "1")
    assert "31m" not in printed(Terminal())
