"""formats.md, from the schemas and from the code that reads or writes each file."""

import json
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import griffe

from generators.markdown import joined, table
from vllm_conformance.families.own_traffic import prompts
from vllm_conformance.judging.clients.body import PLACEHOLDERS
from vllm_conformance.resources import SCHEMAS
from vllm_conformance.results.causes import CAUSES
from vllm_conformance.results.folder import CONTENTS
from vllm_conformance.results.trend import trend
from vllm_conformance.rollout_files import fields, jsonl, torch_file
from vllm_conformance.yaml_document import limits

Schema = dict[str, Any]

TRAINERS_RECORDS = {
    "vime, slime": ("vime", "_Sample"),
    "prime-rl's traces": ("prime_rl", "_Node"),
    "prime-rl's token exports": ("prime_rl", "_Export"),
    "NeMo-RL": ("nemo_rl", "_Line"),
}
"""Each one's module in `rollout_files`, and the class whose fields are read."""
REPORT_KEYS = "verdict clauses findings problems notes clients waivers changes settings server reference coverage audit"
FINDING_KEYS = "clause subject expected observed harm known_fault likely_cause cause exchanges rollouts"


def schema(name: str) -> Schema:
    document: Schema = json.loads((SCHEMAS / f"{name}.schema.json").read_text(encoding="utf-8"))
    return document


def code(words: Iterable[Any], between: str = ", ") -> str:
    return between.join(f"`{each}`" for each in words)


def meanings(header: str, by_key: dict[str, str]) -> str:
    return table([header, "Meaning"], [[f"`{key}`", meaning] for key, meaning in by_key.items()])


def described(value: Schema) -> str:
    """With the words that it takes, or that its items do."""
    of_items = [each for each in value.get("items", {}).get("enum", ()) if isinstance(each, str)]
    choices = (("One", value.get("enum")), ("Any", of_items))
    return " ".join([value.get("description", ""), *(f"{count} of {code(enum)}." for count, enum in choices if enum)])


def key_rows(mapping: Schema, whole: Schema, prefix: str, told: set[str]) -> Iterator[list[str]]:
    """A definition that is used twice is `told` only the first time."""
    for key, own in mapping.get("properties", {}).items():
        shared = own.get("$ref", "").rpartition("/")[2]
        value = whole.get("$defs", {}).get(shared, {}) | own
        meaning = "As above." if shared in told and "description" not in own else described(value)
        told |= {shared} - {""}
        yield [f"`{prefix}{key}`", "Required. " * (key in mapping.get("required", ())) + meaning]
        yield from key_rows(value, whole, f"{prefix}{key}.", told)
        if isinstance(named := value.get("additionalProperties"), dict):
            yield from key_rows(named, whole, f"{prefix}{key}.NAME.", told)
        yield from key_rows(value.get("items", {}), whole, f"{prefix}{key}[].", told)


def keys(mapping: Schema, whole: Schema | None = None) -> str:
    return table(["Key", "Meaning"], list(key_rows(mapping, whole or mapping, "", set())))


def source_of(module: str) -> griffe.Module:
    path = Path(str(import_module(f"vllm_conformance.{module}").__file__))
    return griffe.visit(module, path, path.read_text(encoding="utf-8"))


def docstring(thing: griffe.Object) -> str:
    return " ".join(thing.docstring.value.split()) if thing.docstring else ""


def yaml_files() -> list[str]:
    models = schema("models")
    return [
        "## YAML files",
        "Contracts, models and waivers are YAML. An unknown or repeated key is an error that names its line. A value\n"
        "is read as its key needs it, so `revision: 0012345` keeps its zeros and `stop: [no, 010]` is two strings.\n"
        f"A file may nest {limits.MOST_LEVELS} levels deep, and its aliases may repeat "
        f"{limits.MOST_REPEATED_VALUES:,} values.",
        "### Client contracts",
        "For `--client`. [Your own clients](own-clients.md) has an example.",
        keys(schema("client")),
        "These may stand as a whole value in a `body`. Any other `$word` is refused unless you quote it.",
        meanings(
            "Value",
            {name: each.meaning for name, each in PLACEHOLDERS.items()}
            | {
                "{$from: NAME.FIELD}": "A field that the earlier call `NAME` reads. `[0]` is a list's first item, and "
                "`[-1]` its last.",
                "{$join: [PART, ...]}": "The parts as one list or, if all are text, as one text.",
            },
        ),
        "### Models",
        "For `--models`. Each entry stands under `models:` and its name. [Servers](servers.md) has an example.",
        keys(models["$defs"]["entry"], models),
        "### Waivers",
        "For `--waivers`. Each is an item under `waivers:`. [Sign-off](sign-off.md) has an example.",
        keys(schema("waivers")["properties"]["waivers"]["items"]),
    ]


def prompts_file() -> list[str]:
    return [
        "## Prompts",
        "For `--prompts`. Each line is a JSON object with exactly one of these keys.",
        meanings("Key", prompts.PROMPT_KEYS),
        f"`messages` may come with {code(prompts.CHAT_KEYS, ' and ')}. Other keys are ignored.\n"
        f"The file may be up to {prompts.MOST_BYTES >> 20} MiB. Of more than {prompts.MOST_LINES:,} lines, a run "
        "sends that many, drawn by `--seed`.",
    ]


def rollout_files() -> list[str]:
    rollout = schema("rollout")
    records = {name: source_of(f"rollout_files.{module}")[kind] for name, (module, kind) in TRAINERS_RECORDS.items()}
    return [
        "## Rollouts",
        f"For [`audit`](audit.md). {rollout['description']}",
        keys(rollout),
        f"A file may be of any size, a line up to {jsonl.LONGEST_LINE >> 20} MiB, and a rollout up to "
        f"{fields.MOST_TOKENS:,} tokens with its prompt.",
        "### Trainers' files",
        table(
            ["File", "Keys that are read", "Notes"],
            [[name, code(record.attributes), docstring(record)] for name, record in records.items()],
        ),
        f"A `.pt` file may be up to {torch_file.MOST_BYTES >> 30} GiB, with {torch_file.MOST_PICKLED_BYTES >> 20} MiB "
        "of lists and text. It is refused if it holds anything\nbut tensors, numpy arrays and plain Python values. "
        "vime's `.straw.json` archives are not read.",
    ]


def results() -> list[str]:
    report, answer = source_of("results.report"), source_of("results.answer")["Answer"]
    told = {"answer": docstring(answer["sentence"]), "next_steps": docstring(answer["next_steps"])}
    return [
        "## The run folder",
        meanings("Name", CONTENTS),
        "### report.json",
        "These are its main keys. `schemas/report.schema.json` has all of them, and later releases may add more.",
        meanings("Key", told | {key: docstring(report["Report"][key]) for key in REPORT_KEYS.split()}),
        meanings("In a finding", {key: docstring(report["Finding"][key]) for key in FINDING_KEYS.split()}),
        "### Causes",
        "A finding's `cause` is one of these words, or null if none fits.",
        meanings("Cause", CAUSES),
        "## trend.json",
        "[`trend`](nightly.md) writes it beside its page.",
        meanings("Key", trend.KEYS),
    ]


def wire_schemas() -> list[str]:
    return [
        "## vLLM's requests and replies",
        "Most files in [`schemas/`](../schemas) describe vLLM's own requests, replies and stream chunks in JSON\n"
        "Schema 2020-12. Each file's title names its releases. Any validator can use them, if it finds\n"
        "`common.schema.json` beside them:",
        "```python\n"
        "import json, pathlib, jsonschema_rs\n\n"
        'path = pathlib.Path("schemas/generate-response-0.32.schema.json").resolve()\n'
        "jsonschema_rs.validate(json.loads(path.read_text()), reply, base_uri=path.as_uri())\n"
        "```",
        "The reply schemas require only what clients depend on, and allow unknown fields. They say nothing about\n"
        "counts or order. Unlike this tool, a stock validator takes `1.0` for a token id, and may take NaN too.",
    ]


def page() -> str:
    introduction = "The keys of the files that you write or read. Made by `python docs/generate.py formats`."
    sections = [*yaml_files(), *prompts_file(), *rollout_files(), *results(), *wire_schemas()]
    return joined(["# File formats", introduction, *sections])
