"""How much the server's numbers move when only a request's neighbours change."""

import math
import statistics

from vllm_conformance.checks.agreement import differences_until_parted
from vllm_conformance.checks.conditions import cold
from vllm_conformance.wire.request import NEUTRAL, Request
from vllm_conformance.wire.server import Server

_PROMPTS, _PROMPT_LENGTH = 4, 5
_NEIGHBOUR_LENGTH = 24
_OUTLIER = 2.5


def probe_noise(server: Server, text_ids: list[int], logprobs: int) -> float:
    params = NEUTRAL | {"temperature": 0.0, "max_tokens": 5, "ignore_eos": True, "logprobs": logprobs}
    requests = [
        Request("generate", text_ids[nth * _PROMPT_LENGTH :][:_PROMPT_LENGTH], params) for nth in range(_PROMPTS)
    ]
    alone = [server.send_alone(request).only for request in requests]
    neighbour = Request("generate", text_ids[-_NEIGHBOUR_LENGTH:], params)
    _, *repeats = server.send([neighbour, *map(cold, 2 * requests)])
    pairs = [(first, again.only) for first, again in zip(2 * alone, repeats, strict=True) if first and again.only]
    rows = [row for first, again in pairs for row in differences_until_parted(first, again)]
    # The best token may hold nearly all the mass, and then hides how far its logit has moved.
    sizes = [math.hypot(*(row[1:] or row)) / math.sqrt(len(row[1:] or row)) for row in rows]
    # One flip of an MoE's router, among so few positions, must not stand for the noise of every token.
    most = _OUTLIER * statistics.median([size for size in sizes if size] or [0.0])
    return math.sqrt(statistics.fmean(min(size, most, 1e3) ** 2 for size in sizes)) if sizes else 0.0
