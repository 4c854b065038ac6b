"""The good documents are a real vLLM 0.32.0's replies for SmolLM2; the others are edits of them."""

import copy
import json
import math
import re
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from referencing import Registry, Resource

from vllm_conformance.resources import SCHEMAS
from vllm_conformance.wire.schemas import SchemaProblem, check, check_all, first_problem, unknown_fields

RECORDED = json.loads(Path(__file__).with_name("replies-0.32.0.json").read_text())
ABSENT = object()
ENTRY = "choices[0].logprobs.content[0]"


def edited(document, path, value):
    document = parent = copy.deepcopy(document)
    *steps, last = (int(index) if index else key for index, key in re.findall(r"\[(\d+)]|([^.[]+)", path))
    for step in steps:
        parent = parent[step]
    if value is ABSENT:
        del parent[last]
    else:
        parent[last] = value
    return document


def before_0_32(reply):
    def label(entry):
        return {"token": f"token_id:{entry['token_id']}", "logprob": entry["logprob"], "bytes": None}

    [choice] = reply["choices"]
    content = [label(e) | {"top_logprobs": list(map(label, e["top_logprobs"]))} for e in choice["logprobs"]["content"]]
    kept = {field: choice[field] for field in ("index", "token_ids", "finish_reason")}
    return {"request_id": reply["request_id"], "choices": [kept | {"logprobs": {"content": content}}]}


def derendered(reply, field):
    parsed = {field: {"role": "assistant"}, "token_ids": None, "logprobs": None, "finish_reason": "tool_calls"}
    return reply | {"output_mode": "derender", "choices": [{"index": 0, **parsed}]}


GOOD = {
    name + (f"#{index}" if index else ""): (exchange["schema"], reply)
    for name, exchange in RECORDED.items()
    for index, reply in enumerate(exchange["replies"])
}
GOOD |= {
    "old": ("generate-response-0.21", before_0_32(GOOD["generate"][1])),
    "old-stream": ("generate-chunk-0.21", before_0_32(GOOD["generate-stream"][1])),
    "derender": ("generate-response-0.32", derendered(GOOD["generate"][1], "message")),
    "derender-stream": ("generate-chunk-0.32", derendered(GOOD["generate-stream"][1], "delta")),
    "generate-request": ("generate-request", RECORDED["generate-stream"]["request"]),
    "chat-request": ("chat-request", RECORDED["chat-stream"]["request"]),
}

HARMLESS = [
    ("generate", "usage", ABSENT),
    ("generate", "model", ABSENT),
    ("generate", "output_mode", ABSENT),
    ("generate", "choices[0].stop_reason", "\n"),
    ("generate", "choices[0].token_ids", []),
    ("generate", "choices[0].logprobs", None),
    ("generate", f"{ENTRY}.logprob", 17.5),
    ("generate", f"{ENTRY}.rank", None),
    ("generate", "kv_transfer_params", {"any": {"thing": 1}}),
    ("old-stream", "choices[0].finish_reason", ABSENT),
    ("chat", f"{ENTRY}.top_logprobs", []),
    ("chat", "choices[0].routed_experts", [[[0, 3]]]),
    ("chat", "choices[0].routed_experts", "AAAA"),
    ("error", "error.code", "invalid_request_error"),
    ("generate-request", "sampling_params", {}),
    ("generate-request", "sampling_params.logit_bias", {"7": -100}),
    ("chat-request", "messages[0].name", "someone"),
    ("chat-request", "temperature", None),
]
BROKEN = [
    *(
        (name, "choices[0].token_ids[0]", value)
        for name in ("generate", "generate-text", "generate-stream", "old", "old-stream", "chat", "completions")
        for value in (True, 1.0, -1, "3")
    ),
    *(
        (name, f"{ENTRY}.logprob", value)
        for name in ("generate", "old", "chat")
        for value in (math.nan, -math.inf, None)
    ),
    *(
        (name, "choices[0].finish_reason", value)
        for name in ("generate", "generate-text", "derender", "old", "chat", "completions")
        for value in (None, "eos", "error", ABSENT)
    ),
    *((name, "choices", []) for name in ("generate", "old", "chat", "completions")),
    *((name, "choices[0].token_ids", None) for name in ("generate", "generate-stream", "old", "old-stream")),
    ("generate", "choices[0].index", ABSENT),
    ("generate", "choices[0].finish_reason", "tool_calls"),
    ("generate", "output_mode", "ids"),
    ("generate", f"{ENTRY}.top_logprobs[1].token_id", ABSENT),
    ("generate", f"{ENTRY}.rank", 0),
    ("generate", "prompt_logprobs[1].357.logprob", "-1"),
    ("generate", "prompt_logprobs[1]", {"it": {"logprob": -1.0}}),
    ("generate", "usage.completion_tokens", None),
    ("generate-text", "choices[0].text", ABSENT),
    ("derender", "choices[0].message", ABSENT),
    ("derender-stream", "choices[0].delta", ABSENT),
    ("old", f"{ENTRY}.token", "token_id:314\n"),
    ("old", f"{ENTRY}.top_logprobs[0].token", " is"),
    ("chat", "usage", None),
    ("chat", f"{ENTRY}.bytes[0]", 256),
    ("chat-stream", "choices[0].delta", ABSENT),
    ("chat-stream#1", "object", "chat.completion"),
    ("completions", "choices[0].logprobs.token_logprobs[1]", math.nan),
    ("error", "error.message", ABSENT),
    ("generate-request", "token_ids", []),
    ("generate-request", "sampling_params", ABSENT),
    ("generate-request", "sampling_params.top_p", 0),
    ("generate-request", "sampling_params.temperature", math.nan),
    ("generate-request", "sampling_params.n", 2),  # the request is greedy
    ("generate-request", "cache_salt", "a/b"),
    ("chat-request", "logprobs", 2),
    ("chat-request", "logprobs", False),  # it asks for top_logprobs
    ("chat-request", "stream", False),  # it has stream_options
    ("chat-request", "presence_penalty", 2.5),
]


@pytest.mark.parametrize("name", GOOD)
def test_good_document_conforms_and_has_only_listed_fields(name):
    assert first_problem(*GOOD[name]) is None
    assert unknown_fields(*GOOD[name]) == set()


@pytest.mark.parametrize(("name", "path", "value"), HARMLESS)
def test_harmless_edit_raises_no_alarm(name, path, value):
    schema, document = GOOD[name]
    assert first_problem(schema, edited(document, path, value)) is None
    assert unknown_fields(schema, edited(document, path, value)) == set()


@pytest.mark.parametrize(("name", "path", "value"), BROKEN)
def test_breaking_edit_is_found_where_it_was_made(name, path, value):
    schema, document = GOOD[name]
    assert first_problem(schema, edited(document, path, value)).path == path


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        *(each for each in BROKEN + HARMLESS if each[2] not in (math.nan, -math.inf) and "request" not in each[0]),
        ("generate", "choices[0].extra", 1),
        ("generate", "prompt_logprobs[1].357.rank", 1.0),
        ("generate", "request_id", "\ud800"),
    ],
)
def test_the_fast_path_agrees_with_the_slow_one(name, path, value):
    schema, good = GOOD[name]
    assert check(schema, good) == frozenset()
    bad = edited(good, path, value)
    due = first_problem(schema, bad) or unknown_fields(schema, bad)
    assert check(schema, bad) == check_all(schema, [good, bad, good]) == due


@pytest.mark.parametrize(("old", "new"), [("old", "generate"), ("old-stream", "generate-stream")])
def test_dialects_refuse_each_others_logprobs(old, new):
    assert first_problem(GOOD[new][0], GOOD[old][1]) == SchemaProblem(f"{ENTRY}.token_id", "present", "missing")
    assert first_problem(GOOD[old][0], GOOD[new][1]) == SchemaProblem(f"{ENTRY}.token", "present", "missing")


@pytest.mark.parametrize("schema", sorted({schema for schema, _ in GOOD.values()}))
@pytest.mark.parametrize("document", [None, [], "text", 1])
def test_a_body_must_be_an_object(schema, document):
    assert first_problem(schema, document) == SchemaProblem("(body)", "an object", json.dumps(document))
    assert unknown_fields(schema, document) == set()


@pytest.mark.parametrize(
    ("params", "path", "expected", "observed"),
    [
        ({"seed": 1.0}, "seed", "an integer or null", "1.0"),
        ({"top_p": 0}, "top_p", "more than 0", "0"),
        ({"n": "x" * 99}, "n", "an integer", '"' + "x" * 56 + "..."),
        ({"logit_bias": {"a": 1}}, "logit_bias", "every key to be a string matching ^[0-9]+$", '"a"'),
        ({"prompt_logprob_token_ids": [[1, True]]}, "prompt_logprob_token_ids[0][1]", "an integer", "true"),
        ({"prompt_logprob_token_ids": [None]}, "prompt_logprob_token_ids[0]", "an integer or a list", "null"),
    ],
)
def test_problem_is_specific_and_readable(params, path, expected, observed):
    problem = first_problem("generate-request", {"token_ids": [1], "sampling_params": params})
    assert problem == SchemaProblem(f"sampling_params.{path}", expected, observed)


@pytest.mark.parametrize(
    ("path", "reported"),
    [
        ("extra", "extra"),
        ("choices[0].text", "choices[].text"),  # listed for text mode only
        (f"{ENTRY}.top_logprobs[1].extra", "choices[].logprobs.content[].top_logprobs[].extra"),
        ("prompt_logprobs[1].357.extra", "prompt_logprobs[].*.extra"),
    ],
)
def test_added_field_is_drift_and_not_a_problem(path, reported):
    schema, document = GOOD["generate"]
    assert first_problem(schema, edited(document, path, {"inner": 1})) is None
    assert unknown_fields(schema, edited(document, path, {"inner": 1})) == {reported}


def test_files_work_with_a_stock_validator():
    files = {path.name: json.loads(path.read_text()) for path in SCHEMAS.glob("*.schema.json")}
    registry = Registry().with_resources((name, Resource.from_contents(schema)) for name, schema in files.items())
    for schema in files.values():
        Draft202012Validator.check_schema(schema)
    for name, document in GOOD.values():
        validator = Draft202012Validator({"$ref": f"{name}.schema.json"}, registry=registry)
        validator.validate(document)
        assert not validator.is_valid({})
