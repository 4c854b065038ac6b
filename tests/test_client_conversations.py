"""Contracts that stream, and that feed one reply into the next call."""

import json
import re
import shutil
from dataclasses import asdict, replace

import pytest
from made_up import TARGET, exchange, target
from proxy import Hangup, Raw, pieces_of, proxy
from runs import COMMAND, RELEASED_RUN, call

from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.clients.assess import assess
from vllm_conformance.judging.clients.contract import CALL_HEADER, Call, Contract, Read, load_contract, shipped_files
from vllm_conformance.judging.clients.references import UnusableError
from vllm_conformance.resources import DATA_ROOT
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.report import EDITION, Report
from vllm_conformance.wire.exchange import read_exchanges
from vllm_conformance.wire.request import PATHS

EXAMPLE = (DATA_ROOT / "examples" / "my-agent.yaml").read_text()
REFERENCE = '"turn1.choices[0].token_ids"'
CHAT = """
name: chat
version: 1
calls:
  - name: ask
    path: /v1/chat/completions
    body:
      messages: [&hi {role: user, content: hi}]
      chat_template_kwargs: {enable_thinking: false}
      max_tokens: 3
      ignore_eos: true
      n: 2
      stream: true
      stream_options: {include_usage: true}
    reads:
      - {field: choices, one_per: sample, breaks: raises, effect: e}
      - {field: "choices[].delta.role", chunks: first, breaks: raises, effect: e}
      - {field: "choices[].delta.content", fits: {type: string}, breaks: raises, effect: e}
      - {field: usage.completion_tokens, chunks: last, fits: {const: 6}, breaks: raises, effect: e}
      - {field: id, chunks: every, breaks: raises, effect: e}
  - path: /v1/chat/completions
    body: {messages: [*hi, {role: assistant, content: {$from: "ask.choices[-1].delta.content"}}, *hi], max_tokens: 1}
  - {path: /no-such-route, optional: true}
"""


@pytest.fixture
def written(tmp_path):
    def write(text, name="own"):
        (path := tmp_path / f"{name}.yaml").write_text(text)
        return path

    return write


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        (REFERENCE, "trun1.token_ids", "$join", "no call is named trun1. Did you mean turn1"),
        (REFERENCE, '"turn1.choices[0].tokens"', "$join", r"no field choices\[\].tokens .*mean choices\[\].token_ids"),
        (REFERENCE, '"turn1.choices[].token_ids"', "$join", "a number in each"),
        (REFERENCE, "turn1", "$join", "a call's name and a field"),
        (REFERENCE, "[1]", "$join", "a call's name and a field"),
        (REFERENCE, f"{REFERENCE}, default: 1", "$join", "the only key"),
        (REFERENCE, "turn2.usage", "$join", "turn2 is this very call"),
        ("token_ids: $prompt", "token_ids: {$from: turn2.usage}", "turn2.usage", "turn2 is a later call"),
        ("name: turn2", "name: turn1 # twice", "# twice", "also named turn1"),
        ("$from", "$From", "$join", r"Did you mean \$from"),
        (f"{{$from: {REFERENCE}}}", '"$turn1.choices[0].token_ids"', "$join", r"sent as text. Write \{\$from"),
        ("token_ids: $prompt", "token_ids: {$join: []}", "$join", "a list of parts"),
        ("$stop_id", "$stopid", "$join", "not filled in"),
        ("stream: true", "stream: false", "name: turn2", "gets no stream"),
        ("turn2\n    path: /inference/v1/generate", "turn2\n    path: /v1/responses", "name: turn2", "of the paths"),
    ],
)
def test_a_call_that_could_never_be_made_is_refused_with_its_line(written, old, new, line, cause):
    text = EXAMPLE.replace(old, new)
    number = text[: text.index(line)].count("\n") + 1
    with pytest.raises(ConformanceError, match=f"own.yaml, line {number}: .*{cause}"):
        load_contract(written(text))


def taking(written, body):
    first = "{name: a, path: /x, reads: [{field: 'f[]', breaks: raises, effect: e}]}"
    second = f"{{path: /v1/completions, body: {{{body}}}}}"
    return load_contract(written(f"name: own\nversion: 1\ncalls: [{first}, {second}]")).calls[1]


@pytest.mark.parametrize(
    ("body", "found", "sent"),
    [
        ("prompt: {$join: [7, {$from: a.f}, [8]]}", [1, 2], {"prompt": [7, 1, 2, 8]}),
        ("prompt: [{$from: a.f}]", [1, 2], {"prompt": [[1, 2]]}),
        ("prompt: {$from: 'a.f[-1]'}", ["a", "$prompt"], {"prompt": "$prompt"}),
        ("prompt: p, suffix: {$join: [no, {$from: 'a.f[0]'}, 1]}", ["t"], {"prompt": "p", "suffix": "not1"}),
        ("prompt: p, cache_salt: {$from: 'a.f[0]'}", [None], {"prompt": "p"}),
    ],
)
def test_what_a_call_takes_is_sent_as_it_came(written, body, found, sent):
    assert taking(written, body).request(TARGET, {"a": {"f": found}}).body("model") == {"model": "model"} | sent


@pytest.mark.parametrize(
    ("body", "found", "cause"),
    [
        ("prompt: {$from: 'a.f[0]'}", [], "missing"),
        ("prompt: {$from: 'a.f[0]'}", "text", "missing"),
        ("prompt: {$from: 'a.f[0]'}", [5], "prompt would be 5"),
        ("prompt: {$join: [7, {$from: a.f}]}", None, "null"),
        ("prompt: {$from: a.f}", [float("nan")], "JSON cannot carry"),
        ("prompt: {$from: a.f}", "\ud800", "JSON cannot carry"),
    ],
)
def test_a_value_that_makes_no_request_is_not_sent(written, body, found, cause):
    with pytest.raises(UnusableError) as raised:
        taking(written, body).request(TARGET, {"a": {"f": found}})
    assert cause in raised.value.observed


def test_a_call_has_the_mark_that_it_had_in_the_first_release():
    assert Call("/x", {"prompt": "$a.b"}, {"h": "1"}, name="a").mark == "060af270ac72"


def test_a_call_after_another_first_call_has_another_mark(written):
    one, other = (load_contract(written(EXAMPLE.replace("logprobs: 1", each, 1))) for each in ("seed: 1", "seed: 2"))
    assert one.calls[1].body == other.calls[1].body
    assert one.calls[1].mark != other.calls[1].mark


def assessed(folder, calls, responses, facts=TARGET):
    """On a recording in which the first calls got these bodies."""
    (folder := RunFolder(folder)).exchanges.mkdir()
    with (folder.exchanges / "main.jsonl").open("w") as file:
        for each, response in zip(calls, responses, strict=False):
            sent = {"path": each.path, "request": each.request(facts).body("m"), "headers": {CALL_HEADER: each.mark}}
            print(json.dumps(vars(replace(exchange({}, []), response=response, **sent))), file=file)
    return assess([Contract("own", "1", calls)], ["own"], folder, Report({}), facts)[0]


def events(*chunks):
    return "".join(f"data: {each if isinstance(each, str) else json.dumps(each)}\n\n" for each in chunks)


def piece(index=0, **fields):
    return {"choices": [{"index": index, **fields}]}


def streamed(*reads, **options):
    return Call(PATHS["generate"], {"token_ids": [7], "stream": True}, reads=list(reads), **options)


STREAM = events(
    piece(delta={"role": "assistant", "tool_calls": [{"index": 0, "id": "c", "function": {"arguments": "{"}}]})
    | {"prompt_token_ids": [7]},
    piece(1, token_ids=[4], logprobs={"content": [{"id": 4}]}, finish_reason="stop", text="x"),
    piece(token_ids=[1, 2], logprobs={"content": [{"id": 1}]}, finish_reason=None, text="a"),
    piece(token_ids=[3], logprobs={"content": [{"id": 2}, {"id": 3}]}, text="b") | {"prompt_token_ids": [7]},
    piece(delta={"tool_calls": [{"index": 0, "function": {"arguments": "}"}}]}, finish_reason="stop", text=None),
    {"choices": [], "usage": {"completion_tokens": 4}},
    "[DONE]",
)


@pytest.mark.parametrize(
    ("field", "demands", "works"),
    [
        ("choices[].text", {"fits": {"enum": ["ab", "x"]}}, True),
        ("choices[].logprobs.content[].id", {"names_token": "{}"}, True),
        ("choices[].logprobs.content", {"one_per": "token"}, True),
        ("choices[].logprobs.content", {"one_per": "token", "chunks": "with_tokens"}, False),
        ("choices[].logprobs.content", {"chunks": "with_tokens"}, True),
        ("choices[].logprobs.content", {"chunks": "every"}, False),
        ("choices[].index", {"chunks": "every"}, True),
        ("choices[].finish_reason", {"chunks": "last"}, True),
        ("choices[].finish_reason", {"chunks": "first"}, False),
        ("choices[].routed_experts", {}, False),
        (
            "choices",
            {"fits": {"contains": {"properties": {"delta": {"required": ["role"]}}, "required": ["delta"]}}},
            True,
        ),
        ("prompt_token_ids", {"one_per": "prompt_token"}, True),
        ("prompt_token_ids", {"chunks": "first"}, True),
        ("prompt_token_ids", {"chunks": "last"}, False),
        ("usage.completion_tokens", {}, True),
        ("usage.completion_tokens", {"chunks": "last"}, True),
        ("usage.completion_tokens", {"chunks": "every"}, False),
    ],
)
def test_a_field_is_read_from_the_sum_of_the_chunks_or_from_some(tmp_path, field, demands, works):
    result = assessed(tmp_path, [streamed(Read(field, "raises", "e", **demands))], [STREAM])
    assert result.status == ("works" if works else "broken"), result


def test_the_pieces_of_a_tool_call_add_up(tmp_path):
    one_call = {"const": [{"index": 0, "id": "c", "function": {"arguments": "{}"}}]}
    stream = events(*(each[6:] for each in STREAM.split("\n\n") if each and '"index": 1' not in each))
    read = Read("choices[].delta.tool_calls", "raises", "e", one_call)
    assert assessed(tmp_path, [streamed(read)], [stream]).status == "works"


END = piece(finish_reason="stop")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (events(END), "breaks off after event 1"),
        (events(END, "[DONE]") + "data: {", "breaks off"),
        (events(piece(), "[DONE]"), "finish reason null"),
        (events(END, piece(1), "[DONE]"), "choice 1 ends"),
        (events(piece(finish_reason="error"), "[DONE]"), '"error"'),
        (events(END, {"error": {"message": "out of memory"}}, "[DONE]"), "out of memory"),
        (events("{", END, "[DONE]"), "cannot be read"),
        (events([1], END, "[DONE]"), "no JSON object"),
        (events({"choices": "a"}, "[DONE]"), "`choices` has the wrong type"),
        (events({"choices": [1]}, "[DONE]"), "an item of `choices`"),
        (events(piece(token_ids=1), piece(token_ids=[1]), END, "[DONE]"), "`token_ids` has the wrong type"),
        (events("[DONE]"), "no choices"),
        (json.dumps(END), "no events"),
    ],
)
def test_a_stream_that_is_not_whole_breaks_the_client_once(tmp_path, body, cause):
    (breach,) = assessed(tmp_path, [streamed(Read("choices[].token_ids", "raises", "e"))], [body]).breaches
    assert cause in breach.observed


def test_a_reply_without_what_the_next_call_takes_breaks_the_client(tmp_path, written):
    second = taking(written, "prompt: {$from: 'a.f[1]'}")
    first = load_contract(tmp_path / "own.yaml").calls[0]
    (breach,) = assessed(tmp_path, [first, second], ['{"f": ["text"]}']).breaches
    assert (breach.assumption, breach.observed) == ("f[1] of a can be sent on", "it is missing")


@pytest.mark.parametrize(("others", "status"), [([Call("/health")], "works"), ([], "unchecked")])
def test_an_optional_call_that_the_server_cannot_take_is_listed(tmp_path, others, status):
    facts, calls = target(absent={"streams": "it does not stream"}), [*others, streamed(optional=True)]
    result = assessed(tmp_path, calls, ["{}"] * len(others), facts)
    assert Contract("own", "1", calls).opening_calls(facts) == others
    assert (result.status, len(result.unchecked)) == (status, 1)
    assert "it does not stream" in result.unchecked[0]


def test_what_a_shipped_contract_has_gained_since_a_run_leaves_no_gap_in_it(tmp_path):
    stored = shutil.copytree(RELEASED_RUN, tmp_path / "run")
    report = json.loads((stored / "report.json").read_text()) | {"edition": EDITION}
    vime = load_contract(shipped_files()["vime"])
    needed = [each for each in vime.relies_on if not each.optional]
    had = {each["id"] for each in report["clauses"]}
    report["clauses"] += [
        {"id": each.clause, "rule": "", "outcome": "pass"} for each in needed if each.clause not in had
    ]
    (stored / "report.json").write_text(json.dumps(report))
    for then, status in [(needed, 0), (vime.relies_on, 2)]:
        contracts = {"named": [], "others": [asdict(replace(vime, relies_on=then))]}
        (stored / "clients.json").write_text(json.dumps(contracts))
        assert call("diff", stored, stored, "--client", "vime").status == status


def named(text, name):
    """The header lets a proxy give each contract a fault of its own, so that one run shows them all."""
    text = re.sub(r"^relies_on:\n( .*\n)*|^    headers:.*\n", "", text, flags=re.MULTILINE)
    text = re.sub(r"^name: .*", f"name: {name}", text, flags=re.MULTILINE)
    return text.replace("    body:", f"    headers: {{x-name: {name}}}\n    body:")


def loses_the_end(call):
    call.edit_events = lambda events: (each for each in events if each != "[DONE]")


def fails_midway(call):
    call.edit_events = lambda events: [next(events), {"error": {"message": "the engine failed"}}, "[DONE]"]


def drops_the_connection(call):
    if call.streams:
        head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
        first = call.fetch().body.partition(b"\n")[0] + b"\n\n"
        call._client.sendall(b"%s%x\r\n%s\r\n" % (head, len(first), first))
        raise Hangup


def loses_a_chunks_logprobs(call):
    def edited(events):
        for each in pieces_of(first := next(events)):
            each["logprobs"] = None
        return [first, *events]

    call.edit_events = edited


def refuses_the_first_turn(call):
    return Raw(400) if len(call.body["token_ids"]) == 4 else None


def refuses_a_later_turn(call):
    return Raw(400) if len(call.body["token_ids"]) > 4 else None


def returns_no_choice(call):
    call.choices.clear()


def renders_no_ids(call):
    if call.path.endswith("/render"):
        del call.forward()["token_ids"]


FAULTS = {
    loses_the_end: ("vime", "no [DONE]"),
    fails_midway: ("vime", "the engine failed"),
    drops_the_connection: ("vime", "the answer broke off"),
    loses_a_chunks_logprobs: ("vime", "logprobs is null"),
    renders_no_ids: ("vime", "`token_ids` is missing"),
    refuses_the_first_turn: ("example", "HTTP 400"),
    refuses_a_later_turn: ("example", "HTTP 400"),
    returns_no_choice: ("example", "it is missing"),
}
TEXTS = {"vime": shipped_files()["vime"].read_text(), "example": EXAMPLE, "chat": CHAT}


def with_named_faults(call):
    fault = next((each for each in FAULTS if each.__name__ == call.headers.get("x-name")), None)
    return fault and fault(call)


@pytest.mark.live
def test_conversations_work_on_a_real_server_and_each_fault_breaks_one_once(run, miniature, written):
    texts = TEXTS | {fault.__name__: TEXTS[name] for fault, (name, _) in FAULTS.items()}
    clients = [f"--client={written(named(text, name), name)}" for name, text in texts.items()]
    with proxy(miniature, with_named_faults, every_path=True) as url:
        result = run("--url", url, *clients, "--only", "client", "--workers", 0)
    assert (result.status, result.report["problems"]) == (1, []), result.output
    assert result.having("pass") == {f"client.{name}" for name in TEXTS}, result.output
    judged = {each["name"]: each for each in result.report["clients"]}
    assert [len(judged[name]["unchecked"]) for name in TEXTS] == [0, 0, 1]
    findings = [each["clause"] for each in result.report["findings"]]
    for fault, (_, cause) in FAULTS.items():
        (breach,) = judged[fault.__name__]["breaches"]
        assert cause in breach["observed"]
        assert findings.count(f"client.{fault.__name__}") == 1

    recorded = list(read_exchanges(result.folder / "exchanges"))
    first, second = (each for each in recorded if each.sender == "client.example")
    output = json.loads(first.response)["choices"][0]["token_ids"]
    assert second.request["token_ids"][:-1] == first.request["token_ids"] + output
    assert sum(each.sender == "client.refuses_the_first_turn" for each in recorded) == 1
    from_the_recording = call("diff", result.folder, result.folder).output
    assert from_the_recording.count("is broken on both") == len(FAULTS)


@pytest.mark.live
@pytest.mark.extended
def test_an_upgrade_finds_a_broken_stream_and_a_replay_sends_the_conversation_again(run, miniature, written):
    with proxy(miniature, fails_midway) as url:
        words = ("--from", miniature, "--to", url, "--client", written(EXAMPLE), "--only", "client", "--workers", 0)
        upgraded = run(*words, command=(*COMMAND, "upgrade"))
        replays = [run(upgraded.folder, "--url", each, command=(*COMMAND, "replay")) for each in (url, miniature)]
    assert len(json.loads((upgraded.folder / "changes.json").read_text())["broken_clients"]) == 1, upgraded.output
    assert [each.status for each in (upgraded, *replays)] == [1, 1, 0]
