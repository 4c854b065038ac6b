"""Streams that lose, repeat or move one token in 25, and faults in echoes."""

import random
from itertools import count

from proxy import pieces_of

from faults.edits import each_piece
from faults.registry import breaks

ONE_IN = 25


def text_of(piece):
    return piece.get("text") or "".join(piece.get("delta", {}).get(name) or "" for name in ("reasoning", "content"))


def tokens_in(event):
    """A busy server merges its chunks, so they are no measure."""
    lists = [(piece.get("token_ids") or (), text_of(piece).split()) for piece in pieces_of(event)]
    return sum(max(map(len, each)) for each in lists)


def lose_id(event):
    for piece in pieces_of(event):
        del (piece.get("token_ids") or [])[-1:]
    return [event]


def lose_logprob(event):
    for piece in pieces_of(event):
        for items in (piece.get("logprobs") or {}).values():
            del items[-1:]
    return [event]


def lose_text(event):
    for piece in pieces_of(event):
        piece.update({"delta": {}} if "delta" in piece else {"text": ""} if "text" in piece else {})
    return [event]


def now_and_then(call, harm, is_due):
    """`harm` gives the events that go out in one event's place. Without one, the event is late by one."""

    def edited(events):
        held = []
        for event in events:
            if not sum(is_due() for _ in range(tokens_in(event))):
                yield from (event, *held)
                held = []
            elif harm:
                yield from harm(event)
            else:
                held.append(event)

    call.edit_events = edited


def in_each_stream():
    tokens = count(1)
    return lambda: next(tokens) % ONE_IN == 0


def across_streams(call):
    tokens = call.memory.setdefault("tokens", count(1))
    return lambda: next(tokens) % ONE_IN == 0


def at_random():
    return random.random() < 1 / ONE_IN


@breaks("stream.every-token", kind=1)
def completions_without_ids_lose_a_logprob(call):
    if call.route == "completions" and not call.body.get("return_token_ids"):
        now_and_then(call, lose_logprob, across_streams(call))


@breaks("stream.every-token", kind=1)
def generate_swaps_two_chunks(call):
    if call.route == "generate":
        now_and_then(call, None, in_each_stream())


@breaks("stream.every-token", kind=1, extended=True)
def chat_loses_text(call):
    if call.route == "chat":
        now_and_then(call, lose_text, in_each_stream())


@breaks("stream.every-token", kind=1, extended=True)
def a_chunk_without_usage_is_lost(call):
    if not call.body.get("stream_options"):
        now_and_then(call, lambda event: [], at_random)


@breaks("stream.every-token", kind=1, extended=True)
def a_chunk_comes_twice(call):
    now_and_then(call, lambda event: [event, event], at_random)


@breaks("finish.length", kind=1, senders=["traffic.filtered"])
def a_streamed_id_is_lost(call):
    now_and_then(call, lose_id, across_streams(call))


@breaks("stream.unbroken", kind=1, senders=["traffic.filtered"])
def stream_breaks_off_with_an_error(call):
    now_and_then(call, lambda event: [{"error": {"message": "lost", "code": 500}}], across_streams(call))


def each_echo(call, edit):
    if call.route == "completions" and call.params.get("echo") and call.params.get("logprobs") is not None:
        for choice in call.choices:
            edit(choice["logprobs"])
        each_piece(call, lambda piece: edit(piece["logprobs"]))


@breaks("stream.echo", kind=4)
def echoed_logprobs_are_reversed(call):
    def reverse(columns):
        columns["token_logprobs"][1:] = columns["token_logprobs"][:0:-1]

    if not call.body.get("return_tokens_as_token_ids"):
        each_echo(call, reverse)


@breaks("stream.echo", kind=4, extended=True)
def first_echoed_token_has_a_logprob(call):
    each_echo(call, lambda columns: columns.update(token_logprobs=[each or 0.0 for each in columns["token_logprobs"]]))


@breaks("stream.echo", kind=11, extended=True)
def echo_alone_generates_a_token(call):
    if call.params.get("echo") and call.params["max_tokens"] == 0:
        call.params["max_tokens"] = 1


@breaks("stream.routing", kind=8, server="moe", senders=["stream.done"])
def streamed_routing_is_empty(call):
    each_piece(call, lambda piece: piece.update(routed_experts=""))
