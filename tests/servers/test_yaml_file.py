import json

import pytest

from vllm_conformance.errors import ConformanceError
from vllm_conformance.resources import SCHEMAS
from vllm_conformance.yaml_document import Document
from vllm_conformance.yaml_file import load_yaml

CLEAN = "models:\n  a:\n    source: é/b\n"


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "m.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_yaml(path, SCHEMAS / "models.schema.json")["models"]

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_windows_files_read_like_clean_ones(load, encoding):
    assert load(CLEAN.replace("\n", "\r\n").encode(encoding)) == {"a": {"source": "é/b"}}


@pytest.mark.parametrize("spelling", ["0012345", "1234e56", "1.10", "2025-01-02", "no"])
def test_text_keeps_its_spelling(load, spelling):
    entry = load(f"{CLEAN}    revision: {spelling}\n    flags: [--x, {spelling}]")["a"]
    assert (entry["revision"], entry["flags"]) == (spelling, ["--x", spelling])


def test_exponents_are_numbers(load):
    assert load(CLEAN + "    tolerance: {bias: 1e-3}")["a"]["tolerance"] == {"bias": 0.001}


def test_merged_keys_may_be_overridden(load):
    entries = load("models:\n  a: &a {source: x/y, gpus: 1}\n  b: {<<: *a, gpus: 2}")
    assert entries["b"] == {"source": "x/y", "gpus": 2}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("modles: {}", "line 1: modles: unknown key; did you mean models"),
        (CLEAN + "    gpu: 1", "line 4: models.a.gpu: unknown key; did you mean gpus"),
        (CLEAN + "    source: c/d", "line 4: models.a.source: duplicate key, first given on line 3"),
        (CLEAN + "    gpus: two", "line 4: models.a.gpus: expected a whole number"),
        (CLEAN + "    gpus: '2.5'", "line 4: models.a.gpus: expected a whole number"),
        (CLEAN + "    revision: null", "line 4: models.a.revision: expected text, found nothing"),
        (CLEAN + "    requires:\n    - chat\n    - magic", r"line 6: models.a.requires\[1\]: 'magic' is not one of"),
        (CLEAN + "    tolerance: {token: .nan}", "line 4: models.a.tolerance.token: expected a finite"),
        (CLEAN + "    tolerance: {token: 0}", "line 4: models.a.tolerance.token"),
        (CLEAN + "    miniature: {architecture: qwen3}", "line 2: models.a: A miniature has no"),
        (CLEAN + "\tgpus: 1", "line 4: not valid YAML.*Replace tabs"),
        (CLEAN + "    gpus: !!python/name:os.getcwd", "line 4: not valid YAML"),
        (f"```yaml\n{CLEAN}```", "line 1: .*Markdown fences"),
        (CLEAN + "\x1a", "line 4: remove the character"),
        (CLEAN.encode("cp1252"), "line 3: not UTF-8"),
        ("models:\n  a: &a {gpus: 1}\n  b: {<<: *a, cpu: no, cpu: yes}", "line 3: models.b.cpu: duplicate key"),
        (CLEAN + "    gpus: !!int two", "line 4: models.a.gpus: cannot read 'two'"),
        ("models: &a {b: *a}", "contains itself"),
    ],
)
def test_a_broken_file_names_the_place(load, content, message):
    with pytest.raises(ConformanceError, match=message):
        load(content)


@pytest.mark.parametrize(("spelling", "meaning"), [("yes", True), ("No", False), ("on", True), ("FALSE", False)])
@pytest.mark.parametrize("directive", ["", "%YAML 1.2\n---\n"])
def test_yes_and_no_are_booleans(load, directive, spelling, meaning):
    assert load(f"{directive}{CLEAN}    cpu: {spelling}")["a"]["cpu"] is meaning


def test_a_request_body_keeps_n_and_its_ids_as_keys(tmp_path):
    body = "{n: 2, ignore_eos: yes, stop:[y, n, 2026-01-02], logit_bias:{5: .1e3}}"
    (path := tmp_path / "c.yaml").write_text(f"name: c\nversion: 1.10\ncalls: [{{path: /x, body: {body}}}]")
    contract = load_yaml(path, SCHEMAS / "client.schema.json")
    sent = {"n": 2, "ignore_eos": True, "stop": ["y", "n", "2026-01-02"], "logit_bias": {"5": 100.0}}
    assert (contract["version"], contract["calls"][0]["body"]) == ("1.10", sent)


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ("a: &id 5\nb: {*id: 2}\n*id : 3", {"a": 5, "b": {"5": 2}, "5": 3}),
        ("a: !!timestamp 2026-01-02\x85b: 2026-13-45", {"a": "2026-01-02", "b": "2026-13-45"}),
    ],
)
def test_an_alias_may_be_a_key_and_a_date_is_text(tmp_path, text, content):
    (path := tmp_path / "c.yaml").write_bytes(text.encode())
    assert Document(path).content == content


def test_a_shared_value_is_read_by_the_place_that_it_stands_in(load):
    entries = load("models:\n  a: &a {source: x/y, gpus: &n 010, revision: *n}\n  b: {<<: *a}")
    assert entries["a"] == entries["b"] == {"source": "x/y", "gpus": 10, "revision": "010"}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ('gpus: "2"', {"gpus": 2}),
        ("gpus: 08", {"gpus": 8}),
        ("tolerance: {token: ' 1e-1'}", {"tolerance": {"token": 0.1}}),
        ("cpu: 'False'", {"cpu": False}),
        ("flags:\n\xa0 \xa0 -\xa0a\xa0b\n    gpus:\xa02", {"flags": ["a\xa0b"], "gpus": 2}),
        ("cpu: y", {"cpu": True}),
        ("requires: Prefix-Cache", {"requires": ["prefix_cache"]}),
        ("flags: [--x, null, 12:30]", {"flags": ["--x", "null", "12:30"]}),
        ("flags:\n    variants:", {"flags": [], "variants": {}}),
        ("gpus:\t2\t\n\t\n\t# why\n    cpu: no\t# so\n \t", {"gpus": 2, "cpu": False}),
        ('flags:\t\n    -\ta\tb\t\n    - "\t\\\t"\t\n    - |\t\n      \tc\t\n', {"flags": ["a\tb", "\t\t", "\tc\t\n"]}),
    ],
)
def test_what_people_type_is_read_as_they_meant_it(load, typed, meant):
    assert json.dumps(load(f"models:\n  a:\n    {typed}")["a"]) == json.dumps(meant)


@pytest.mark.parametrize("text", ["models:", "models:\n  # a: {source: a/b}\n", "# None yet.\n"])
def test_a_file_may_hold_no_models(load, text):
    assert load(text) == {}


def stacked(first, step, times):
    return "\n".join(
        [f"a0: &a0 {first}", *(f"a{n + 1}: &a{n + 1} {step.replace('*', f'*a{n}')}" for n in range(times))]
    )


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (stacked("[x]", "[*, *, *, *, *, *, *, *, *]", 30), "100,000 values"),
        (stacked("{k: v}", "{<<: [*, *, *, *]}", 30), "100,000 values"),
        (stacked("x" * 10_000, "[*, *, *, *, *, *, *, *, *]", 4), "10,000,000 characters"),
        (stacked("[x]", "[*]", 70), "64 levels"),
        ("[" * 65 + "x" + "]" * 65, "64 levels"),
        ("- " * 50_000, "64 levels"),
    ],
    ids=["aliases", "merges", "long text", "deep aliases", "deep", "deeper than the stack"],
)
def test_a_file_past_a_limit_is_refused_by_name(load, text, limit):
    with pytest.raises(ConformanceError, match=f"m.yaml.*{limit}"):
        load(text)
