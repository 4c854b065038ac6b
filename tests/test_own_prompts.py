"""`--prompts` and `--sampling` with no server: what is read, what is refused, and what is held back."""

import json

import pytest
from made_up import TARGET, target
from runs import call

from vllm_conformance.errors import ConformanceError
from vllm_conformance.families.own_traffic import prompts as reading
from vllm_conformance.families.own_traffic.prompts import MOST_LINES, Prompts
from vllm_conformance.families.own_traffic.settings import checked_settings
from vllm_conformance.runner.own_traffic import OwnTraffic

CHAT = [{"role": "user", "content": "caf\u00e9\u2028?"}]
ROWS = [{"token_ids": [5, 6]}, {"prompt": "caf\u00e9"}, {"messages": CHAT}]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read_content(content, seed=0):
        (path := tmp_path / "prompts.jsonl").write_bytes(content.encode() if isinstance(content, str) else content)
        return Prompts.read(path, seed)

    return read_content


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_editors_file_reads_like_a_clean_one(read, encoding, newline):
    content = CLEAN.replace("\n", "\n \n", 1).rstrip().replace("\n", newline).encode(encoding)
    assert [(line.number, line.fields) for line in read(content).lines] == list(zip([1, 3, 4], ROWS, strict=True))


def test_a_datasets_other_columns_are_named_and_left_out(read):
    found = read(json.dumps({"prompt": CHAT, "messages": None, "tools": [{}], "answer": float("nan")}))
    assert (found.lines[0].fields, found.ignored_keys) == ({"messages": CHAT, "tools": [{}]}, {"answer"})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a"', "not JSON"),
        (b'[{"prompt": "a"}]', "jq -c"),
        (b'{"question": "a"}', 'needs token_ids, prompt or messages, and has "question"'),
        (b'{"prompt": "a", "token_ids": [1]}', "token_ids and prompt"),
        (b'{"prompt_token_ids": [1], "token_ids": [1]}', "token_ids and prompt_token_ids"),
        (b'{"prompt": ""}', "empty"),
        (b'{"prompt": 7}', "prompt is 7"),
        (b'{"prompt": ["a", "b"]}', 'holds "a"'),
        (b'{"token_ids": "1 2"}', "not a list"),
        (b'{"token_ids": [1, -1]}', "holds -1"),
        (b'{"token_ids": [1.0]}', "holds 1.0"),
        (b'{"token_ids": [true]}', "holds true"),
        (b'{"token_ids": [4294967296]}', "holds 4294967296"),
        (b'{"messages": ["hi"]}', "message 1 is not an object"),
        (b'{"messages": [{"role": "user", "value": "hi"}]}', "no content"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "Images"),
        (b'{"messages": [{"role": "user", "content": "a", "name": NaN}]}', "NaN"),
        (b'{"messages": [{"role": "user", "content": "a"}], "tools": [{"function": {"strict": true}}]}', "grammar"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (b'{"prompt": "\\ud800"}', "UTF-8"),
        pytest.param(b"[" * 100_000, "nested", id="deep"),
    ],
)
def test_each_bad_line_is_named_by_its_number(read, line, cause):
    with pytest.raises(ConformanceError) as refusal:
        read(CLEAN.encode() + line + b"\n\n" + line)
    first, second = str(refusal.value).splitlines()
    assert ("line 4: " in first, "line 6: " in second, cause in first) == (True, True, True), first


def test_of_a_long_file_the_seed_draws_a_sample_from_all_over(read):
    content = "".join(f'{{"token_ids": [{nth}]}}\n' for nth in range(1, 5 * MOST_LINES + 1))
    first, again, other = read(content), read(content), read(content, seed=1)
    assert (first.total, len(first.lines)) == (5 * MOST_LINES, MOST_LINES)
    assert first.lines == again.lines != other.lines
    assert all(line.fields == {"token_ids": [line.number]} for line in first.lines)
    assert 150 < sum(line.number > 4 * MOST_LINES for line in first.lines) < 250


def test_a_file_over_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(reading, "MOST_BYTES", 50)
    with pytest.raises(ConformanceError, match="Take a sample"):
        read(CLEAN)


def test_chats_names_and_nulls_are_understood():
    given = {"max_completion_tokens": 9, "logprobs": True, "top_logprobs": 3, "seed": None}
    assert checked_settings(given) == {"max_tokens": 9, "logprobs": 3}


@pytest.mark.parametrize(
    ("sampling", "cause"),
    [
        ('{"temprature": 1}', "Did you mean temperature?"),
        ('{"max_new_tokens": 1}', "Did you mean max_tokens?"),
        ('{"use_beam_search": true}', "cannot take 'use_beam_search'"),
        ('{"temperature": "0.7"}', "temperature must be a finite number"),
        ('{"top_p": 0}', "top_p must be more than 0"),
        ('{"n": 2, "temperature": 0}', "n must be 1"),
        ('{"min_tokens": 3, "max_tokens": 2}', "at most max_tokens"),
        ('{"logprobs": -1}', "at least 0"),
        ('{"tool_choice": "required"}', "grammar"),
        ('{"n": 1, "n": 2}', "duplicate key"),
        ("{'n': 1}", "not valid JSON"),
        ("temperature=1", "a JSON object or a file"),
        ("~no-such-user/settings.json", "a JSON object or a file"),
        pytest.param(json.dumps({"allowed_token_ids": list(range(1025))}), "at most 1024", id="lethal"),
    ],
)
def test_bad_settings_are_refused_before_anything_starts(tmp_path, sampling, cause):
    call("upgrade", "--from=0.30.0", "--to=0.32.0", "--sampling", sampling, "--out", tmp_path / "x").assert_refused(
        cause
    )
    assert not (tmp_path / "x").exists()


@pytest.fixture
def plan(read):
    def cases_and_held_back(lengths, settings, server):
        own = OwnTraffic(read("\n".join(json.dumps({"token_ids": [5] * each}) for each in lengths)), settings, False)
        return list(own.cases(server, None)), own.held_back

    return cases_and_held_back


def test_settings_gain_only_logprobs_and_groups_fill_a_batch(plan):
    cases, _ = plan([3] * 20, {"n": 16, "seed": 1}, TARGET)
    assert list(map(len, cases)) == [16, 4]
    assert cases[0][0].params == {"n": 16, "seed": 1, "logprobs": 5}


def test_where_a_cut_seeded_prefill_kills_lines_go_alone_and_long_ones_not_at_all(plan):
    cases, held_back = plan([32, 33, 4], {"n": 2, "seed": 1}, target(absent={"split_seeded_prompts": "it kills"}))
    assert ([[len(each.prompt) for each in case] for case in cases], list(held_back)) == ([[32], [4]], [2])


@pytest.mark.parametrize(
    ("length", "settings", "absent", "cause"),
    [
        (256, {}, None, "no room for an output"),
        (250, {"min_tokens": 7}, None, "no room for min_tokens 7"),
        (1, {"min_tokens": 1, "stop_token_ids": [1000]}, None, "id 1000, which is outside"),
        (1, {"logit_bias": {"1000": 1}}, None, "id 1000, which is outside"),
        (1, {"allowed_token_ids": [1]}, "batched_masks", "harmful"),
        (1, {"logprob_token_ids": [1]}, "chosen_ids", "harmful"),
        (1, {"prompt_logprobs": 0}, "prompt_logprobs", "harmful"),
        (1, {}, "sampling", "give a temperature of 0"),
    ],
)
def test_what_could_kill_or_spoil_a_server_is_held_back(plan, length, settings, absent, cause):
    cases, held_back = plan([length], settings, target(absent={absent: "harmful"}))
    assert (cases, cause in held_back[1]) == ([], True), held_back
