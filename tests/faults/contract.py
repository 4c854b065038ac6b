"""Faults in a reply's shape, its logprobs' layout, its ending, or a parameter's effect."""

import math

from proxy import Raw

from faults.edits import set_logprob
from faults.registry import breaks

MINIATURE_CONTEXT = 512


def ignoring(name, clause_id, route=None):
    def fault(call):
        if route in (None, call.route):
            call.params.pop(name, None)

    fault.__name__ = f"{route or 'server'}_ignores_{name}"
    return breaks(clause_id, kind=11 if clause_id.startswith("finish.") else 9)(fault)


def replace_finish(call, old, new):
    for choice in call.choices:
        if choice["finish_reason"] == old:
            choice["finish_reason"] = new


@breaks("shape.accepted", kind=14)
def refuses_prompt_id_zero(call):
    return Raw(400, b'{"error": {"message": "falsy id"}}') if 0 in call.body.get("token_ids", ()) else None


@breaks("shape.schema", kind=14)
def token_ids_as_floats(call):
    for choice in call.choices:
        choice["token_ids"] = [float(each) for each in choice["token_ids"]]


@breaks("shape.schema", kind=6)
def nan_logprob(call):
    for content in call.sequences:
        content[-1]["logprob"] = math.nan


@breaks("shape.vocabulary", kind=14)
def id_beyond_the_vocabulary(call):
    for choice in call.choices if not call.params.get("logprobs") else ():
        choice["token_ids"][0] = 10**6


@breaks("shape.choices", kind=10)
def last_choice_lost(call):
    del call.choices[max(1, len(call.choices) - 1) :]


@breaks("shape.usage", kind=1)
def usage_counts_only_the_first_choice(call):
    if call.choices:
        usage = call.reply["usage"]
        usage["completion_tokens"] = len(call.choices[0]["token_ids"])
        usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]


@breaks("shape.prompt-ids", kind=14)
def prompt_gets_a_leading_token(call):
    if call.route == "generate":
        call.body["token_ids"].insert(0, 5)


@breaks("shape.routes-agree", kind=14)
def completions_drops_half_the_prompt(call):
    if call.route == "completions":
        del call.body["prompt"][len(call.body["prompt"]) // 2 :]


@breaks("logprobs.one-per-token", kind=1)
def stop_token_has_no_logprob(call):
    for choice in call.choices:
        if choice["finish_reason"] == "stop" and choice["logprobs"]:
            choice["logprobs"]["content"].pop()


@breaks("logprobs.labels", kind=1)
def entries_reversed(call):
    for content in call.sequences:
        content.reverse()


@breaks("logprobs.range", kind=6)
def last_logprob_is_filler(call):
    for content in call.sequences:
        set_logprob(content[-1], -9999.0)


@breaks("logprobs.range", kind=6)
def last_logprob_is_positive(call):
    for content in call.sequences:
        set_logprob(content[-1], 0.25)


@breaks("logprobs.alternative-count", kind=6)
def at_most_three_alternatives(call):
    for entry in call.entries:
        del entry["top_logprobs"][3:]


@breaks("logprobs.alternative-labels", kind=6)
def alternatives_carry_the_sampled_id(call):
    for entry in call.entries if call.route == "generate" else ():
        for other in entry["top_logprobs"]:
            other["token_id"] = entry["token_id"]


@breaks("logprobs.alternative-order", kind=6)
def alternatives_worst_first(call):
    for entry in call.entries:
        entry["top_logprobs"][1:] = entry["top_logprobs"][:0:-1]


@breaks("logprobs.alternative-mass", kind=6)
def runner_up_inflated(call):
    for entry in call.entries:
        for other in entry["top_logprobs"][1:2]:
            other["logprob"] = math.log(0.6) if other["logprob"] < math.log(0.6) else other["logprob"]


@breaks("logprobs.greedy", kind=9)
def greedy_samples(call):
    if call.params.get("temperature") == 0:
        call.params["temperature"] = 1.0


@breaks("logprobs.prompt", kind=4)
def prompt_logprobs_shifted(call):
    if call.choices and (items := call.reply.get("prompt_logprobs")):
        items.append(items.pop(0))


@breaks("logprobs.mode", kind=2, probed=True)
def temperature_leaks_into_raw_logprobs(call):
    for entry in call.entries:
        for each in (entry, *entry["top_logprobs"]):
            each["logprob"] /= call.params.get("temperature") or 1


@breaks("logprobs.rescoring", kind=3)
def logprobs_one_position_late(call):
    for content in call.sequences:
        values = [entry["logprob"] for entry in content]
        for entry, value in zip(content[1:], values, strict=False):
            set_logprob(entry, value)


@breaks("logprobs.rescoring", kind=3)
def alternatives_labelled_with_the_next_id(call):
    for entry in call.entries if call.route == "generate" else ():
        for other in entry["top_logprobs"][1:]:
            other["token_id"] += 2000


@breaks("logprobs.no-side-effect", kind=9)
def asking_for_logprobs_heats_the_sampler(call):
    if call.params.get("logprobs") is None:
        call.params["temperature"] = 2.0


ignoring("logprob_token_ids", "logprobs.chosen-ids", route="chat")
ignoring("logprob_token_ids", "logprobs.chosen-ids-alone", route="chat")


@breaks("finish.length", kind=11)
def length_reported_as_stop(call):
    replace_finish(call, "length", "stop")


@breaks("finish.length", kind=11)
def one_token_short(call):
    if call.params.get("max_tokens", 0) > max(1, call.params.get("min_tokens", 0)):
        call.params["max_tokens"] -= 1


@breaks("finish.stop", kind=11)
def stop_reported_as_length(call):
    replace_finish(call, "stop", "length")


@breaks("finish.stop-reason", kind=11)
def stop_reason_always_null(call):
    for choice in call.choices:
        choice["stop_reason"] = None


@breaks("finish.eos", kind=11)
def stop_ids_replace_eos(call):
    if call.params.get("stop_token_ids"):
        call.params["ignore_eos"] = True


@breaks("finish.stop-id", kind=11)
def only_the_first_stop_id_counts(call):
    del call.params.get("stop_token_ids", [])[1:]


ignoring("stop", "finish.stop-string")


@breaks("finish.immediate-stop", kind=11)
def lone_stop_token_stripped(call):
    for choice in call.choices:
        if choice["finish_reason"] == "stop" and len(choice["token_ids"]) == 1:
            choice["token_ids"] = []


@breaks("finish.stop-on-last-token", kind=11)
def length_wins_over_stop(call):
    for choice in call.choices:
        if len(choice["token_ids"]) == call.params.get("max_tokens"):
            choice["finish_reason"] = "length"


@breaks("finish.min-tokens", kind=11)
def min_tokens_one_too_few(call):
    if call.params.get("min_tokens"):
        call.params["min_tokens"] -= 1


ignoring("min_tokens", "finish.min-tokens-alone")
ignoring("ignore_eos", "finish.ignore-eos")


@breaks("finish.omitted-max-tokens", kind=9)
def omitted_max_tokens_means_16(call):
    call.params.setdefault("max_tokens", 16)


@breaks("finish.omitted-max-tokens", kind=9)
def omitted_max_tokens_means_100(call):
    call.params.setdefault("max_tokens", 100)


@breaks("finish.stop-string", kind=1)
def chat_text_is_empty(call):
    for choice in call.choices if call.route == "chat" else ():
        choice["message"] |= {"content": "", "reasoning": None}


@breaks("finish.context-limit", kind=11)
def context_limit_reported_as_stop(call):
    if len(call.body.get("token_ids", ())) + call.params.get("max_tokens", 0) > MINIATURE_CONTEXT:
        replace_finish(call, "length", "stop")


@breaks("sampling.top-k", kind=9)
def top_k_one_too_wide(call):
    if call.params.get("top_k", 0) > 0:
        call.params["top_k"] += 1


ignoring("top_p", "sampling.top-p")
ignoring("min_p", "sampling.min-p", route="chat")
ignoring("allowed_token_ids", "sampling.allowed-token-ids")
ignoring("bad_words", "sampling.bad-words")
ignoring("logit_bias", "sampling.logit-bias")
ignoring("presence_penalty", "sampling.presence-penalty")
ignoring("repetition_penalty", "sampling.repetition-penalty", route="chat")
ignoring("seed", "sampling.seed-repeats", route="generate")


@breaks("sampling.frequency-penalty", kind=9)
def frequency_penalty_acts_as_presence(call):
    call.params["presence_penalty"] = call.params.pop("frequency_penalty", 0)


@breaks("sampling.samples-differ", kind=10)
def first_sample_copied(call):
    for choice in call.choices[1:]:
        choice.update(call.choices[0], index=choice["index"])


@breaks("sampling.samples-differ", kind=10)
def one_seed_for_all(call):
    call.params["seed"] = 7


@breaks("isolation.chosen-ids", kind=5)
def neighbours_lose_their_alternatives(call):
    for entry in call.entries:
        entry["top_logprobs"] = []


@breaks("isolation.allowed-ids", kind=5)
def last_mask_applies_to_all(call):
    if "allowed_token_ids" in call.params:
        call.memory["allowed_token_ids"] = call.params["allowed_token_ids"]
    elif call.params.get("temperature") == 2:
        call.params.update(call.memory)
