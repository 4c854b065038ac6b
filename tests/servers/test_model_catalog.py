import re

import pytest

from vllm_conformance.errors import ConformanceError
from vllm_conformance.servers import catalog
from vllm_conformance.servers.catalog import ModelEntry, load_catalog, resolve_model


@pytest.fixture
def models_file(tmp_path):
    def write(entries):
        (tmp_path / "m.yaml").write_text(f"models:\n  {entries}")
        return tmp_path / "m.yaml"

    return write


def test_built_in_hub_models_are_pinned():
    assert all(re.fullmatch("[0-9a-f]{40}", entry.revision) for entry in load_catalog().values() if entry.on_hub)


@pytest.mark.parametrize(
    ("gpus", "cpu", "name"), [(0, False, "smollm2"), (1, False, "qwen3-0.6b"), (1, True, "smollm2")]
)
def test_the_default_suits_the_machine(monkeypatch, gpus, cpu, name):
    monkeypatch.setattr(catalog, "gpu_count", lambda: gpus)
    assert resolve_model(None, cpu=cpu).name == name


@pytest.mark.parametrize("spelling", ["Qwen3-0.6B", "Qwen/Qwen3-0.6B", "qwen/qwen3-0.6b"])
def test_names_and_ids_find_their_entry(spelling):
    assert resolve_model(spelling) == load_catalog()["qwen3-0.6b"]


def test_other_ids_and_folders_need_no_entry(tmp_path, monkeypatch):
    (tmp_path / "step-4").mkdir()
    monkeypatch.chdir(tmp_path)
    assert resolve_model("owner/name") == ModelEntry("owner/name", "owner/name")
    assert resolve_model("step-4").source == str(tmp_path / "step-4")


@pytest.mark.parametrize("name", ["smolm2", "", "x" * 5000])
def test_an_unknown_name_lists_the_entries(name):
    with pytest.raises(ConformanceError, match=r"Unknown model.*smollm2"):
        resolve_model(name)


def test_folders_are_relative_to_the_file(models_file, tmp_path):
    assert resolve_model("a", models_file("a: {source: ./weights}")).source == str(tmp_path / "weights")


def test_a_new_source_replaces_the_entry(models_file):
    assert resolve_model("smollm2", models_file("smollm2: {source: a/b}")) == ModelEntry("smollm2", "a/b")


def test_other_keys_amend_the_entry(models_file):
    entry = resolve_model("smollm2", models_file("SmolLM2: {tolerance: {token: 0.5}}"))
    assert (entry.revision, entry.tolerance) == (resolve_model("smollm2").revision, {"token": 0.5})


def test_a_flag_may_share_an_item_with_its_value(models_file):
    path = models_file("""a: {source: a/b, flags: [--seed 1, '--hf-overrides {"a": 1}', -tp, 2]}""")
    assert resolve_model("a", path).flags == ("--seed", "1", "--hf-overrides", '{"a": 1}', "-tp", "2")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ("a: {gpus: 1}", "models.a: needs `source`"),
        ("{a: {source: a/b}, A: {source: a/b}}", "letter case"),
        ("smollm2: {variants: {Foo: {flags: [-a]}, foo: {flags: [-b]}}}", "variants.foo: differs from Foo"),
        ("smollm2: {variants: {'foo ': {flags: [-a]}, foo: {flags: [-b]}}}", "variants.foo: differs from foo"),
        ("smollm2: {variants: {'': {flags: [-a]}}}", "needs a name"),
    ],
)
def test_a_bad_entry_is_named(models_file, entries, message):
    with pytest.raises(ConformanceError, match=message):
        load_catalog(models_file(entries))
