"""Edits the `routed_experts` of a saved rollout."""

from vllm_conformance.wire.npy import encode_array
from vllm_conformance.wire.routing import decode_routing


def routing_of(line):
    return decode_routing(line["routed_experts"])


def rerouted(line, edit):
    return line | {"routed_experts": encode_array(edit(routing_of(line)))}
