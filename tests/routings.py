"""Edits the `routed_experts` of a saved rollout."""

import base64
import io

import numpy as np

from vllm_conformance.wire.routing import decode_routing


def routing_of(line):
    return decode_routing(line["routed_experts"])


def rerouted(line, edit):
    np.save(file := io.BytesIO(), edit(routing_of(line)).astype(np.uint8))
    return line | {"routed_experts": base64.b64encode(file.getvalue()).decode()}
