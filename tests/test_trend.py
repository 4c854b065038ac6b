"""What `trend` makes of many runs: each fault's course, the series, the inputs, and the three views."""

import json
import math
import os
import re
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from nights import MIN_TOKENS, ONE_EACH, STOP, matrix_of, night, nights, stored, when
from runs import RELEASED_RUN, call
from test_views import HOSTILE, Page

from vllm_conformance.results.age import hand_on
from vllm_conformance.results.changes import Changes
from vllm_conformance.results.report import LOST_SERVER, Report
from vllm_conformance.results.terminal.layout import Room
from vllm_conformance.results.trend.grid import SIGNS, grid_of
from vllm_conformance.results.trend.night import night_of
from vllm_conformance.results.trend.page import trend_html
from vllm_conformance.results.trend.plot import gap_plot
from vllm_conformance.results.trend.screen import trend_screen
from vllm_conformance.results.trend.series import series_of
from vllm_conformance.results.trend.summary import trend_markdown
from vllm_conformance.results.trend.trend import LeftOut, Trend


def trend_of(reports):
    return Trend(series_of(night_of(each, Path(str(nth))) for nth, each in enumerate(reports)), [])


def only_series(reports):
    (series,) = trend_of(reports).series
    return series


def unreached(day, **settings):
    return Report({"started": when(day)} | settings, problems=["Nothing answers at the address."])


@pytest.fixture
def trend(tmp_path):
    def run(*paths):
        done = call("trend", *paths, "--out", out := tmp_path / "out" / str(len(made)))
        assert done.status == 0, done.output
        made.append(out)
        return json.loads((out / "trend.json").read_bytes()), done.output

    made = []
    return run


@pytest.mark.parametrize("clause", [STOP, "client.mine"])
@pytest.mark.parametrize(
    ("marks", "status", "seen", "checks", "state"),
    [
        ("..F", "new", 1, 3, "fail"),
        (".?F", "new", 1, 2, "fail"),
        ("? F", "seen once", 1, 1, "fail"),
        (".FEE", "lasting", 3, 4, "excused"),
        ("F?- F", "lasting", 2, 2, "fail"),
        (".F ", "seen once", 1, 2, "incomplete"),
        ("FF-", "lasting", 2, 2, "incomplete"),
        ("F?F.", "gone", 2, 3, "pass"),
        ("F.F", "comes and goes", 2, 3, "fail"),
        ("F.F.", "comes and goes", 2, 4, "flaky"),
        ("F.F" + "." * 13 + " ", "comes and goes", 2, 16, "flaky"),
        ("F.F" + "." * 14, "gone", 2, 17, "pass"),
        ("F" + "." * 10 + "F" + "." * 19, "comes and goes", 2, 31, "flaky"),
        ("F." + "F" * 14, "lasting", 15, 16, "fail"),
    ],
)
def test_a_faults_course(clause, marks, status, seen, checks, state):
    series = only_series(nights({clause: marks, ONE_EACH: "." * len(marks)}))
    (fault,) = series.faults
    assert (fault.status, fault.seen, fault.checks, series.state) == (status, seen, checks, state)
    assert fault.first_seen.isoformat() == when(marks.index("F") + 1)


def test_a_date_that_was_handed_on_outlives_its_folder():
    first, *kept = nights({STOP: "FE"})
    hand_on(first, kept[0])
    (fault,) = only_series(kept).faults
    assert (fault.status, fault.first_seen.isoformat(), fault.seen) == ("lasting", when(1), 1)
    assert "since 2026-12-01, 1 day ago, and is excused by the baseline" in trend_of(kept).sentence


def test_a_fault_that_another_hides_is_not_gone():
    reports = nights({STOP: "FF"})
    reports[1].findings[0].subject, reports[1].clauses[0].faults = "other", {"other": []}
    assert sorted((each.course, each.status) for each in only_series(reports).faults) == [
        (".x", "new"),
        ("x?", "seen once"),
    ]


def test_a_fault_is_one_whichever_of_its_clauses_tells_it():
    reports = nights({STOP: "FF", ONE_EACH: "FF"})
    for nth, report in enumerate(reports):
        report.findings[nth].also_breaks = [report.findings[1 - nth].clause]
        del report.findings[1 - nth]
    assert [each.course for each in only_series(reports).faults] == ["xx"]
    assert [each.course for each in only_series(nights({STOP: "K.", MIN_TOKENS: ".K"})).faults] == ["xx"]


def test_a_lost_server_is_no_fault():
    (report,) = nights({STOP: "F"})
    report.findings[0].subject, report.clauses[0].outcome = LOST_SERVER, "not-run"
    assert (only_series([report]).faults, trend_of([report]).state) == ([], "incomplete")


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (
            {STOP: "..", MIN_TOKENS: "KK"},
            "^Nothing is broken in the 2 clauses .*2026-12-02.*, apart from 1 known .*new.$",
        ),
        ({STOP: ".FFF", ONE_EACH: "...F"}, f"{ONE_EACH}.*; this is new; the run has 1 more fault"),
        ({STOP: "...F", ONE_EACH: ".FFF"}, f"{ONE_EACH}.* since 2026-12-02, 2 days ago.*1 fault is new: .*{STOP}"),
        ({STOP: ".FEE", ONE_EACH: "F.F."}, f"{STOP}.*excused by the baseline.*1 fault comes and goes: .*{ONE_EACH}"),
        ({STOP: "F?", ONE_EACH: ".."}, f"could not check 1 of its clauses; .* still there on 2026-12-01: .*{STOP}"),
        ({STOP: "..", MIN_TOKENS: ".K"}, "1 known fault is new"),
    ],
)
def test_the_sentence(rows, words):
    assert re.search(words, trend_of(nights(rows)).sentence)


def test_series_that_all_pass_say_when_they_last_ran():
    trend = trend_of([night(1, {STOP: "."}), night(9, {STOP: "."}, variant="lora")])
    assert trend.sentence.endswith("of the 2 series checked (2026-12-01 to 2026-12-09).")


def test_a_latest_run_that_reached_no_server_is_no_pass():
    trend = trend_of([*nights({STOP: ".."}), unreached(3, url="http://127.0.0.1:1")])
    assert (trend.state, trend.sentence) == ("incomplete", "The latest run (2026-12-03) never reached a server.")
    assert "Nothing answers" in Page(trend_html(trend)).sections["verdict"]


def test_the_grid_tells_each_mark_from_a_pass_without_colour():
    series = only_series(nights({ONE_EACH: "....... ", STOP: ".FEK?- .", MIN_TOKENS: "-" * 8}))
    grid = grid_of(series)
    assert "".join(SIGNS[each.mark][0] for each in grid.troubled[0].stretches) == ".XEK?- ."
    assert ([each.clause for each in grid.passing], grid.never_checked) == ([ONE_EACH], [MIN_TOKENS])


def test_a_long_row_keeps_every_run_in_few_cells():
    (row,) = grid_of(only_series(nights({STOP: "." * 70 + "F" * 5}))).troubled
    assert [(each.mark, each.length) for each in row.stretches] == [("pass", 50), ("pass", 20), ("fail", 5)]


def test_the_line_breaks_where_the_gap_was_not_measured():
    gaps = [0.02, 0.03, None, math.nan, 1.5, 0.0]
    series = only_series(night(day, {STOP: "."}, gap=gap) for day, gap in enumerate(gaps, 1))
    plot = gap_plot(series)
    assert (re.sub("[^ML]", "", plot.lines["gap"].path), plot.unmeasured, plot.is_logarithmic) == ("MLML", 2, True)
    assert json.dumps(Trend([series], []).to_json(), allow_nan=False)
    assert gap_plot(only_series(nights({STOP: ".."}))) is None


def test_changes_of_the_setup_are_marked_across_a_run_that_learned_nothing():
    first, last = night(1, {STOP: "."}), night(3, {STOP: "."}, version="0.35.0")
    first.settings["model"]["revision"], last.settings["model"]["revision"] = "a", "b"
    last.server["logprobs_mode"] = "processed_logprobs"
    changes = only_series([last, unreached(2), first]).changes
    assert [(each.run, each.what) for each in changes] == [(2, "release"), (2, "model revision"), (2, "logprobs mode")]


def test_models_and_variants_are_never_on_one_line():
    reports = [night(1, {STOP: "."}), night(2, {STOP: "F"}, model="other"), night(3, {STOP: "."}, variant="lora")]
    reports.append(namesake := night(4, {STOP: "."}, model="other"))
    namesake.settings["model"]["source"] = "/elsewhere"
    trend = trend_of(reports)
    assert [each.name for each in trend.series] == [
        *("other (other)", "mini-qwen3", "mini-qwen3 (lora)", "other (/elsewhere)")
    ]
    assert "the latest run of other" in trend.sentence


def test_audits_of_successive_checkpoints_are_one_series_apart_from_runs():
    audits = [night(day, {STOP: "F"}, model=f"step-{day}") for day in (1, 2, 3)]
    for report, cause in zip(audits, ["shifted", "shifted", "other-weights"], strict=True):
        report.audit = {"reference": {"weight_bytes": 8, "dtype": "float32"}, "gap": {"engine": 0.5}}
        report.audit |= {"rollouts": {"read": 1, "sampled": 1, "compared": 1}, "left_out": {}}
        report.findings[0].cause = cause
    of_audits, of_runs = trend_of([*audits, night(4, {STOP: "."})]).series
    assert (of_audits.name, of_runs.name) == ("audits of step-3", "mini-qwen3")
    assert [each.course for each in of_audits.faults] == ["..x", "xx?"]


def releases(day, *versions):
    marks = {"0.9.0": ".", "0.30.0": "F", "0.32.0": "F"}
    return [night(day + nth / 100, {STOP: marks[each]}, each, vllm=each) for nth, each in enumerate(versions)]


@pytest.mark.parametrize("only_reports", [False, True])
def test_one_matrix_is_ordered_by_release(tmp_path, trend, only_reports):
    matrix = matrix_of(releases(1, "0.32.0", "0.9.0", "0.30.0"), tmp_path / "matrix")
    if only_reports:
        (matrix / "matrix.json").unlink()
    found, _ = trend(matrix)
    assert [each["release"] for each in found["series"][0]["runs"]] == ["0.9.0", "0.30.0", "0.32.0"]
    assert "since vLLM 0.30.0" in found["answer"]


def test_releases_that_run_side_by_side_every_night_do_not_come_and_go(tmp_path, trend):
    matrices = [matrix_of(releases(day, "0.9.0", "0.32.0"), tmp_path / str(day)) for day in (1, 2)]
    found, _ = trend(*matrices)
    assert [(each["name"], each["clauses"][STOP]) for each in found["series"]] == [
        ("mini-qwen3 (0.32.0)", ["fail", "fail"]),
        ("mini-qwen3 (0.9.0)", ["pass", "pass"]),
    ]


def test_a_cell_that_never_started_is_a_night_that_checked_nothing(tmp_path, trend):
    first, second = (matrix_of(releases(day, "0.9.0"), tmp_path / str(day)) for day in (1, 2))
    state = json.loads((second / "matrix.json").read_bytes())
    shutil.rmtree(second / state["cells"][0]["folder"])
    assert "its report.json is missing" in trend(first, second)[1]
    state["cells"][0] |= {"outcome": "not-run", "reason": "It did not install."}
    (second / "matrix.json").write_text(json.dumps(state))
    os.utime(second / "matrix.json", (2 * 10**9,) * 2)
    found, output = trend(first, second)
    assert (found["state"], found["series"][0]["clauses"][STOP]) == ("incomplete", ["pass", "absent"])
    assert "It did not install." in output


def test_an_upgrades_first_side_counts_only_where_no_run_is_earlier(tmp_path, trend):
    for day in (1, 2):
        for side, report in zip(("from", "to"), releases(day, "0.9.0", "0.32.0"), strict=True):
            stored(report, tmp_path / str(day) / side)
        (tmp_path / str(day) / "changes.json").write_text(json.dumps(asdict(Changes("a", "b"))))
    found, _ = trend(tmp_path / "2", tmp_path / "1")
    assert found["series"][0]["clauses"][STOP] == ["pass", "fail", "fail"]
    assert [each["path"] for each in found["left_out"]] == [str(tmp_path / "2" / "from")]
    assert "the run on vLLM 0.32.0" in trend(tmp_path / "1")[0]["answer"]


def test_runs_of_one_day_are_told_apart():
    series = only_series(night(day, {STOP: "."}) for day in (1, 2, 2.5, 2.5001))
    assert series.labels == ["2026-12-01", "2026-12-02 02:17", "2026-12-02 14:17:00", "2026-12-02 14:17:08"]


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_what_a_glob_also_matches_is_left_out_and_named(tmp_path, trend, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = Path("runs")
    for name, report in zip("cba", nights({STOP: ".FF"}), strict=True):
        stored(report, runs / name)
    assert call("trend", runs).status == 0
    (earlier,) = runs.glob("*/trend.json")
    shutil.copytree(runs / "a", runs / "a-copy")
    shutil.copytree(RELEASED_RUN, runs / "released")
    stored(night(30, {STOP: "."}, replay="runs/a"), runs / "replay")
    (runs / "a.log").touch()
    (runs / "empty").mkdir()
    (runs / "last").symlink_to("a")
    before = snapshot(runs)
    found, output = trend(*sorted(runs.iterdir(), reverse=True), runs / "b", runs / "c" / "report.json")
    assert [Path(each["folder"]).name for each in found["series"][0]["runs"]] == ["c", "b", "a", "released"]
    left_out = {Path(each["path"]).name for each in found["left_out"]}
    assert left_out == {earlier.parent.name, "a-copy", "replay", "a.log", "empty"}
    assert all(name in output for name in left_out)
    assert snapshot(runs) == before


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: "{",
        lambda data: "[]",
        lambda data: json.dumps(data | {"format": 99}),
        lambda data: json.dumps(data | {"settings": {}}),
        lambda data: json.dumps(data | {"settings": data["settings"] | {"model": "x"}}),
        lambda data: json.dumps(data | {"reference": {"rollouts": 3}}),
        lambda data: json.dumps(data | {"reference": {"rollouts": {"mean_abs_diff": 10**400}}}),
    ],
)
def test_a_damaged_folder_is_named_and_leaves_no_pass(tmp_path, trend, damage):
    good, bad = (stored(each, tmp_path / f"night-{nth}") for nth, each in enumerate(nights({STOP: ".."})))
    (bad / "report.json").write_text(damage(json.loads((bad / "report.json").read_bytes())))
    found, output = trend(good, bad)
    assert (found["state"], "1 damaged folder" in found["answer"], str(bad) in output) == ("incomplete", True, True)
    call("trend", bad, "--out", tmp_path / "none").assert_refused("no run to show", str(bad))
    assert not (tmp_path / "none").exists()


def test_misuse_is_refused(tmp_path):
    run = stored(unreached(1), tmp_path / "run")
    for name in ("junit.xml", "report.html", "summary.md"):
        (run / name).touch()
    before = snapshot(tmp_path)
    call("trend", run, tmp_path / "typo").assert_refused("no such folder", "typo")
    call("trend", run, "--out", run).assert_refused("already exists")
    call("trend", run, "--out", run / "trend").assert_refused("never changes")
    call("trend", run, "--", "--port").assert_refused("no words after --")
    assert snapshot(tmp_path) == before


def views_with(words):
    reports = [night(day, {STOP: "F", words: "F"}, f"{day}{words}", words, 0.1, variant=words) for day in (1, 2)]
    for report in reports:
        report.problems, report.findings[0].effect = [words], words
    trend = replace(trend_of(reports), left_out=[LeftOut(Path("x"), words, damaged) for damaged in (True, False)])
    return trend_html(trend), trend_markdown(trend), trend_screen(trend, Path("x"), Room())


@pytest.mark.parametrize("words", [*HOSTILE, "::error::x\n##[error]x"])
def test_text_from_outside_stays_text(words):
    html, markdown, screen = views_with(words)
    tags, plain = ({tag for tag, _ in Page(each).elements} for each in (html, views_with("plain")[0]))
    assert tags - {"code"} == plain - {"code"}
    outside_code = re.sub(r"(`+).*?(?<!`)\1(?!`)|</?(details|summary)>", "", markdown)
    assert not re.search(r"[<@\[]|www\.", outside_code)
    assert all(line.isprintable() and not line.lstrip().startswith("::") and "##[" not in line for line in screen)


def test_many_series_fit_one_screen_and_one_comment():
    reports = [each for nth in range(40) for each in nights({STOP: ".FE", ONE_EACH: "F.F"}, model=f"m{nth}")]
    trend = trend_of(reports)
    screen = trend_screen(trend, Path("x"), Room())
    assert (len(screen) <= Room.height, max(map(len, screen)) <= Room.width) == (True, True)
    assert len(trend_markdown(trend)) < 65_536
