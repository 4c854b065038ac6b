"""`audit.draws`, on rollouts of a real vLLM with raw logprobs, and on simulated draws where many are needed."""

from functools import cache

import numpy as np
import pytest
from audits import audit_of, causes
from corpus import edits
from corpus.store import recorded
from made_up_draws import GREEDY, HARMLESS, PLAIN, Engine, logits_along

from vllm_conformance.auditing.draws.chances import SHARP, Flaws, Sampling
from vllm_conformance.auditing.draws.window import Window
from vllm_conformance.reference.spectrum import Settings
from vllm_conformance.servers.catalog import resolve_model
from vllm_conformance.servers.model_facts import model_location

MODEL = "mini-qwen3"
QWEN = Settings(0.6, 20, 0.95)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.extended)


def lines_of(batch, edit=lambda line: line):
    return [edit(line) for line in recorded(MODEL, batch)]


def clause_of(report):
    return next(each for each in report.clauses if each.id == "audit.draws")


@cache
def _logits():
    return logits_along(model_location(resolve_model(MODEL)), recorded(MODEL, "plain"), 700)


@cache
def _engine():
    return Engine(_logits(), noise=0.07, flips=0.01)


@pytest.fixture
def engine():
    _engine().random = np.random.default_rng(0)
    return _engine()


def fits(conclusion):
    return [Settings(*map(each.get, Settings._fields)) for each in conclusion.figures["draws"]["fits"]]


def blamed(conclusion):
    return {fault.cause: sorted(fault.rollouts) for fault in conclusion.faults}


def test_rollouts_of_a_real_engine_pass_at_their_own_settings():
    report = audit_of([line for batch in ("quiet", "cool", "top-k", "top-p", "greedy") for line in lines_of(batch)[:6]])
    assert (clause_of(report).outcome, report.findings) == ("pass", [])


@pytest.mark.parametrize(
    ("batch", "stated", "cause", "words"),
    [
        ("top-k", {}, "hidden-filter", "a hidden top_k 20 was applied"),
        ("cool", {"temperature": 1.0}, "logprobs-mode", "they fit temperature 0.7 where temperature 1 was stated"),
        ("plain", {"top_k": 5}, "ignored-filter", "the stated top_k 5 was not applied"),
        slow("top-p", {}, "hidden-filter", "a hidden top_p 0.9 was applied"),
        slow("greedy", {"temperature": 1.0}, "hidden-filter", "a hidden top_k 1 was applied, or temperature 0"),
        slow("plain", {"temperature": 0.0}, "ignored-filter", "the rollouts are not greedy"),
    ],
)
def test_misstated_settings_are_named_from_raw_logprobs(batch, stated, cause, words):
    report = audit_of(lines := lines_of(batch, edits.stating(**stated)))
    assert causes(report) == {cause: {line["id"] for line in lines}}
    assert words in report.findings[0].likely_cause
    assert ("state it with --sampling" in report.findings[0].likely_cause) == (cause == "hidden-filter")


@pytest.mark.extended
def test_a_filter_that_processed_logprobs_lack_too_is_one_finding():
    lines = lines_of("processed-cool", edits.stating(top_k=5))[:8]
    report = audit_of(lines, logprobs_mode="processed_logprobs")
    assert causes(report) == {"ignored-filter": {line["id"] for line in lines}}


def test_a_temperature_that_nobody_stated_is_a_note():
    report = audit_of(lines_of("cool", edits.without("sampling_params")))
    assert report.findings == []
    assert any("fit temperature 0.7. No temperature was stated" in note for note in report.notes)


def test_rollouts_with_a_stated_penalty_are_not_judged():
    report = audit_of(lines_of("top-k", edits.stating(repetition_penalty=1.2))[:4])
    assert clause_of(report).outcome == "not-applicable"
    assert "penalties" in clause_of(report).reason


def test_rollouts_of_other_weights_are_not_judged():
    report = audit_of(lines_of("far")[:4])
    assert clause_of(report).outcome == "not-applicable"
    assert "audit.logprobs already blames them" in clause_of(report).reason


@pytest.mark.parametrize("settings", [PLAIN, QWEN, Settings(1.3, min_p=0.05), Settings(1.0, 40)], ids=str)
def test_the_chances_are_those_of_the_reference(engine, settings):
    samples = [engine.sample(0, made, settings) for made in engine.rollouts(1, 200, settings)]
    window = Window.of(samples)
    found = Sampling(window.drawn, Flaws(0.0)).log_chances(window.for_draws(window.stated), SHARP)
    assert np.median(np.abs(found - samples[0].spectrum.logprobs(settings))) < 0.01


@pytest.mark.parametrize(
    ("stated", "true", "draws"),
    [
        (PLAIN, Settings(1.0, 40), 2_000),
        (None, QWEN, 4_000),
        *(slow(PLAIN, Settings(1.0, top_k), 6_000) for top_k in (2, 50, 100, 200)),
        *(slow(PLAIN, Settings(top_p=top_p), 6_000) for top_p in (0.5, 0.8, 0.95, 0.99)),
        slow(PLAIN, Settings(1.0, 1000), 55_000),
        slow(PLAIN, Settings(min_p=0.05), 3_000),
        slow(PLAIN, QWEN, 6_000),
        slow(Settings(0.7), Settings(0.7, 20), 3_000),
        slow(Settings(top_p=0.95), Settings(1.0, 50, 0.95), 6_000),
        slow(Settings(1.0, 50), Settings(1.0, 20), 3_000),
    ],
    ids=str,
)
def test_a_hidden_filter_gets_its_own_value(engine, stated, true, draws):
    found = engine.judged(engine.rollouts(draws // 100, 100, true), stated)
    assert (blamed(found), fits(found)) == ({"hidden-filter": list(range(draws // 100))}, [true])


def test_one_long_rollout_among_200_is_singled_out(engine):
    rollouts = engine.rollouts(200, 16)
    rollouts[77] = engine.rollouts(1, 256, Settings(1.0, 50))[0]
    assert blamed(engine.judged(rollouts)) == {"hidden-filter": [77]}


def test_one_engine_of_four_is_listed_in_every_window(engine):
    rollouts = engine.rollouts(160, 64)
    rollouts[::4] = engine.rollouts(40, 64, Settings(1.0, 20))
    assert blamed(engine.judged(rollouts, window=2_000)) == {"hidden-filter": list(range(0, 160, 4))}


@pytest.mark.extended
def test_a_fault_that_begins_late_spares_the_earlier_rollouts(engine):
    rollouts = engine.rollouts(150, 64) + engine.rollouts(150, 64, Settings(1.0, 20))
    assert blamed(engine.judged(rollouts, window=4_000)) == {"hidden-filter": list(range(150, 300))}


@pytest.mark.extended
def test_a_slight_fault_lists_the_windows_before_it_was_proved(engine):
    found = engine.judged(engine.rollouts(400, 50, Settings(top_p=0.99)), window=2_000)
    assert blamed(found) == {"hidden-filter": list(range(400))}


@pytest.mark.extended
def test_two_faults_are_kept_apart(engine):
    rollouts = [made for each in (Settings(1.0, 10), Settings(0.6), PLAIN) for made in engine.rollouts(20, 200, each)]
    assert blamed(engine.judged(rollouts)) == {"hidden-filter": list(range(20)), "logprobs-mode": list(range(20, 40))}


@pytest.mark.extended
def test_one_filtered_rollout_is_found_at_a_temperature_that_nobody_stated(engine):
    rollouts = engine.rollouts(1, 256, Settings(0.7, 5)) + engine.rollouts(199, 32, Settings(0.7))
    assert blamed(engine.judged(rollouts, None)) == {"hidden-filter": [0]}


@pytest.mark.extended
@pytest.mark.parametrize("temperatures", [(0.4, 0.7, 1.1), (0.0, 0.6, 1.0), (0.3, 0.5, 0.8)], ids=str)
def test_several_temperatures_that_nobody_stated_are_no_filter(engine, temperatures):
    rollouts = [made for each in temperatures for made in engine.rollouts(40, 64, Settings(each))]
    assert engine.judged(rollouts, None).faults == []


@pytest.mark.extended
def test_short_rollouts_that_fit_a_rare_fault_by_chance_are_not_listed(engine):
    rollouts = engine.rollouts(1, 256, Settings(0.6)) + engine.rollouts(199, 16)
    assert blamed(engine.judged(rollouts)) == {"logprobs-mode": [0]}


@pytest.mark.extended
def test_a_template_hides_no_filter(engine):
    found = engine.judged(engine.harmless("template", 100, 64, Settings(top_p=0.9)))
    assert (blamed(found), fits(found)) == ({"hidden-filter": list(range(100))}, [Settings(top_p=0.9)])


@pytest.mark.parametrize("stated", [PLAIN, slow(QWEN), slow(GREEDY)], ids=str)
@pytest.mark.parametrize("kind", HARMLESS)
def test_what_is_no_fault_raises_no_alarm(engine, kind, stated):
    assert engine.judged(engine.harmless(kind, 96, 32, stated), stated).faults == []


def test_a_small_file_says_what_it_could_have_shown(engine):
    found = engine.judged(engine.rollouts(4, 64))
    assert found.checked == 4
    assert "would have shown a hidden top_k up to" in found.notes[0]
    assert "too few to show a hidden top_k" in found.notes[0]


def test_a_file_that_could_show_nothing_does_not_pass(engine):
    found = engine.judged(engine.rollouts(1, 8))
    assert (found.checked, found.not_applicable) == (0, "8 independent draws are too few to show any filter")
