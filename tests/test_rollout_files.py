"""Our own format, damaged lines, and files that are of no use."""

import gzip
import json
import math
import os
import threading
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from audits import audit_of
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from vllm_conformance.cli import main
from vllm_conformance.errors import ConformanceError
from vllm_conformance.resources import SCHEMAS
from vllm_conformance.rollout_files import fields, jsonl, own
from vllm_conformance.rollout_files.reading import read_file, read_records
from vllm_conformance.rollout_files.rollout import Damage, Rollout
from vllm_conformance.wire.npy import encode_array
from vllm_conformance.wire.routing import decode_routing

SCHEMA = json.loads((SCHEMAS / "rollout.schema.json").read_text())
GOOD = {"prompt_token_ids": [1, 2], "token_ids": [3, 4, 5], "logprobs": [-0.5, -1.5, -2]}
ROUTING = [[[0, 1], [2, 300]]] * 4


def line(**changes):
    return json.dumps(GOOD | changes).encode()


@pytest.fixture
def read(tmp_path):
    def read(*lines):
        (path := tmp_path / "rollouts.jsonl").write_bytes(b"\n".join(lines))
        return list(read_file(path))

    return read


def test_every_key_is_read(read):
    (rollout,) = read(
        line(
            id="a",
            finish_reason=" Stop",
            loss_mask=[1, False, 1.0],
            logprobs=[-0.5, None, -2],
            trainer_logprobs=[-1, None, -3],
            routed_experts=ROUTING,
            sampling_params={
                "temperature": 0.5,
                "top_p": None,
                "max_new_tokens": 9,
                "extra_body": {"top_k": -1},
                "x": 1,
            },
            reward=1,
        )
    )
    assert (rollout.id, rollout.finish_reason, rollout.trainer, rollout.line) == ("a", "stop", None, 1)
    assert (rollout.prompt_ids, rollout.token_ids, rollout.trained.tolist()) == ([1, 2], [3, 4, 5], [0, 2])
    assert (rollout.logprobs[[0, 2]].tolist(), rollout.trainer_logprobs[[0, 2]].tolist()) == ([-0.5, -2], [-1, -3])
    assert rollout.sampling_params == {"temperature": 0.5, "max_tokens": 9, "top_k": 0}
    assert decode_routing(rollout.routed_experts).tolist() == ROUTING


def test_routing_in_base64_is_left_to_the_routing_rules(read):
    encoded = encode_array(np.array(ROUTING))
    assert [each.routed_experts for each in read(line(routed_experts=encoded), line(routed_experts="?"))] == [
        encoded,
        "?",
    ]


@pytest.mark.parametrize("logprobs", [[math.nan, -math.inf, 3.0], [None] * 3, [-1.0], [-1.0] * 4, [], None])
def test_wrong_logprobs_are_the_engines_fault_and_no_damage(read, logprobs):
    np.testing.assert_equal(read(line(logprobs=logprobs), line())[0].logprobs, np.array(logprobs or [], float))


DAMAGED = {
    b"not json": "not JSON",
    b"\xff\xfe\x00 garbage": "not UTF-8",
    line(id="x").replace(b"x", b"\xe9"): "not UTF-8",
    line()[:-9]: "cut short",
    line() + line(): "extra data",
    b"\x00" * 9: "not JSON",
    line() + b"\r" + line(): "LF or CRLF",
    b"[": "begins a JSON array",
    b"[1, 2]": "not a JSON object",
    b"[" * 100_000: "nested too deeply",
    line(token_ids=[7]).replace(b"7", b"7" * 5000): "too many digits",
    b"{}": "no token ids",
    b'{"prompt_token_ids": [1], "token_ids": [2]}': "it has no logprobs",
    b'{"logprobs": [-1], "token_ids": [2]}': "it has no prompt_token_ids",
    line(token_ids=[3, 4.0, 5]): "token_ids[1] is not valid: expected int, got float",
    line(token_ids=[3, True, 5]): "token_ids[1]",
    line(token_ids=[3, 4, 10**30]): "token_ids[2]",
    line(token_ids="345"): "token_ids is not valid",
    line(prompt_token_ids=[-1]): "prompt_token_ids[0]",
    line(prompt_token_ids=[]): "prompt is empty",
    line(logprobs=[-1, "-2", -3]): "logprobs[1]",
    line(logprobs=[-1, -(10**400), -3]): "logprobs[1]",
    line(loss_mask=[1, 1]): "loss_mask has 2 values for 3 tokens",
    line(loss_mask=[1, 2, 1]): "loss_mask[1] is 2",
    line(trainer_logprobs=[-1]): "trainer_logprobs has 1 values",
    line(id=["a"]): "id is not valid",
    line(finish_reason=3): "finish_reason is not valid",
    line(routed_experts=[[[1, 2], [3]]]): "rows differ in size",
    line(routed_experts=[[[0.5]]]): "no list of integers",
    line(sampling_params={"temperature": "hot"}): "temperature must be a finite number",
    line(sampling_params={"temperature": math.nan}): "NaN",
    line(sampling_params={"top_p": 0}): "top_p must be more than 0",
    line(sampling_params={"top_k": 2.5}): "top_k must be an integer",
    line(sampling_params={"logit_bias": {"a": 1}}): "logit_bias",
}


@pytest.mark.parametrize(("damaged", "cause"), DAMAGED.items(), ids=range(len(DAMAGED)))
def test_a_damaged_line_is_named_with_its_cause(read, damaged, cause):
    found = read(damaged, b"", line(), damaged, line(), damaged)
    assert [(type(each), each.line) for each in found] == [
        (Damage, 1),
        (Rollout, 3),
        (Damage, 4),
        (Rollout, 5),
        (Damage, 6),
    ]
    assert cause in found[0].problem


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_like_a_clean_one(read, encoding):
    text = json.dumps(GOOD | {"id": "é\u2028\x85"}, ensure_ascii=False)
    found = read(f"{text}\r\n \r\n{text}\r\n\r\n".encode(encoding))
    assert [(each.line, each.id) for each in found] == [(1, "é\u2028\x85"), (3, "é\u2028\x85")]


def test_half_a_surrogate_pair_can_be_printed(read):
    assert read(line(id="\ud800"))[0].id == "\\ud800"


def test_a_pipe_loses_no_line(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[b"\n".join([b"?", *[line()] * 2000])], daemon=True).start()
    assert [each.line for each in read_file(pipe)] == [*range(1, 2002)]


def test_no_file_stays_open_until_its_turn(tmp_path):
    (path := tmp_path / "rollouts.jsonl").write_bytes(line())
    before, waiting = len([*Path("/dev/fd").iterdir()]), [read_file(path) for _ in range(20)]
    assert len([*Path("/dev/fd").iterdir()]) <= before
    assert [len([*each]) for each in waiting] == [1] * 20


def test_what_is_past_a_limit_is_damage(read, monkeypatch):
    monkeypatch.setattr(jsonl, "LONGEST_LINE", 200)
    monkeypatch.setattr(fields, "MOST_TOKENS", 5)
    long_line, long_rollout, good = read(line(padding="x" * 3_000_000), line(prompt_token_ids=[1] * 3), line())
    assert "longer than the limit" in long_line.problem
    assert (long_rollout.problem, good.line) == ("it has 6 tokens, and the limit is 5", 3)


def test_a_line_without_an_end_is_not_read_to_its_end(read, monkeypatch):
    monkeypatch.setattr(jsonl, "LONGEST_LINE", 200)
    monkeypatch.setattr(jsonl, "_LONGEST_SKIPPED", 2**20)
    with pytest.raises(ConformanceError, match="line 1 is far longer than the limit"):
        read(b"x" * 2**21)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it has no rollouts"),
        (b"\xef\xbb\xbf\r\n\r\n", "it has no rollouts"),
        (b"a,b\n1,2", "no usable rollout. Line 1: it is not JSON"),
        (b"?\n" * 10_001, "its first 10,000 lines"),
        (json.dumps([GOOD]).encode(), "one object on each line"),
        (line(logprobs=None), "logprobs=0"),
        (line(token_ids=[], logprobs=[]), "no generated tokens"),
        (b'{"input": "a", "output": "b", "score": 1}', "skip.rollout.enable"),
        (b'{"input_prompt": "a", "output_response": "b", "stop_reason": "stop"}', "trainer.dump_data_batch"),
        (b'{"prompt": "a", "completion": "b"}', "return_token_ids"),
        (b"PAR1\x15\x04", "TRL"),
        (gzip.compress(line()), "gzip -dc"),
        (b"\x28\xb5\x2f\xfd\x00", "zstd -dc"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_no_use_is_refused_before_it_is_asked_for_rollouts(tmp_path, content, cause):
    (path := tmp_path / "file").write_bytes(content)
    with pytest.raises(ConformanceError, match=f"{path}.*{cause}"):
        read_file(path)


@pytest.mark.parametrize(("name", "cause"), [("missing", "No such file"), ("", "it is a folder")])
def test_a_bad_last_file_stops_the_command_before_any_work(tmp_path, capsys, name, cause):
    (good := tmp_path / "good").write_bytes(line())
    assert main(["audit", str(good), str(tmp_path / name), "--model", "mini-qwen3", "--out", str(tmp_path / "o")]) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "o").exists()


@pytest.mark.parametrize(
    ("sampling", "cause"),
    [
        ({"temperature": -1}, "at least 0"),
        ({"temperature": math.nan}, "NaN"),
        ({"top_k": "5"}, "an integer"),
        ({"temprature": 1}, "Did you mean temperature"),
    ],
)
def test_sampling_for_all_rollouts_is_checked_too(sampling, cause):
    with pytest.raises(ConformanceError, match=cause):
        audit_of([GOOD], sampling=sampling)


def test_settings_with_ids_that_the_model_lacks_are_named_and_crash_nothing():
    stated = [{"logit_bias": {99999: 1}}, {"allowed_token_ids": [99999]}, {"stop_token_ids": [99999], "min_tokens": 2}]
    report = audit_of([GOOD | {"sampling_params": each} for each in stated], logprobs_mode="processed_logprobs")
    assert any("3 of the rollouts have token ids that mini-qwen3 does not have" in each for each in report.problems)


@pytest.mark.parametrize("convert", [np.array, torch.tensor, tuple, lambda each: [*np.array(each)]])
def test_records_take_arrays_and_tensors(convert):
    record = {name: convert(value) for name, value in (GOOD | {"loss_mask": [True, False, True]}).items()}
    more = {"id": np.int64(7), "routed_experts": convert(ROUTING), "sampling_params": {"top_p": np.float32(0.5)}}
    trainers = torch.tensor([-1.0, -2, -3], dtype=torch.bfloat16, requires_grad=True)
    (rollout,) = read_records([record | more | {"trainer_logprobs": trainers, "other": object()}])
    assert json.dumps([rollout.id, rollout.token_ids, rollout.sampling_params]) == '[7, [3, 4, 5], {"top_p": 0.5}]'
    assert (rollout.logprobs.tolist(), rollout.trainer_logprobs.tolist()) == (GOOD["logprobs"], [-1, -2, -3])
    assert (rollout.trained.tolist(), decode_routing(rollout.routed_experts).tolist()) == ([0, 2], ROUTING)


@pytest.mark.parametrize(
    "ids", [np.ones(3), np.ones((1, 3), int), object(), torch.ones(1, dtype=int).expand(2**40)], ids=range(4)
)
def test_a_bad_record_is_damage(ids):
    found = list(read_records([GOOD | {"token_ids": ids}, "text", GOOD]))
    assert [type(each) for each in found] == [Damage, Damage, Rollout]


def test_the_schema_has_the_readers_keys():
    known = msgspec.structs.fields(own.Line)
    assert [*SCHEMA["properties"]] == [each.name for each in known]
    assert SCHEMA["required"] == [each.name for each in known if each.required]


SCALARS = [None, True, 0, 1, -1, 0.5, 2**31 - 1, 2**31, 2**63, "", "a", "a" * 1001, {}]


@pytest.mark.parametrize("key", SCHEMA["properties"])
def test_the_schema_and_the_reader_take_the_same_values(key):
    """But for what a schema cannot say: the lengths agree, and the routing rules judge an array's shape."""
    lists = [[[[each]]] if key == "routed_experts" else [each] * 3 for each in SCALARS]
    for value in [*SCALARS, *lists]:
        found = next(fields.or_damage(own.read_line, GOOD | {key: value}, fields.Place("", 1)))
        assert isinstance(found, Rollout) == Draft202012Validator(SCHEMA).is_valid(GOOD | {key: value}), value


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(exclude_categories=[]), max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["top_k", "stop", "\ud800"]), inner),
    max_leaves=5,
)


@settings(max_examples=100, deadline=None, database=None)
@given(st.sampled_from([*SCHEMA["properties"], *jsonl._READERS, "\ud800"]), ANY_JSON)
def test_no_value_crashes_the_reader(key, value):
    for each in [
        *fields.or_damage(jsonl._read_line, line(**{key: value}).decode(), fields.Place("", 1)),
        *read_records([GOOD | {key: value}]),
    ]:
        assert isinstance(each, Rollout) or each.problem.encode()
