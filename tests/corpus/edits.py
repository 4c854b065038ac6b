"""What a trainer's own code can do to a saved rollout. Each edit takes a line and returns another."""

import base64
import io

import numpy as np

_FILLER = 0.0
_UNFILTERED = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}


def stating(**params):
    """The line claims these settings, and no filter but those among them."""
    return lambda line: line | {"sampling_params": line["sampling_params"] | _UNFILTERED | params}


def without(*keys):
    return lambda line: {key: value for key, value in line.items() if key not in keys}


def shifted(by, key="logprobs"):
    """Late if `by` is 1, and early if it is -1."""
    return lambda line: line | {key: [_FILLER, *line[key][:-1]] if by > 0 else [*line[key][1:], _FILLER]}


def lowered(by):
    return lambda line: line | {"logprobs": [each - by for each in line["logprobs"]]}


def with_logprobs_of(other):
    return lambda line: line | {"logprobs": other["logprobs"]}


def finishing(reason):
    return lambda line: line | {"finish_reason": reason}


def without_its_last_token(line):
    return line | {key: line[key][:-1] for key in ("token_ids", "logprobs")}


def copy_of(other):
    return lambda line: other | {"id": line["id"]}


def rolled_routing(axis):
    """Along the tokens for 0, and along the layers for 1."""

    def edit(line):
        routing, file = np.load(io.BytesIO(base64.b64decode(line["routed_experts"]))), io.BytesIO()
        np.save(file, np.roll(routing, 1, axis))
        return line | {"routed_experts": base64.b64encode(file.getvalue()).decode()}

    return edit


def with_routing_of(other):
    return lambda line: line | {"routed_experts": other["routed_experts"]}
