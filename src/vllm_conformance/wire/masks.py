"""`sampling_mask`: reads it, and fits a request to a server that returns it."""

from typing import Any

from vllm_conformance.wire.completion import Completion, Reply
from vllm_conformance.wire.rendering import RESPONSES
from vllm_conformance.wire.request import Request

Mask = list[int]
"""The ids that one token could have been."""

STAND_IN_TOP_K = 50
"""A `top_k` as large as the vocabulary would be accepted too, but its masks take a megabyte for each token."""
AS_WRITTEN = "x-conformance-as-written"
"""The header of a request that is meant to be refused, and so is not fitted."""
_GREEDY_SEED = 1_000_003
_NO_TOP_K = (None, 0, -1)


def outputs_with_masks(reply: Reply) -> list[tuple[Completion, list[Mask]]]:
    """Of a readable reply. A stream's masks are joined, and an output that came without any has an empty list."""
    if reply.request.route != "generate":
        return []
    pieces = reply.stream.pieces if reply.stream else {each["index"]: [each] for each in reply.document["choices"]}
    return [
        (output, [mask for piece in pieces[output.index] for mask in piece.get("sampling_mask") or ()])
        for output in reply.completions
    ]


def repeats(request: Request) -> bool:
    """Whether a recorded request is greedy, or is what a server that returns masks got in place of a greedy one."""
    return bool(request.params.get("temperature") == 0 or request.params.get("seed") == _GREEDY_SEED)


def for_a_mask_server(request: Request) -> Request:
    """The nearest request that has a temperature and a `top_k` above 0. An invalid value stays as it is.

    Under `top_k: 1` every logprob is 0, and any two answers would agree. So a greedy request that asks for logprobs
    becomes a seeded sample instead: it repeats as a greedy one does, and its logprobs are worth comparing.
    """
    if request.route == "other":
        return request.with_extra(top_k=STAND_IN_TOP_K) if request.label == RESPONSES else request
    params, changes = request.params, dict[str, Any]()
    is_greedy = params.get("temperature") == 0
    if is_greedy:
        changes = {"temperature": 1.0, "seed": _GREEDY_SEED}
    if params.get("top_k") in _NO_TOP_K or (is_greedy and isinstance(params["top_k"], int) and params["top_k"] > 0):
        changes["top_k"] = 1 if is_greedy and "logprobs" not in params else STAND_IN_TOP_K
    return request.with_params(**changes) if changes else request
