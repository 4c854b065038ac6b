"""Teacher scoring: the logprobs of chosen ids at each prompt position."""

from typing import Any

import numpy as np

from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.npy import decode_array
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.table import Floats

ROWS, START, SCORES = "prompt_logprob_token_ids", "prompt_logprob_start", "prompt_token_id_logprobs"
PADDING = -1


def rows_of(request: Request) -> list[list[int]]:
    """The ids to score at each position from the start on. 0.31 takes one list for them all."""
    ids: list[Any] = request.params[ROWS]
    return ids if isinstance(ids[0], list) else [ids] * (len(request.prompt) - 1 - request.params.get(START, 0))


def teacher_scores(reply: Reply) -> Floats:
    """Row r scores its ids as the prompt's token `start + r + 1`. Raises `ValueError` with the cause."""
    array = decode_array(reply.document.get(SCORES), lambda dtype, _: dtype.kind == "f" and dtype.itemsize >= 4)
    return array.astype(np.float64)
