"""How much the server's numbers move when only a request's neighbours change."""

import math
from collections.abc import Iterator

from vllm_conformance.wire.completion import MASKED, Completion
from vllm_conformance.wire.request import NEUTRAL, Request
from vllm_conformance.wire.server import Server

_REPEATS = 3
_NEIGHBOUR_LENGTH = 24


def probe_noise(server: Server, text_ids: list[int], logprobs: int) -> float:
    params = NEUTRAL | {"temperature": 0.0, "max_tokens": 6, "ignore_eos": True, "logprobs": logprobs}
    request = Request("generate", text_ids[:5], params)
    alone = server.send_alone(request).only
    neighbour = Request("generate", text_ids[-_NEIGHBOUR_LENGTH:], params)
    _, *repeats = server.send([neighbour, *[request] * _REPEATS])
    differences = [each for reply in repeats if alone and reply.only for each in _differences(alone, reply.only)]
    return math.sqrt(sum(min(abs(each), 1e3) ** 2 for each in differences) / len(differences)) if differences else 0.0


def _differences(first: Completion, second: Completion) -> Iterator[float]:
    for one, other in zip(first.positions, second.positions, strict=False):
        pairs = zip(one.best_first or [one.own.logprob], other.best_first or [other.own.logprob], strict=False)
        yield from (a - b for a, b in pairs if min(a, b) > MASKED)
        if one.own.token_id != other.own.token_id:
            return
