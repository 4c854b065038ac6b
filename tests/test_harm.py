"""Each clause, finding and known fault says what it does to a user."""

import json
import re
from dataclasses import replace

import made_up
import pytest
from runs import RELEASED_RUN, call

from vllm_conformance.auditing.clauses import INSPECTORS
from vllm_conformance.contract.consequences import SHARED_CHECKS, with_harm
from vllm_conformance.judging.clients.contract import client_clause, shipped
from vllm_conformance.judging.judge import Judge
from vllm_conformance.judging.known_faults import faults, known_fault
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.resources import DATA_ROOT
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.harm import HARMS
from vllm_conformance.results.merge import merge_findings
from vllm_conformance.results.report import KILLED_SERVER, Finding
from vllm_conformance.runner.older_runs import add_missing_harm
from vllm_conformance.runner.suites import all_clauses, clause_bodies, load_suites

OURS = {
    each.id: each for each in (*all_clauses(), *map(client_clause, shipped()), *(kind.clause() for kind in INSPECTORS))
}


def finding(clause, subject, observed="", seen_in=("a",)):
    return with_harm(Finding(clause.id, "", subject, "", observed, "", [], list(seen_in), 1), clause)


def can_follow_because(words):
    return not (words.endswith(".") or re.match(r"[A-Z](?!egatron)", words))


def test_every_shipped_clause_has_a_harm_and_a_short_effect():
    stated = [(each.id, each.harm, each.effect) for each in OURS.values()]
    stated += [(each.id, *pair) for each in all_clauses() for pair in each.harm_by_subject.values()]
    stated += [(subject, *pair) for subject, pair in SHARED_CHECKS.items()]
    assert [name for name, harm, effect in stated if harm not in HARMS or not effect] == []
    assert [name for name, _, effect in stated if len(effect.split()) > 14 or not can_follow_because(effect)] == []


def test_each_subject_with_a_harm_of_its_own_is_one_that_is_checked():
    files = (DATA_ROOT / "src").rglob("*.py")
    sources = "".join(each.read_text() for each in files if each.name != "consequences.py")
    suites = "".join(each.read_text() for each in (DATA_ROOT / "suites").glob("*.py"))
    subjects = {*SHARED_CHECKS, *(subject for each in all_clauses() for subject in each.harm_by_subject)}
    spelled = {re.sub(r"(?<=a weight )(reload|transfer)$", "{way}", each) for each in subjects}
    assert [each for each in spelled if not re.search(f'"{re.escape(each)}"(?!: \\()', sources + suites)] == []


@pytest.mark.parametrize(
    ("clause", "subject", "observed", "harm", "words"),
    [
        ("lifecycle.abort", "finish reason after an abort", "null", "silent", "aborted requests"),
        ("lifecycle.abort", "answer to a valid request", "HTTP 500", "loud", "refused or fail"),
        ("tools.tokens", "completion tokens of a call", "3", "cosmetic", "`usage`"),
        ("errors.token-ids", "answer to an invalid request", "HTTP 200", "silent", "answered instead of refused"),
        ("errors.token-ids", "answer to an invalid request", "HTTP 500: oops", "loud", "a server error"),
        ("errors.token-ids", "error body", "oops", "cosmetic", "error object"),
        ("errors.token-ids", KILLED_SERVER, "dead", "loud", "a single request kills"),
        ("errors.long-id-lists", KILLED_SERVER, "dead", "loud", "1,024"),
        ("errors.first-id-outside", "answer to an invalid request", "HTTP 200", "silent", "answered"),
        ("client.vime", "choices[].token_ids[]", "missing", "silent", "vime goes on with wrong data when it reads"),
    ],
)
def test_a_finding_has_the_harm_of_the_check_that_failed(clause, subject, observed, harm, words):
    found = finding(OURS[clause], subject, observed)
    assert found.harm == harm
    assert words in found.effect


def malformed(tmp_path, *spoilers):
    """The finding of `shape.schema` on one reply for each, of which the first has the smallest request."""
    target, replies = made_up.TARGET, []
    for nth, spoil in enumerate(spoilers):
        sound = made_up.exchange({"max_tokens": 1}, [{"token_ids": [5]}], f"main-{nth}", prompt=[7] * (nth + 1))
        replies.append(target.dialect.read(replace(sound, response=spoil(sound.response))))
    rules = {clause: body for clause, body in clause_bodies().items() if clause.id == "shape.schema"}
    (judgement,) = Judge(target, RunFolder.create(tmp_path / "run")).judge_replies(rules, lambda: replies)
    assert (judgement.result.harm, judgement.result.effect) == ("silent", OURS["shape.schema"].effect)
    (found,) = judgement.findings
    return found.harm, found.effect


def bad_label(body):
    return body.replace('"r"', "7")


def bad_ids(body):
    return body.replace("[5]", "[5.5]")


BAD_IDS = ("silent", "`choices[].token_ids` is missing or malformed in replies")


@pytest.mark.parametrize(
    ("spoilers", "expected"),
    [
        ([bad_label], ("cosmetic", "`request_id` is missing or malformed in replies")),
        ([bad_ids], BAD_IDS),
        ([lambda body: bad_ids(bad_label(body))], BAD_IDS),
        ([bad_label, bad_ids], BAD_IDS),
        ([lambda body: body[:-1]], ("loud", "replies are not valid JSON")),
        (
            [lambda body: body.replace("[5]", "[NaN]")],
            ("silent", "replies hold values that strict JSON forbids, such as NaN"),
        ),
    ],
)
def test_a_malformed_reply_is_as_grave_as_its_worst_field(tmp_path, spoilers, expected):
    assert malformed(tmp_path, *spoilers) == expected


def test_a_cosmetic_finding_does_not_hide_a_graver_one_that_it_covers():
    usage = finding(OURS["shape.usage"], "usage", seen_in="ab")
    ids = finding(OURS["shape.prompt-ids"], "prompt ids", seen_in="a")
    (merged,) = merge_findings([usage, ids])
    assert (usage.harm, merged.harm, merged.effect) == ("cosmetic", "silent", ids.effect)


def test_a_clause_of_your_own_keeps_its_word_except_on_a_refusal():
    (own,) = (each for each in all_clauses(load_suites([DATA_ROOT / "examples/own_clauses"])) if "pause-k" in each.id)
    assert finding(own, "error body").effect == "a pause cuts running rollouts short"
    assert finding(own, "answer to a valid request").harm == "loud"
    assert finding(replace(own, harm=None, effect=None), "finish reason").harm is None


def test_the_list_of_clauses_has_the_harm_in_its_second_column():
    rows = [line.split()[:2] for line in call("clauses").output.splitlines()]
    assert dict(rows) == {name: clause.harm for name, clause in OURS.items()}


def test_every_known_fault_says_what_to_do():
    for fault in map(known_fault, faults()):
        assert can_follow_because(fault.title), fault.id
        assert all(re.fullmatch(r"(vLLM|[A-Z]).*\.", each) for each in (fault.workaround, fault.outlook)), fault.id


@pytest.mark.parametrize(
    ("fault", "fixed_in", "words"),
    [
        ("choices-lost", "0.29", "0.29 is the first release without"),
        ("routing-start-kills", "0.30", "began in vLLM 0.22, and is fixed in 0.30"),
        ("min-tokens-refused", None, "No vLLM release"),
        ("long-id-list-kills", None, "began in vLLM 0.22, and no later release"),
        ("router-refuses-in-plain-text", None, "a fault of vllm-router"),
        ("mask-refusal-is-500", None, "0.35 still has it"),
        ("grammar-backends-clash", None, "have not been checked"),
    ],
)
def test_the_first_release_without_a_fault(fault, fixed_in, words):
    assert known_fault(fault).fixed_in == fixed_in
    assert words in known_fault(fault).outlook


def test_a_run_of_the_first_release_gets_todays_harm():
    report = StoredRun.open(RELEASED_RUN).report
    assert "harm" not in json.loads((RELEASED_RUN / "report.json").read_text())["findings"][0]
    add_missing_harm(report)
    assert all(each.harm and each.effect for each in (*report.clauses, *report.findings))
    known = [each for each in report.findings if each.known_fault]
    assert known
    assert all(each.known_fault.workaround and each.effect == faults()[each.key]["title"] for each in known)
