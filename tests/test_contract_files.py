"""A contract's file means what it seems to say, or is refused."""

import json
import shutil

import pytest
from made_up import TARGET
from runs import RELEASED_RUN, call

from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.clients.contract import client_clause, load_contract, shipped
from vllm_conformance.judging.clients.fits import fits
from vllm_conformance.judging.stored_run import StoredRun


@pytest.fixture
def load(tmp_path):
    def load(body="", fits="{}", call="", read="", rest=""):
        (tmp_path / "own.yaml").write_text(
            f"name: own\nversion: 1\ncalls:\n- {{path: /x, {call}\n   body: {{{body}}},\n"
            f"   reads: [{{field: f, breaks: raises, effect: e, {read} fits: {fits}}}]}}\n{rest}"
        )
        return load_contract(tmp_path / "own.yaml")

    return load


def relying(unless):
    return f"relies_on:\n- {{clause: a.b, breaks: silent, effect: e, unless: {unless}}}"


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ("{Type: string}", "fits.Type: .*did you mean type"),
        ("{type: number, maximun: 0}", "did you mean maximum"),
        ("{items: {anyOf: [{properties: {a: {MINITEMS: 1}}}]}}", r"anyOf\[0\].properties.a.MINITEMS: .*minItems"),
        ("{if: {type: object}, else: {not: {logprob: {type: number}}}}", "under `properties`"),
        ("{type:string}", "no keyword"),
        ("{type: array, minLength: 1}", "only the type string"),
        ("{type: string, allOf: [{maximum: 0}]}", "only the type number"),
        ("{then: {type: string}}", "without `if`"),
        ("{if: {type: string}}", "without `then` or `else`"),
        ("{minContains: 2}", "without `contains`"),
        ("{type: string, nullable: true}", 'add "null"'),
        ("{dependencies: {a: [b]}}", "dependentRequired"),
        ("{items: {$dynamicRef: '#a'}}", "stand alone"),
        ("{type: real, maximum: 0}", "no JSON Schema"),
        ("{properties: [a], items: 5, allOf: 1, type: {}}", "no JSON Schema"),
        ("{pattern: '('}", "no JSON Schema"),
        ("{pattern: 'a{99999999999999999999}'}", "no regular expression"),
        ("{maximum: .nan}", "finite"),
        ("{not: {const: $stop_id}}", "not filled in"),
        ("{not: " * 150 + "{}" + "}" * 150, "more than 64 levels"),
        ("{allOf: [&a {allOf: [&b {}" + ", *b" * 40 + "]}" + ", *a" * 40 + "]}", "more than 1,000 schemas"),
    ],
    ids=lambda text: text[:40],
)
def test_a_keyword_that_would_check_nothing_is_refused(load, schema, cause):
    with pytest.raises(ConformanceError, match=f"own.yaml, line 6.*{cause}"):
        load(fits=schema)


def test_one_per_makes_the_value_a_list(load):
    with pytest.raises(ConformanceError, match="only the type number"):
        load(read="one_per: sample,", fits="{maximum: 0}")


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "title": "t", "description": "as in $prompt", "$comment": "c", "x-ours": {"a": 1}},
        {"properties": {"Type": {"const": {"maximun": 0}}, "$ref": True}, "default": {"a": 1}, "examples": [{"b": 2}]},
        {"type": ["integer", "string"], "maximum": 0, "minLength": 1, "enum": [1, "a", None, True]},
        {"type": "array", "items": {"maximum": 0}, "contains": {"const": 0}, "minContains": 2},
        json.loads('{"items": ' * 58 + "{}" + "}" * 58),
    ],
)
def test_a_valid_schema_loads_unchanged(load, schema):
    contract = load(fits=json.dumps(schema))
    assert (contract.calls[0].reads[0].fits, contract.notes) == (schema, [])


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("{type: string, enum: [no, 010, 1.10]}", {"type": "string", "enum": ["no", "010", "1.10"]}),
        ("{type: boolean, const: no}", {"type": "boolean", "const": False}),
        ("{type: [integer, null], enum: [010, null]}", {"type": ["integer", "null"], "enum": [10, None]}),
        ("{uniqueItems: yes, maxItems: '2', items: no}", {"uniqueItems": True, "maxItems": 2, "items": False}),
        ("{required: [on, 1], pattern: 007}", {"required": ["on", "1"], "pattern": "007"}),
        ("{required: 007}", {"required": ["007"]}),
    ],
)
def test_a_schema_is_read_as_it_was_meant(load, typed, meant):
    contract = load(fits=typed)
    assert (json.dumps(contract.calls[0].reads[0].fits), contract.notes) == (json.dumps(meant), [])


def test_a_format_is_checked():
    assert (fits({"format": "date"}, "2027-01-05"), fits({"format": "date"}, "soon")) == (True, False)


@pytest.mark.parametrize(
    ("parts", "note"),
    [
        ({"fits": "{type: integer, format: int64}"}, "fits.format is not checked"),
        ({"fits": "{description: d}"}, "any value fits"),
        ({"fits": "{enum: [yes]}"}, 'enum[0]: yes is read as "yes"'),
        ({"body": "ours: off"}, "body.ours: off is read as false"),
    ],
)
def test_what_is_guessed_or_left_out_gets_a_note(load, parts, note):
    [only] = load(**parts).notes
    assert note in only


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("stop: [no, 010, 12:30]", {"stop": ["no", "010", "12:30"]}),
        ("stop: [0x1F, 1_0, 1.10, 1e3]", {"stop": ["0x1F", "1_0", "1.10", "1e3"]}),
        ("bad_words: [.inf, ~, =, <<]", {"bad_words": [".inf", "~", "=", "<<"]}),
        ("sampling_params: {stop: Off, seed: 010}", {"sampling_params": {"stop": "Off", "seed": 10}}),
        ("messages: [{content: yes}, {content: null}]", {"messages": [{"content": "yes"}, {"content": None}]}),
        ("prompt: 42, stop: null, max_tokens: 1_000", {"prompt": "42", "stop": None, "max_tokens": 1000}),
        ("prompt: [[08, 5]], ours: [007, 1:30.5, 7]", {"prompt": [[8, 5]], "ours": ["007", "1:30.5", 7]}),
        ("echo: on, kwargs: {enable_thinking: no}", {"echo": True, "kwargs": {"enable_thinking": False}}),
        ("stop: [$5, $$, '$END', costs $price]", {"stop": ["$5", "$$", "$END", "costs $price"]}),
        ("schema: {$ref: '#/$defs/a', $schema: s}", {"schema": {"$ref": "#/$defs/a", "$schema": "s"}}),
    ],
)
def test_a_body_is_sent_as_it_reads(load, typed, sent):
    contract = load(body=typed)
    assert (json.dumps(contract.calls[0].body), contract.notes) == (json.dumps(sent), [])


def test_a_call_that_is_meant_to_be_refused_keeps_its_wrong_types(load):
    [refused] = load(call="status: '400',", body="stop: [5, true, no]").calls
    assert (refused.status, refused.body) == (400, {"stop": [5, True, "no"]})


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"body": "prompt: $Prompt"}, r"body.prompt: .*Only \$prompt"),
        ({"body": "a: {b: ['${stop_ids}']}"}, r"body.a.b\[0\]: .*Only \$stop_id"),
        ({"body": "prompt: '$PROMPT'"}, "whole value"),
        ({"body": "prompt: $question"}, "no placeholder"),
        ({"body": "token_ids: '$tokens'"}, "no placeholder"),
        ({"body": "logit_bias: {$stop_id: 100}"}, "as a key"),
        ({"call": "headers: {X-Id: $stop_id},"}, "not filled in"),
        ({"call": "headers: {X-Id: a, x-id: b},"}, "differs from X-Id only in letter case"),
        ({"rest": relying("[min-token-refused]")}, "unless: .*Did you mean min-tokens-refused"),
    ],
)
def test_a_name_that_would_do_nothing_is_refused(load, parts, cause):
    with pytest.raises(ConformanceError, match=rf"own.yaml, line \d.*{cause}"):
        load(**parts)


@pytest.mark.parametrize("text", ["Explain echo $PROMPT", "Repeat ${overlong_text} twice", "$prompt and more"])
def test_a_placeholder_inside_longer_text_is_sent_as_text_with_a_note(load, text):
    contract = load(body=f'prompt: "{text}", "{text}": 1')
    assert contract.calls[0].request(TARGET).body("model")["prompt"] == text
    (note,) = contract.notes
    assert "body.prompt: $" in note


def test_lists_may_be_empty_or_have_one_bare_item(load):
    contract = load(call="headers: , status: 200.0,", rest=relying("Min-Tokens-Refused") + "\nnotes:")
    assert (contract.relies_on[0].unless, contract.notes, contract.calls[0].headers) == (["min-tokens-refused"], [], {})


def test_a_client_that_asks_for_prompt_logprobs_needs_them():
    needs = {contract.name: client_clause(contract).needs for contract in shipped()}
    assert (needs["prime-rl"], needs["aiperf"]) == (("prompt_logprobs",), ())


def test_a_stored_run_opens_with_what_a_file_may_no_longer_hold(tmp_path):
    stored = shutil.copytree(RELEASED_RUN, tmp_path / "run")
    read = {"field": "data", "breaks": "raises", "effect": "e", "fits": {"Type": "string"}}
    calls = [{"path": "/x", "body": {"prompt": "$Prompt", "stop": [False, 8, 750]}, "reads": [read]}]
    relies_on = [{"clause": "finish.stop-id", "breaks": "raises", "effect": "e", "unless": ["no-such-fault"]}]
    contract = {"name": "old", "version": "1", "calls": calls, "relies_on": relies_on}
    (stored / "clients.json").write_text(json.dumps({"named": [], "others": [contract]}))
    report = json.loads((stored / "report.json").read_text())
    report["waivers"] = [{"clause": "client.prme-rl", "reason": "r", "expires": "2999-01-01"}]
    (stored / "report.json").write_text(json.dumps(report))

    assert StoredRun.open(stored).contracts.others[0].calls[0].body == calls[0]["body"]
    assert call("diff", stored, stored).status == 0
