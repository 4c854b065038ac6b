"""Faults that depend on the server's load or history."""

import random
import threading
import time
from contextlib import contextmanager

from proxy import Raw

from faults.edits import answer_to, map_outputs, map_prompts, prompt_of
from faults.registry import breaks

BLOCK = 128
_LOCK = threading.Lock()


@contextmanager
def counted(call):
    """Gives the requests in flight once this one's neighbours have had time to arrive."""
    with _LOCK:
        flying = call.memory.setdefault("flying", [])
        flying.append(call)
    try:
        time.sleep(0.5)
        yield list(flying)
        call.answer()
    finally:
        with _LOCK:
            flying.remove(call)


def earlier_prompt_with_this_block(call):
    prompt, cache = prompt_of(call), call.memory.setdefault("cache", {})
    if len(prompt) <= BLOCK:
        return None
    key = (call.body.get("cache_salt"), *prompt[:BLOCK])
    earlier = cache.get(key)
    cache.setdefault(key, prompt)
    return earlier


@breaks("isolation.load", kind=5)
def five_percent_low_only_under_load(call):
    with counted(call) as flying:
        if len(flying) > 16:
            map_outputs(call, lambda value: value * 1.05)


@breaks("isolation.load", kind=5)
def a_neighbours_bias_applies_under_load(call):
    with counted(call) as flying:
        biased = [token for other in flying for token in other.asked.get("logit_bias", ())]
        if len(flying) > 16 and biased:
            call.params["logit_bias"] = {biased[0]: 20.0}


@breaks("isolation.own-tokens", kind=5)
def gets_the_tokens_of_the_request_before(call):
    with counted(call) as flying:
        if len(flying) > 8:
            neighbour = flying[flying.index(call) - 1].asked
            call.params.update(
                {name: neighbour[name] for name in ("allowed_token_ids", "logit_bias") if name in neighbour}
            )


@breaks("isolation.cached", kind=13)
def stale_blocks_on_a_cache_hit(call):
    if earlier_prompt_with_this_block(call):
        call.forward()  # The real hit, which the server's metrics count.
        call.raw = None
        answer_to(call, prompt_of(call)[:BLOCK][::-1] + prompt_of(call)[BLOCK:])


@breaks("isolation.cached", kind=13)
def three_percent_low_only_on_a_cache_hit(call):
    if earlier_prompt_with_this_block(call):
        map_outputs(call, lambda value: value * 1.03)


@breaks("isolation.shared-prefix", kind=5, with_model=True)
def a_cache_hit_brings_the_other_prompts_tail(call):
    if earlier := earlier_prompt_with_this_block(call):
        answer_to(call, earlier)


@breaks("isolation.long-prompt", kind=4)
def first_tokens_of_a_long_prompt_are_lost(call):
    if len(prompt := prompt_of(call)) > 192:
        answer_to(call, [5] * 8 + prompt[8:])


@breaks("isolation.preemption", kind=12, server="preemption", with_model=True)
def recomputed_without_its_first_tokens(call):
    with counted(call) as flying:
        if len(flying) > 4 and len(prompt := prompt_of(call)) > 100:
            answer_to(call, [5] * 32 + prompt[32:])


@breaks("isolation.speculation", kind=3, server="ngram")
def drafted_tokens_get_the_drafts_logprobs(call):
    for choice in call.choices if call.route == "generate" else ():
        for entry in (choice["logprobs"] or {"content": []})["content"]:
            if entry["token_id"] in prompt_of(call):
                entry["logprob"] = 0.0


@breaks("finish.length", kind=12)
def long_outputs_are_aborted(call):
    for choice in call.choices:
        if len(choice["token_ids"]) > 10:
            choice["finish_reason"] = "abort"


@breaks("shape.accepted", kind=14, with_model=True)
def refuses_ids_of_the_padded_vocabulary(call):
    return Raw(400, b'{"error": {"message": "out of vocabulary"}}') if max(prompt_of(call), default=0) > 1640 else None


@breaks("shape.accepted", kind=15)
def one_request_breaks_every_later_one(call):
    if "repetition_detection" in call.params:
        call.memory["broken"] = True
    return Raw(500, b'{"error": {"message": "EngineDeadError"}}') if call.memory.get("broken") else None


@breaks("isolation.load", kind=5, probed=True)
def scores_jump_about_whenever_there_is_a_neighbour(call):
    """The run's own measure of noise sees this too, and must not excuse it."""
    with counted(call) as flying:
        for entry in call.entries if len(flying) > 1 else ():
            jump = random.choice([-0.25, 0.25])
            for each in (entry, *entry["top_logprobs"]):
                each["logprob"] += jump


@breaks("isolation.long-prompt", kind=4)
def prompt_logprobs_wrong_when_a_chunk_is_shared(call):
    with counted(call) as flying:
        if len(flying) > 1 and len(prompt_of(call)) > 192:
            map_prompts(call, lambda value: value - 1.0)


@breaks("isolation.cache-salt", kind=13)
def chat_drops_the_salt(call):
    if call.route == "chat":
        call.body.pop("cache_salt", None)


@breaks("isolation.cache-key", kind=13, every_path=True, in_engine="only_the_first_block_is_hashed", extended=True)
def hits_do_not_show(call):
    return Raw(404) if call.path == "/metrics" else None
