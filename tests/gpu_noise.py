"""What a healthy GPU does and a CPU does not: values that move between requests, and greedy splits at near-ties."""

import math
import random

from proxy import pieces_of

from vllm_conformance.wire.completion import MASKED
from vllm_conformance.wire.request import NEUTRAL
from vllm_conformance.wire.schemas import first_problem

SPREAD = 0.04


def _jitter(value):
    # A token that holds nearly all the mass hardly moves, as under a real softmax.
    return value if value <= MASKED else min(0.0, value + random.gauss(0, SPREAD) * (1 - math.exp(value)))


def _shake(entry, greedy):
    listed = entry["top_logprobs"] or [entry]
    values = [_jitter(each["logprob"]) for each in listed]
    if greedy:
        values.sort(reverse=True)
    for each, value in zip(listed, values, strict=True):
        each["logprob"] = value
    entry["logprob"] = listed[0]["logprob"]
    if entry.get("rank"):
        ranks = sorted(each["rank"] for each in listed)
        for each, rank in zip(sorted(listed, key=lambda each: -each["logprob"]), ranks, strict=True):
            each["rank"] = rank
        entry["rank"] = listed[0]["rank"]
    entry["top_logprobs"][1:] = sorted(listed[1:], key=lambda each: -each["logprob"])


def _shaken(events, greedy):
    for event in events:
        for piece in pieces_of(event):
            for entry in (piece.get("logprobs") or {}).get("content") or ():
                _shake(entry, greedy)
        yield event


def gpu_noise(call, processed=False):
    greedy = (
        call.params.get("temperature") == 0
        and not call.params.get("allowed_token_ids")
        and not call.params.get("logit_bias")
    )
    sampling = {name: value for name, value in call.params.items() if name in (*NEUTRAL, "n")}
    as_generate = {"token_ids": [0], "sampling_params": sampling}
    if greedy and not processed and first_problem("generate-request", as_generate) is None:  # a bad one must stay bad
        call.params.update(temperature=SPREAD / 2, top_k=0, top_p=1.0, min_p=0.0)
    plain = greedy and not any(call.asked.get(name) for name in ("presence_penalty", "frequency_penalty"))
    plain = plain and call.asked.get("repetition_penalty", 1) == 1
    for entry in call.entries if "logprob_token_ids" not in call.params else ():
        _shake(entry, plain)
    call.edit_events = lambda events: _shaken(events, plain)
    for item in (call.reply or {}).get("prompt_logprobs") or ():
        for score in (item or {}).values():
            score["logprob"] = _jitter(score["logprob"])
