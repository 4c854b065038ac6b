"""The map from upstream pull requests to clauses stays true as clauses and schemas change."""

from ruamel.yaml import YAML

from vllm_conformance.resources import SCHEMAS, SUITES
from vllm_conformance.runner.suites import all_clauses


def test_every_requirement_names_clauses_and_schemas_that_exist():
    by_source = YAML(typ="safe").load(SUITES / "upstream_requirements.yaml")
    named = {name for requirements in by_source.values() for names in requirements.values() for name in names}
    schemas = {path.name.removesuffix(".schema.json") for path in SCHEMAS.iterdir()}
    assert "finish.stop-id" in named
    assert named - schemas - {clause.id for clause in all_clauses()} == set()
