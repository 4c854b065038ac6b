"""Progress: what a log gets, what a terminal is left with, the time left, and faults as they are found."""

import io
import os
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
from made_up import TARGET
from test_terminal import FORGERY, Terminal, finding, known

from vllm_conformance import progress
from vllm_conformance.contract.clause import Clause, Phase
from vllm_conformance.judging.judge import Judgement
from vllm_conformance.options import RunOptions
from vllm_conformance.progress import Progress, mention, tasks, working
from vllm_conformance.progress.display import Bar, Log, display_on
from vllm_conformance.progress.relay import Receiver, Relay
from vllm_conformance.results.report import ClauseResult, Report, Waiver
from vllm_conformance.runner.budget import Budget
from vllm_conformance.runner.forecast import Forecast
from vllm_conformance.runner.news import News
from vllm_conformance.servers.installer import how_far


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in (progress, tasks):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_a_log_shows_life_ever_more_rarely(clock):
    moments = []
    with working(Progress(lambda line: moments.append(clock.now), verbose=False), "Checking") as work:
        for clock.now in range(0, 8 * 3600, 10):
            work.report()
    assert moments[:4] == [30, 60, 120, 240]
    assert sum(moment <= 3600 for moment in moments) <= 8
    assert max(later - earlier for earlier, later in pairwise(moments)) == 900


def test_a_plain_callback_gets_titles_details_and_signs_of_life(clock):
    said = []
    with working(said.append, "Scoring") as work:
        mention(said.append, "A detail")
        for clock.now, share in (20, 0.1), (30, 0.2):
            work.report("some tokens", share)
    assert said == ["Scoring", "A detail", "Scoring (30 s so far, about 80 s left): some tokens"]


def test_no_time_left_is_invented_and_one_that_ran_out_is_withdrawn(clock):
    with working(say := Progress(print), "Starting") as work:
        clock.now = 50
        assert (say.status().share, say.status().left) == (None, None)
        work.task.expect(None, 50)
        assert (say.status().share, say.status().left) == (0.5, 50)
        clock.now = 101
        assert say.status().left is None


def test_a_restart_is_shown_by_itself_and_is_no_part_of_the_pace(clock):
    with working(say := Progress(print), "Checking") as work:
        work.report(share=0)
        with working(say, "Restarting"):
            clock.now = 600
            assert say.status().title == "Restarting"
        clock.now = 610
        work.report(share=0.5)
        assert (say.status().title, say.status().left) == ("Checking", 10)


def scenario(name, tokens, phase=Phase.QUIET):
    return Clause(name, "", phase, lambda target: None, tokens, ())


def test_the_time_left_goes_by_what_the_clauses_cost():
    planned = [scenario("a.first", 0), scenario("a.small", 180), scenario("a.large", 980), scenario("rollout.a", 0)]
    target = replace(TARGET, depth=replace(TARGET.depth, seconds=300))
    forecast = Forecast(
        [*planned, replace(planned[2], id="a.absent", needs=("images",))],
        target.lacking({"images": "no"}),
        RunOptions(),
        Budget(),
        4,
    )
    forecast.note(planned[0], 40)
    assert forecast.left() is None
    forecast.note(planned[1], 42)
    assert forecast.left() == pytest.approx(10 + 300)


def test_a_nightly_run_lasts_as_long_as_its_budget():
    options, planned = RunOptions(profile="nightly", budget=60), [scenario("a.one", 100)]
    forecast = Forecast(planned, TARGET, options, Budget.start(options, TARGET, planned, 1), 1)
    assert 3000 < forecast.left() <= 3600


def test_an_install_is_measured_by_the_wheels_that_have_arrived():
    said = ["Resolved 9 packages in 1s", "Downloading torch (1.5GiB)", "Downloading numpy (512.0MiB)"]
    assert how_far(said[:1]) == (said[0], None)
    assert how_far([*said, " Downloaded numpy"]) == ("537 of 2,147 MB", 0.25)
    assert how_far([*said, "Prepared 9 packages"]) == ("Prepared 9 packages", 1.0)


def judged(*findings):
    return Judgement(ClauseResult(findings[0].clause, "", "fail"), list(findings))


def test_only_a_fault_that_will_count_is_announced_and_only_once():
    old, waived, new = (finding(name, "silent") for name in ("old", "waived", "new"))
    baseline = Report({}, clauses=[ClauseResult(old.clause, "", "fail", faults={old.key: []})])
    news = News((said := []).append, False, [Waiver("fine", "2999-01-01", clause=waived.clause)], baseline)
    for each in (old, waived, known("k", "loud"), new, new, replace(new, clause="other.rule")):
        news.add(judged(each))
    assert said == ["new.rule: new ids: expected 3, observed 2"]
    News(said.append, True, [], None).add(judged(known("k", "loud")))
    assert said[1:] == ["k.rule: k is known"]


@pytest.mark.parametrize(("verbose", "lines"), [(False, 6), (True, 41)])
def test_without_v_details_are_dropped_and_a_flood_of_faults_is_cut_short(verbose, lines):
    say = Log(log := io.StringIO(), verbose)
    mention(say, "A detail")
    for _ in range(40):
        say.announce("word " * 50)
    assert len(log.getvalue().splitlines()) == lines
    assert verbose or max(map(len, log.getvalue().splitlines())) <= 120


@pytest.mark.parametrize("stream", [io.StringIO, Terminal])
def test_text_stays_text_and_an_error_leaves_the_terminal_clean(stream, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_FIRST_SILENCE", 0)
    words = f"\x1b]0;title\x07[red]{FORGERY}"
    with pytest.raises(KeyboardInterrupt), display_on(out := stream(), False) as say, working(say, words) as work:
        work.report(words)
        say.tick()
        say(words)
        raise KeyboardInterrupt
    shown = out.getvalue()
    assert ("\x1b]" in shown, "##[" in shown, "\n::" in shown.replace(" ", ""), "[red]" in shown) == (
        False,
        False,
        False,
        True,
    )
    assert isinstance(say, Bar) == (stream is Terminal) == ("\x1b" in shown)
    assert stream is io.StringIO or (shown.endswith("\x1b[2K") and shown.rfind("?25h") > shown.rfind("?25l"))


def test_a_closed_pipe_does_not_stop_the_work():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as stream:
        Log(stream, True)("Nobody reads this.")
        assert os.path.samestat(os.fstat(writing), os.stat(os.devnull))  # noqa: PTH116


def test_a_childs_progress_reaches_its_parent_and_stays_out_of_its_log(capsys, clock):
    with working(child := Relay(), "Checking") as work:
        work.report("3 of 9", 0.25)
        print("half a line", end="")
        child.tick()
        child.announce("a.rule: \x1enull")
    parent = Receiver()
    log = [parent.take(line) for line in [*capsys.readouterr().out.split("\n")[:-1], "\x1enot ours"]]
    assert log == ["Checking", "half a line", "Broken:   a.rule: \\x1enull", None, "\x1enot ours"]
    assert (parent.status.detail, parent.status.share, parent.faults) == ("3 of 9", 0.25, ["a.rule: \x1enull"])
