"""A waiver accepts what it names, until its date, and nothing else."""

import pytest
from runs import RELEASED_RUN

from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.waivers import apply_waivers, load_waivers
from vllm_conformance.resources import FIXTURES
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.junit import junit_xml
from vllm_conformance.results.report import ClauseResult

CLAUSES = ["finish.min-tokens-alone", "finish.stop-id", "finish.eos"]


@pytest.fixture
def waived(tmp_path):
    def apply(keys, edit=lambda report: None):
        (tmp_path / "w.yaml").write_bytes(f"\ufeffwaivers:\r\n- {{reason: why, {keys}}}\r\n".encode())
        report = RunFolder(RELEASED_RUN).load()
        report.strict, report.waivers = True, load_waivers(tmp_path / "w.yaml", CLAUSES)
        edit(report)
        apply_waivers(report)
        assert (b"<failure" in junit_xml(report)) == (report.verdict == "fail")
        return report.verdict, report.waivers[0].status

    return apply


@pytest.mark.parametrize(
    ("keys", "verdict", "status"),
    [
        ("fault: Min-Tokens-Refused, expires: 2999-01-01", "pass", "applied"),
        ("clause: finish.min-tokens-alone, expires: 2999-01-01", "pass", "applied"),
        ("clause: finish.min-tokens-alone, subject: usage, expires: 2999-01-01", "fail", "unneeded"),
        ("fault: min-tokens-refused, expires: 2020-01-01", "fail", "expired"),
        ("clause: finish.stop-id, expires: 2999-01-01", "fail", "unneeded"),
        ("clause: finish.eos, expires: 2999-01-01", "fail", "unchecked"),
    ],
)
def test_status(waived, keys, verdict, status):
    assert waived(keys) == (verdict, status)


def test_a_second_fault_in_the_clause_still_counts(waived):
    def add_a_fault(report):
        next(each for each in report.clauses if each.faults).faults["usage"] = []

    assert waived("fault: min-tokens-refused, expires: 2999-01-01", add_a_fault) == ("fail", "applied")


def test_a_waived_fault_still_fails_the_client_that_it_breaks(waived):
    def add_a_client(report):
        report.clauses.append(ClauseResult("client.own", "", "fail", faults={"min-tokens-refused": []}))
        report.findings[0].also_breaks.append("client.own")

    assert waived("fault: min-tokens-refused, expires: 2999-01-01", add_a_client) == ("fail", "applied")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("fault: min-token-refused, expires: 2999-01-01", "Did you mean min-tokens-refused"),
        ("clause: finish.eos, expires: next year", "YYYY-MM-DD"),
        ("clause: finish.eos, expires: 2027-02-30", "YYYY-MM-DD"),
        ("clause: finish.eos, expires: 01/02/2027", "2027-01-02 or 2027-02-01"),
        ("fault: client.trl, expires: 2999-01-01", "no known fault"),
        ("clause: client.trl, fault: min-tokens-refused, expires: 2999-01-01", "does not narrow"),
        ("clause: finish.eos", "expires"),
        ("expires: 2999-01-01", "say what it accepts"),
    ],
)
def test_a_broken_file_is_named_with_its_cause(waived, keys, cause):
    with pytest.raises(ConformanceError, match=f"w.yaml.*{cause}"):
        waived(keys)


def test_the_starter_file_loads():
    assert load_waivers(FIXTURES / "waivers" / "vllm-0.32.yaml", [])


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "w.yaml").write_text(text)
        return load_waivers(tmp_path / "w.yaml", [*CLAUSES, "client.trainer-a", "client.grpo-sync", "client.acme-ppo"])

    return load


@pytest.mark.parametrize("text", ["", "# None today.\n", "---\n# None today.\n", "waivers:\t\n  # - fault: x\n"])
def test_a_file_may_hold_no_waivers(load, text):
    assert load(text) == []


@pytest.mark.parametrize(
    "typed",
    [
        *("2027-1-5", "2027/01/05", "20270105", "5 January 2027", "Jan 5, 2027"),
        *("2027-01-05T23:59:59Z", "2027-1-5 9:30", "2027-1-5t9:30:00.5 +02:00", "2027-01-04 21:00:00 -05:00"),
        "2027-01-05 10:00:00 UTC",
    ],
)
def test_a_day_may_be_typed_in_any_clear_form(load, typed):
    assert load(f"waivers:\n- clause: finish.eos\n  reason: r\n  expires: {typed}")[0].expires == "2027-01-05"


@pytest.mark.parametrize("typed", ["30/06/2027", "6/30/2027", "30.06.2027"])
def test_the_year_may_come_last_if_only_one_number_can_be_the_month(load, typed):
    assert load(f"waivers: [{{clause: finish.eos, reason: r, expires: {typed}}}]")[0].expires == "2027-06-30"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("prme-rl", "prime-rl"), ("prime_rl", "prime-rl"), ("tlr", "trl"), ("skyrll", "skyrl"), ("vim", "vime")],
)
def test_a_mistyped_client_is_refused(load, typed, meant):
    with pytest.raises(ConformanceError, match=f"w.yaml.*Did you mean client.{meant}"):
        load(f"waivers: [{{clause: client.{typed}, reason: r, expires: 2999-01-01}}]")


@pytest.mark.parametrize(
    "name",
    [
        *("prime-rl", "my-prime-rl", "prime-rm", "trl2", "torl", "rl", "verl", "slime"),
        *("trainer-a", "trainer-b", "trainer-prod", "traner-a", "grpo-async", "acme-grpo"),
    ],
)
def test_a_waiver_for_a_client_that_the_run_does_not_name_loads(load, name):
    report = RunFolder(RELEASED_RUN).load()
    report.waivers = load(f"waivers: [{{clause: client.{name}, reason: r, expires: 2999-01-01}}]")
    apply_waivers(report)
    apply_waivers(report)
    assert sum(f"client.{name} accepts nothing" in note for note in report.notes) == (name != "prime-rl")
