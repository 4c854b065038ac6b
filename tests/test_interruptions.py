"""The `lifecycle.` clauses where timing, or the server's build, could give a wrong verdict."""

from dataclasses import replace

import pytest
from faults import SEEDED
from proxy import pieces_of

pytestmark = pytest.mark.live

LOST_TOKEN = next(fault for fault in SEEDED if fault.name == "aborted_stream_misses_a_token")


def merged(events, count):
    """As vLLM sends them to a reader that lags: the first `count` chunks in one."""
    first = next(events)
    (piece,) = pieces_of(first)
    for _ in range(count - 1):
        (later,) = pieces_of(next(events))
        piece["token_ids"] += later["token_ids"]
        piece["logprobs"]["content"] += later["logprobs"]["content"]
    yield first
    yield from events


def loses_the_tokens_after_a_merged_chunk(call):
    """Without them, what is left is the true start of the output."""

    def edit(events):
        chunks = merged(events, 3)
        yield next(chunks)
        lost = next(chunks)
        yield lost | {"choices": [pieces_of(lost)[0] | {"token_ids": [], "logprobs": None}]}
        yield from chunks

    call.edit_events = edit


def loses_a_token_and_hides_the_usage(call):
    def edit(events):
        for nth, event in enumerate(events):
            if nth != 1 and (event == "[DONE]" or pieces_of(event)):
                yield event if event == "[DONE]" else event | {"usage": None}

    call.edit_events = edit


@pytest.mark.parametrize("edit", [loses_the_tokens_after_a_merged_chunk, loses_a_token_and_hides_the_usage])
def test_a_token_that_an_aborted_stream_lost_is_missed(servers, edit):
    judgement = servers.prover("dense").judge(replace(LOST_TOKEN, edit=edit))
    assert judgement.result.outcome == "fail", judgement
