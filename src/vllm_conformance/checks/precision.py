"""Whether logprobs have lost digits.

A float32 logprob is a logit minus the log of a sum, so its last digits are as good as random. One that lies on a coarse
grid is an accident, less likely than 1 in 25 even beside a bias of 100. Eight different ones in a row are not.
"""

import math
import struct
from collections.abc import Callable

from vllm_conformance.contract.expect import expect
from vllm_conformance.contract.target import Target
from vllm_conformance.wire.completion import Completion, Reply
from vllm_conformance.wire.table import Floats

RUN = 8
_WINDOW = 24
"""Positions at each end of a sequence. A long one costs no more than a short one."""
_LOWEST, _HIGHEST = -8.0, -0.25
"""Where one token has all the mass, the others' logprobs are differences of 16-bit logits, and rightly coarse."""
_LEAST_TEMPERATURE = 0.5
"""A lower one makes processed logits so large that float32 itself is coarse."""
_FLOAT32_STEP = 2.0**-23


def _as_float32(value: float) -> bytes:
    return struct.pack("f", value)


def _has_a_16_bit_probability(value: float) -> bool:
    steps = math.frexp(math.exp(value))[0] * 2**11
    return abs(steps - round(steps)) < steps * 16 * _FLOAT32_STEP


COARSE: dict[str, Callable[[float], bool]] = {
    "they are computed in, or rounded to, bfloat16 or float16": lambda value: (
        _as_float32(round(value * 2**12) / 2**12) == _as_float32(value)
    ),
    "they are rounded to four decimals or fewer": lambda value: _as_float32(round(value, 4)) == _as_float32(value),
    "they are the logs of 16-bit probabilities": _has_a_16_bit_probability,
}


def expect_full_precision(reply: Reply, target: Target) -> None:
    if not (target.mode.processed and 0 < reply.request.params.get("temperature", 1) < _LEAST_TEMPERATURE):
        for completion in reply.completions:
            _expect_fine(completion, "logprobs", completion.table.own.logprobs[:, None])
            _expect_fine(completion, "alternatives", completion.table.alternatives.logprobs[:, 1:3])
    # Only a fault counts as a check here, since prompts alone must not make a pass.
    _expect_fine(reply, "prompt logprobs", reply.prompt_table.alternatives.logprobs[:, :3], counts=False)


def _expect_fine(about: Completion | Reply, subject: str, rows: Floats, counts: bool = True) -> None:
    for end in (rows[:_WINDOW], rows[: -_WINDOW - 1 : -1]) if len(rows) >= RUN else ():
        # One value of each position, since they all share its sum.
        usable = ([value for value in row if _LOWEST < value < _HIGHEST] for row in end.tolist())
        values = list(dict.fromkeys(row[0] for row in usable if row))[:RUN]
        if len(values) == RUN:
            cause = next((cause for cause, is_coarse in COARSE.items() if all(map(is_coarse, values))), None)
            if cause or counts:
                expect(about, cause=cause).that(
                    f"precision of the {subject}",
                    not cause,
                    expected="that of float32",
                    observed=list(map(repr, values)),
                )
