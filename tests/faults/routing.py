"""Faults in `routed_experts`. The miniature routes to 4 of 16 experts in layers 0, 2 and 3."""

import base64
import io
import threading

import numpy as np

from faults.edits import prompt_of
from faults.registry import breaks
from faults.state import earlier_prompt_with_this_block

MOE_LAYERS = [0, 2, 3]
_READING = threading.Lock()
"""numpy parses a header with `ast`, which can raise SystemError in two threads at once on Python 3.11."""


def encode(array):
    file = io.BytesIO()
    np.save(file, array)
    return base64.b64encode(file.getvalue()).decode()


def edit_routing(call, change):
    for choice in call.choices:
        if choice.get("routed_experts"):
            with _READING:
                routing = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
            choice["routed_experts"] = encode(change(routing))


def renumbered(routing, rows=slice(None), layers=MOE_LAYERS):
    """Other experts, still distinct and in range."""
    routing[rows, layers] = (routing[rows, layers] + 5) % 16
    return routing


def routing_fault(clause, kind, **details):
    return breaks(clause, kind=kind, server="moe", **details)


@routing_fault("routing.decodes", 8)
def routing_is_a_pickle(call):
    edit_routing(call, lambda routing: routing.astype(object))


@routing_fault("routing.decodes", 8)
def no_routing_on_chat(call):
    for choice in call.choices if call.route == "chat" else ():
        choice["routed_experts"] = None


@routing_fault("routing.shape", 8)
def one_row_too_many(call):
    edit_routing(call, lambda routing: np.concatenate([routing, routing[-1:]]))


@routing_fault("routing.experts", 7)
def last_layer_is_not_captured(call):
    edit_routing(call, lambda routing: routing * np.array([1, 1, 1, 0], dtype=routing.dtype)[:, None])


@routing_fault("routing.choices", 8)
def every_choice_has_the_first_ones_routing(call):
    for choice in call.choices[1:]:
        choice["routed_experts"] = call.choices[0]["routed_experts"]


@routing_fault("routing.cached", 8)
def cached_rows_are_anothers(call):
    if earlier_prompt_with_this_block(call):
        edit_routing(call, lambda routing: renumbered(routing, slice(128)))


@routing_fault("routing.chunked", 8)
def second_chunk_overwrites_the_first_rows(call):
    if len(prompt_of(call)) > 192:
        edit_routing(call, lambda routing: np.concatenate([routing[192:], routing[len(routing) - 192 :]]))


@routing_fault("routing.continuation", 8)
def new_rows_start_one_early(call):
    if call.params.get("routed_experts_prompt_start"):
        call.params["routed_experts_prompt_start"] -= 1
        edit_routing(call, lambda routing: routing[:-1])


@routing_fault("routing.router", 8, word="routing")
def rows_shifted_by_one(call):
    edit_routing(call, lambda routing: np.roll(routing, 1, axis=0))


@routing_fault("routing.router", 7, word="routing")
def only_the_last_row_is_wrong(call):
    edit_routing(call, lambda routing: renumbered(routing, slice(-1, None)))


@routing_fault("routing.router", 7, word="routing")
def one_layer_has_other_expert_numbers(call):
    edit_routing(call, lambda routing: renumbered(routing, layers=[3]))


@routing_fault("routing.replay", 3, word="routing")
def one_token_wrong_in_each_long_output(call):
    """Without replay, one token of an MoE could be a router's near-tie."""
    for content in call.sequences:
        for entry in content[9:10]:
            for each in (entry, *entry["top_logprobs"]):
                each["logprob"] -= 2.5


@routing_fault("routing.varies", 7)
def routing_is_constant(call):
    edit_routing(call, lambda routing: np.broadcast_to(np.outer([1, 0, 1, 1], [0, 1, 2, 3]), routing.shape))


@routing_fault("routing.cached", 7)
def one_layer_wrong_only_on_a_cache_hit(call):
    if earlier_prompt_with_this_block(call):
        edit_routing(call, lambda routing: renumbered(routing, layers=[2]))
