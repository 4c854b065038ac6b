import pytest

from vllm_conformance.errors import ConformanceError
from vllm_conformance.resources import SCHEMAS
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
        (CLEAN + "    requires:\n    - chat\n    - magic", r"line 6: models.a.requires\[1\]: 'magic' is not one of"),
        (CLEAN + "    tolerance: {token: .nan}", "line 4: models.a.tolerance.token: expected a finite"),
        (CLEAN + "    tolerance: {token: 0}", "line 4: models.a.tolerance.token"),
        (CLEAN + "    miniature: {architecture: qwen3}", "line 2: models.a: A miniature has no"),
        (CLEAN + "\tgpus: 1", "line 4: not valid YAML.*Replace tabs"),
        (CLEAN + "    gpus: !!python/name:os.getcwd", "line 4: not valid YAML"),
        (CLEAN + "\x1a", "line 4: remove the character"),
        (CLEAN.encode("cp1252"), "line 3: not UTF-8"),
        ("models: &a {b: *a}", "contains itself"),
    ],
)
def test_a_broken_file_names_the_place(load, content, message):
    with pytest.raises(ConformanceError, match=message):
        load(content)
