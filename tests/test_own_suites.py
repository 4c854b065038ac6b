"""Clauses from outside the package: what is refused at once, and that they work wherever ours do."""

import json
import re
import sys

import pytest
from faults.contract import lone_stop_token_stripped
from forwarding_environment import forwarding_environment
from own_clauses import RULE, SCENARIO
from proxy import proxy
from runs import COMMAND, RELEASED_RUN, VLLM, call

from vllm_conformance.commands import bisect
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.resources import DATA_ROOT
from vllm_conformance.runner.suites import MOST_FILES, load_suites
from vllm_conformance.wire.exchange import read_exchanges

EXAMPLE = DATA_ROOT / "examples" / "own_clauses"
REPLAY, UPGRADE = ({"command": (*COMMAND, name)} for name in ("replay", "upgrade"))
PYTEST = (sys.executable, "-m", "pytest", "-p", "no:cacheprovider")
PLAIN_PYTEST = (*PYTEST, "-p", "vllm_conformance.plugin")
NOWHERE = "127.0.0.1:1"
FACTORY = """
from vllm_conformance import clause, expect

def at_most(name, most):
    @clause(name)
    def rule(completions, limit=most):
        "No output is longer."
        for each in completions:
            expect(each).at_most("number of tokens", observed=len(each.token_ids), limit=limit)
    return rule
"""


@pytest.fixture
def write(tmp_path):
    def write_file(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


def listed(*suites):
    result = call("clauses", *(f"--suite={suite}" for suite in suites))
    assert result.status == 0, result.output
    return re.findall(r"^(?:acme|other)\S+", result.output, re.MULTILINE)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("completions):", "completions)", "rules.py, line 5: this suite cannot be loaded (SyntaxError"),
        ("clause, expect", "clause, expekt", "line 1: this suite cannot be loaded (ImportError"),
        ("\n\n\n", "\nraise SystemExit(0)\n", "line 2: this suite cannot be loaded (SystemExit"),
        ('@clause("acme.never-empty")', "@clause", "@clause needs an id"),
        ('@clause("acme.never-empty")', "", "declares no clause"),
        ("acme.never-empty", "finish.length", "the id finish.length is taken already, by"),
        ("acme.never-empty", "Acme.Never", "in lower case"),
        ("acme.never-empty", "acme", "a family and a name"),
        ("acme.never-empty", "acme./../../x", "a family and a name"),
        ("acme.never-empty", "client.acme", "reserved"),
        ('-empty")', '-empty", needs=["chats"])', "Did you mean chat?"),
        ('-empty")', '-empty", needs="chat")', "a list of features"),
        ('-empty")', '-empty", harm="grave")', '`harm` is "silent", "loud" or "cosmetic", not \'grave\''),
        ('-empty")', '-empty", effect=["empty"])', "`effect` takes a few words on one line"),
        ('-empty")', '-empty", harm_by_subject={"ids": "loud"})', "a harm and an effect for each subject"),
        ('-empty")', '-empty", harm_by_subject={"ids": ("bad", "lost")})', "not 'bad'"),
        ('-empty")', '-empty", cases=[])', "takes a function"),
        ('-empty")', '-empty", cases=print)', "takes `server` and `case`"),
        ("(completions)", "(completion)", "It takes completions"),
        ("(completions)", "(completions, server)", "sends nothing"),
        ("(completions)", "(completions, target=None)", "`target` would keep its default"),
        ("(completions)", "(completions, reference)", 'needs=["reference"]'),
        ('    """', "    # ", "no docstring"),
        ("def ", "async def ", "would never run"),
        ("@clause", '@clause("acme.first")\n@clause', "would never run"),
    ],
)
def test_a_mistake_is_named_with_its_place(write, old, new, cause):
    bare = re.sub(r", harm=.*", ")", RULE)
    assert old in bare
    call("clauses", "--suite", write("rules.py", bare.replace(old, new, 1))).assert_refused("rules.py", cause)


def test_a_clause_that_a_copy_of_its_function_hides(write):
    twice = RULE + RULE.replace("never-empty", "again")

    call("clauses", "--suite", write("rules.py", twice)).assert_refused("line 4: acme.never-empty would never run")


@pytest.mark.parametrize(
    ("calls", "cause"),
    [
        ("a = at_most('acme.a', 9)\nb = at_most('acme.a', 1)", "line 3: the id acme.a is taken already"),
        ("a, b = (at_most('acme.a', n) for n in (9, 1))", "line 2: the id acme.a is taken already"),
        ("a = at_most('acme.a', 9)\na = at_most('acme.b', 1)", "line 2: acme.a would never run"),
        ("class Rules:\n    a = at_most('acme.a', 9)", "line 2: acme.a would never run"),
    ],
)
def test_no_clause_that_a_helper_makes_is_lost(run, write, tmp_path, calls, cause):
    write("factory.py", FACTORY)
    suite = write("rules.py", f"from factory import at_most\n{calls}")

    call("clauses", "--suite", suite).assert_refused(f"rules.py, {cause}")
    under_pytest = run("--url", NOWHERE, command=(*PLAIN_PYTEST, "rules.py"), cwd=tmp_path)
    assert (under_pytest.status, f"rules.py, {cause}" in under_pytest.output) == (2, True), under_pytest.output


def test_each_suite_gets_its_own_neighbours_however_often_it_is_loaded(write):
    paths = []
    for name in "abc":
        write(f"{name}/limits.py", f"NAME = 'acme.{name}'")
        paths += [write(f"{name}/rules.py", "from limits import NAME\n" + RULE.replace('"acme.never-empty"', "NAME"))]

    assert listed(*paths) == ["acme.a", "acme.b", "acme.c"]
    for _ in range(3):  # A matrix loads it to check it, and again to pack its files for Ray.
        assert [file.name for file in load_suites(paths[:1])[0].files] == ["limits.py", "rules.py"]


def test_one_id_in_two_files(write):
    suites = [f"--suite={write(name, RULE)}" for name in ("a.py", "b.py")]

    call("clauses", *suites).assert_refused("b.py, line 4: the id acme.never-empty is taken", "a.py, line 4")


def test_a_path_that_is_no_suite(write, tmp_path):
    call("clauses", "--suite", tmp_path / "gone").assert_refused("does not exist")
    call("clauses", "--suite", write("rules.yaml", "")).assert_refused("neither a .py file nor a folder")
    call("clauses", "--suite", tmp_path).assert_refused("declares no clause")
    call("clauses", "--suite", write("wide.py", RULE.encode("utf-16"))).assert_refused("wide.py", "cannot be loaded")
    for nth in range(MOST_FILES):
        write(f"{nth}.txt", "")
    call("clauses", "--suite", tmp_path).assert_refused("more than 1,000 files")


@pytest.mark.parametrize(
    "command",
    [
        ("upgrade", "--from", VLLM, "--to", VLLM),
        ("matrix", "--vllm", VLLM),
        ("bisect", RELEASED_RUN, "acme.never-empty", "--good", VLLM, "--bad", VLLM),
        ("score", RELEASED_RUN),
        ("diff", RELEASED_RUN, RELEASED_RUN),
    ],
    ids=lambda command: command[0],
)
def test_every_command_refuses_a_broken_suite_before_it_starts_anything(write, command):
    call(*command, "--suite", write("rules.py", "def (")).assert_refused("rules.py, line 1")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("(completions)", "(completions, targets)", "nothing gives it the argument `targets`. Did you mean target?"),
        ("@clause", "import pytest\n@pytest.mark.parametrize('target', [1, 2])\n@clause", "is parametrised"),
    ],
)
def test_what_only_pytest_can_see_is_refused_before_any_request(run, write, old, new, cause):
    suite = write("rules.py", RULE.replace(old, new).replace("(completions)", "(completions, target)"))

    run("--url", NOWHERE, "--suite", suite).assert_refused("rules.py", cause)


def test_a_folder_is_searched_whole_and_its_files_import_each_other(write, tmp_path):
    write("a/limits.py", "NAME = 'acme.one'")
    write("a/my rules.v2.PY", "from limits import NAME\n" + RULE.replace('"acme.never-empty"', "NAME"))
    write("a/deep/rule.py", b"\xef\xbb\xbf" + ("from .. import limits\n" + RULE).replace("\n", "\r\n").encode())
    write("a/again.py", "from .deep.rule import never_empty")
    write("a/conftest.py", "raise SystemExit")
    write("a/.venv/junk.py", "raise SystemExit")
    write("b/limits.py", "NAME = 'other.two'")
    other = write("b/rules.py", "from limits import NAME\n" + RULE.replace('"acme.never-empty"', "NAME"))

    assert listed(other, tmp_path / "a", tmp_path / "a" / "deep" / "..") == [
        "acme.never-empty",
        "acme.one",
        "other.two",
    ]
    assert not list(tmp_path.rglob("__pycache__"))


@pytest.mark.live
def test_the_example_passes_and_its_rule_sees_every_workers_replies(run, miniature):
    result = run("--url", miniature, "--suite", EXAMPLE, "--only", "ACME,finish.length", "--disruptive", "--workers", 2)

    assert (result.status, len(result.having("pass"))) == (0, 3), result.output
    checks = {clause["id"]: sum(clause["checks"].values()) for clause in result.report["clauses"]}
    stored = StoredRun.open(result.folder)
    replies = map(stored.target.dialect.read, read_exchanges(stored.folder.exchanges))
    shown = [reply for reply in replies if reply.exchange.purpose != "private" and not reply.stream]
    assert checks["acme.never-empty"] == sum(len(reply.completions) for reply in shown) > 50


@pytest.mark.live
def test_own_findings_are_waived_relied_on_compared_and_replayed(run, miniature, write):
    suite = ("--suite", write("acme/rules.py", RULE).parent, "--workers", 0)
    write("acme/stops.py", SCENARIO)
    waivers = write("w.yaml", "waivers: [{clause: acme.stop-is-kept, reason: soon, expires: 2999-01-01}]")
    relies = "relies_on: [{clause: acme.stop-is-kept, breaks: silent, effect: no stop token}]"
    calls = "calls: [{path: /inference/v1/generate, body: {token_ids: $prompt, sampling_params: {max_tokens: 1}}}]"
    contract = write("c.yaml", f"name: mine\nversion: 1\n{calls}\n{relies}")
    one = ("--only", "acme.stop-is-kept")

    with proxy(miniature, lone_stop_token_stripped) as url:
        upgraded = run("--from", miniature, "--to", url, *suite, "--only", "acme", "--client", contract, **UPGRADE)
        before, after = upgraded.folder / "from", upgraded.folder / "to"
        waived = run("--url", url, *suite, *one, "--waivers", waivers)
        again = run(after, "--url", url, *suite[:2], **REPLAY)
    mended = run(after, "acme.never-empty", "--url", miniature, *suite[:2], **REPLAY)
    later = run("--url", miniature, *suite, *one, "--baseline", waived.folder)

    changes = json.loads((upgraded.folder / "changes.json").read_bytes())
    assert {each["what"] for each in changes["regressed"]} == {"acme.never-empty", "acme.stop-is-kept"}, upgraded.output
    assert (upgraded.status, len(changes["broken_clients"])) == (1, 1)
    assert "no stop token" in call("diff", before, after, "--client", contract).output
    assert (waived.status, waived.outcomes) == (0, {"acme.stop-is-kept": "fail"}), waived.output
    assert again.having("fail") == {"acme.never-empty", "acme.stop-is-kept", "client.mine"}, again.output
    assert (mended.status, mended.outcomes) == (0, {"acme.never-empty": "pass"}), mended.output
    assert "Fixed\n  acme.stop-is-kept" in later.output
    call("replay", after, "--url", miniature).assert_refused("suite of your own", f"--suite {suite[1]}")


@pytest.mark.live
@pytest.mark.extended
def test_bisect_tries_an_own_clause_on_each_release(run, miniature, write, tmp_path, monkeypatch):
    good, bad = (
        str(forwarding_environment(tmp_path / name, miniature, tmp_path / "journal", *flags))
        for name, flags in {"good": [], "bad": ["--drop-stop-ids"]}.items()
    )
    monkeypatch.setattr(bisect, "releases_between", lambda *_: [good, bad])
    suite, clause = ("--suite", write("stops.py", SCENARIO)), "acme.stop-is-kept"
    failed = run("--vllm", bad, "--model", "mini-qwen3", *suite, "--only", clause, "--workers", 0)

    found = call("bisect", failed.folder, clause, *suite, "--good", good, "--bad", bad, "--out", tmp_path / "trials")

    assert (found.status, f"First bad release: {bad}" in found.output) == (0, True), found.output


@pytest.mark.live
def test_a_clause_that_raises_spoils_only_itself_and_is_no_pass(run, miniature, write):
    bodies = {
        "asserts": "assert not completions",
        "skips": "pytest.skip()",
        "exits": "raise SystemExit(0)",
        "idles": "completions.clear()",
        "moot": "[not_applicable('no field') for each in completions if each.exchange.sender.startswith('traffic')]",
        "half-done": "never_empty(completions); "
        "[left_unjudged('x') for each in completions if each.exchange.sender.startswith('traffic')]",
        "odd-values": "[expect(each).equal('keys', observed=each.params.keys(), expected=0) for each in completions]",
    }
    source = "import pytest; from vllm_conformance import left_unjudged, not_applicable\n" + RULE
    for nth, (name, body) in enumerate(bodies.items()):
        source += f'@clause("other.{name}")\ndef rule_{nth}(completions):\n    "A rule."\n    {body}\n'
    source += FACTORY + "loose, tight = at_most('acme.loose', 9999), at_most('acme.tight', 1)"

    result = run("--url", miniature, "--suite", write("rules.py", source), "--only", "acme,other", "--workers", 0)

    assert result.having("not-run") == {f"other.{name}" for name in bodies} - {"other.odd-values", "other.moot"}
    assert result.having("pass") == {"acme.never-empty", "acme.loose"}, result.output
    assert (result.having("fail"), result.outcomes["other.moot"]) == (
        {"other.odd-values", "acme.tight"},
        "not-applicable",
    )
    assert "rules.py, line 13 raised AssertionError. A clause checks with expect()" in result.output
    assert "crashed" not in result.output


@pytest.mark.live
def test_plain_pytest_gives_a_rule_the_traffic_and_knows_its_id(run, miniature, write, tmp_path):
    write("project/test_shape.py", RULE)
    write("project/test_stops.py", SCENARIO)
    waivers = write("w.yaml", "waivers: [{clause: acme.never-empty, reason: soon, expires: 2999-01-01}]")
    command = (*PLAIN_PYTEST, ".", "-n", "2")

    result = run("--url", miniature, f"--waivers={waivers}", command=command, cwd=tmp_path / "project")

    assert (result.status, result.having("pass")) == (0, {"acme.never-empty", "acme.stop-is-kept"}), result.output
    assert sum(result.report["clauses"][1]["checks"].values()) > 50


@pytest.mark.live
def test_plain_pytest_takes_the_option_too(run, miniature, write):
    words = ("--url", miniature, f"--suite={write('stops.py', SCENARIO)}", "-k", "stop_is_kept")

    result = run(*words, command=(*PYTEST, "suites"), cwd=DATA_ROOT)

    assert (result.status, result.outcomes) == (0, {"acme.stop-is-kept": "pass"}), result.output
