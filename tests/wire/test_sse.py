"""Seeded property tests of the event decoder, and of the joining of chunks."""

import json

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from vllm_conformance.wire.dialect import Dialect
from vllm_conformance.wire.events import split_events
from vllm_conformance.wire.exchange import Exchange
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.stream import Stream

texts = st.text(st.characters(codec="utf-8") | st.sampled_from("\u2028\u0085\x0b\x0c"))
payloads = st.lists(texts.map(lambda text: json.dumps({"text": text}, ensure_ascii=False)), max_size=6)
line_ends = st.sampled_from(["\n", "\r\n", "\r"])


def encoded(events, line_end="\n", before=""):
    return "".join(before.replace("\n", line_end) + "data: " + data + line_end * 2 for data in events)


@seed(1)
@given(payloads, line_ends, st.sampled_from(["", ": ping\n", ": ping\n\n", "event: x\nid: 1\n"]))
def test_events_come_back_whatever_surrounds_them(events, line_end, before):
    decoded = split_events(encoded(events, line_end, before))
    assert (decoded.data, decoded.leftover) == (events, "")


@seed(2)
@given(payloads, st.data())
def test_a_cut_stream_gives_whole_events_and_reports_the_rest(events, data):
    body = encoded(events)
    cut = body[: data.draw(st.integers(0, len(body)))]
    decoded = split_events(cut)
    assert decoded.data == events[: len(decoded.data)]
    assert bool(decoded.leftover) == (cut != encoded(decoded.data))


@seed(3)
@given(st.lists(st.binary(max_size=6) | st.sampled_from([b"data:", b"\n", b"\r", b"[DONE]", b"{}", b'{"choices":1}'])))
def test_any_bytes_give_a_reply_or_a_problem(parts):
    response = b"".join(parts).decode("utf-8", "surrogateescape")
    request = Request("generate", [1]).streamed()
    reply = Dialect().read(Exchange("e", "test", "check", request.path, request.body("m"), 200, response, 0, 0))
    assert (reply.problem is None) != (reply.stream is None)


def test_data_on_several_lines_is_one_event():
    assert split_events("\ufeffdata:[1,\ndata: 2]\n\n").data == ["[1,\n2]"]


def test_bad_utf8_is_not_replaced():
    with pytest.raises(ValueError, match="invalid UTF-8"):
        Stream.parse(b'data: {"text": "\xff"}\n\n')


def test_choices_that_interleave_are_joined_by_index():
    pieces = [(1, [7], None), (0, [1, 2], None), (1, [], "abort"), (0, [3], "stop")]
    chunks = [{"choices": [{"index": index, "token_ids": ids, "finish_reason": end}]} for index, ids, end in pieces]
    joined = [(each["token_ids"], each["finish_reason"]) for each in Stream(chunks).joined()["choices"]]
    assert joined == [([1, 2, 3], "stop"), ([7], "abort")]


@pytest.mark.parametrize("names", [["content"], ["tokens", "token_logprobs", "top_logprobs", "text_offset"]])
def test_a_joined_choice_has_only_its_own_routes_fields(names):
    chunks = [{"choices": [{"index": 0, "logprobs": {name: [nth] for name in names}}]} for nth in (1, 2)]
    (choice,) = Stream(chunks).joined()["choices"]

    assert choice["logprobs"] == {name: [1, 2] for name in names}
    assert "prompt_token_ids" not in choice
