"""Logprobs as arrays say the same as logprobs as objects."""

from dataclasses import replace

import numpy as np
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from made_up import TARGET, exchange

from vllm_conformance import Position, Score, expect
from vllm_conformance.contract.expect import Ledger, recording_into
from vllm_conformance.wire.completion import positions_in, table_of
from vllm_conformance.wire.logprobs import read_logprobs

numbers = st.none() | st.integers(0, 2**64 - 1)
scores = st.builds(Score, numbers, st.floats(allow_nan=False), numbers)
positions = st.lists(st.builds(Position, scores, st.lists(scores, max_size=3).map(tuple)), max_size=4)


def completion_listing(*counts):
    listed = [{"token_id": 10 + nth, "logprob": -1.0 - nth, "rank": nth + 1} for nth in range(max(counts))]
    content = [{"token_id": 10, "logprob": -1.0, "rank": 1, "top_logprobs": listed[:count]} for count in counts]
    return TARGET.dialect.read(exchange({}, [{"token_ids": [10] * len(counts), "logprobs": {"content": content}}])).only


@seed(1)
@settings(deadline=None, max_examples=50)
@given(positions)
def test_positions_come_back_from_their_table(listed):
    assert positions_in(table_of(listed)) == listed


def test_positions_are_made_on_first_use_and_may_be_replaced():
    completion, first, second = completion_listing(1, 2, 0), Score(10, -1.0, 1), Score(11, -2.0, 2)
    assert [*completion.listing(2)] == [(1, Position(first, (first, second)))]
    assert "logprobs" not in vars(completion)
    assert completion.positions == [Position(first, (first,)), Position(first, (first, second)), Position(first, ())]

    shorter = replace(completion, token_ids=[10], logprobs=completion.logprobs[1:2])
    assert shorter.table.counts.tolist() == [2]
    assert not replace(completion, token_ids=[10, 10, 11]).table


def test_a_label_is_an_id_only_as_a_whole():
    labels = ["token_id:1,token_id:2", "token_id:3", "token_id:4\n", "", "token_id:" + "9" * 13]
    for count in (2, 5):
        lists = {"tokens": labels[:count], "token_logprobs": [-1.0] * count, "top_logprobs": [None] * count}
        assert read_logprobs("completions", lists).labels == [None, 3, None, None, None][:count]


def test_a_check_of_each_position_counts_them_and_shows_the_first_that_fails():
    completion, ledger = completion_listing(1, 1, 1, 1), Ledger(lambda violation: None)
    values = np.array([9, 1, 7, 8])
    with recording_into(ledger):
        check = expect(completion, where="top_k 3")
        check.at_each("none", values < 0, among=values > 9, expected="", observed=values)
        check.at_each("value", values < 5, among=values != 9, expected=lambda index: f"below {index}", observed=values)

    (found,) = (symptom.smallest for symptom in ledger.symptoms.values())
    assert ledger.checks == {"generate": 3}
    assert (found.expected, found.observed) == ("below 2", "7")
    assert found.where.endswith("position 2, top_k 3")
