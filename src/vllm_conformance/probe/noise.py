"""How much the server's numbers move when only a request's neighbours change."""

import math
import statistics

from vllm_conformance.checks.agreement import differences_until_parted
from vllm_conformance.checks.conditions import cold
from vllm_conformance.wire.request import NEUTRAL, Request
from vllm_conformance.wire.server import Server

_REPEATS = 3
_NEIGHBOUR_LENGTH = 24


def probe_noise(server: Server, text_ids: list[int], logprobs: int) -> float:
    params = NEUTRAL | {"temperature": 0.0, "max_tokens": 6, "ignore_eos": True, "logprobs": logprobs}
    request = Request("generate", text_ids[:5], params)
    alone = server.send_alone(request).only
    neighbour = Request("generate", text_ids[-_NEIGHBOUR_LENGTH:], params)
    _, *repeats = server.send([neighbour, *(cold(request) for _ in range(_REPEATS))])
    rows = [row for reply in repeats if alone and reply.only for row in differences_until_parted(alone, reply.only)]
    squares = [min(abs(difference), 1e3) ** 2 for row in rows for difference in row]
    return math.sqrt(statistics.fmean(squares)) if squares else 0.0
