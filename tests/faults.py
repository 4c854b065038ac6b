"""Seeded faults, each named for its flaw and paired with the clause that must catch it."""

import math
from collections import defaultdict

from proxy import Raw

SEEDED = defaultdict(list)
MINIATURE_CONTEXT = 512


def breaks(clause_id):
    def register(fault):
        SEEDED[clause_id].append(fault)
        return fault

    return register


def ignoring(name, clause_id, route=None):
    def fault(call):
        if route in (None, call.route):
            call.params.pop(name, None)

    fault.__name__ = f"{route or 'server'}_ignores_{name}"
    return breaks(clause_id)(fault)


def set_logprob(entry, value):
    entry["logprob"] = value
    for first in entry["top_logprobs"][:1]:
        first["logprob"] = value


def replace_finish(call, old, new):
    for choice in call.choices:
        if choice["finish_reason"] == old:
            choice["finish_reason"] = new


@breaks("shape.accepted")
def refuses_prompt_id_zero(call):
    return Raw(400, b'{"error": {"message": "falsy id"}}') if 0 in call.body.get("token_ids", ()) else None


@breaks("shape.schema")
def token_ids_as_floats(call):
    for choice in call.choices:
        choice["token_ids"] = [float(each) for each in choice["token_ids"]]


@breaks("shape.schema")
def nan_logprob(call):
    for content in call.sequences:
        content[-1]["logprob"] = math.nan


@breaks("shape.vocabulary")
def id_beyond_the_vocabulary(call):
    for choice in call.choices if not call.params.get("logprobs") else ():
        choice["token_ids"][0] = 10**6


@breaks("shape.choices")
def last_choice_lost(call):
    del call.choices[max(1, len(call.choices) - 1) :]


@breaks("shape.usage")
def usage_counts_only_the_first_choice(call):
    if call.choices:
        usage = call.reply["usage"]
        usage["completion_tokens"] = len(call.choices[0]["token_ids"])
        usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]


@breaks("shape.prompt-ids")
def prompt_gets_a_leading_token(call):
    if call.route == "generate":
        call.body["token_ids"].insert(0, 5)


@breaks("shape.routes-agree")
def completions_drops_half_the_prompt(call):
    if call.route == "completions":
        del call.body["prompt"][len(call.body["prompt"]) // 2 :]


@breaks("logprobs.one-per-token")
def stop_token_has_no_logprob(call):
    for choice in call.choices:
        if choice["finish_reason"] == "stop" and choice["logprobs"]:
            choice["logprobs"]["content"].pop()


@breaks("logprobs.labels")
def entries_reversed(call):
    for content in call.sequences:
        content.reverse()


@breaks("logprobs.range")
def last_logprob_is_filler(call):
    for content in call.sequences:
        set_logprob(content[-1], -9999.0)


@breaks("logprobs.range")
def last_logprob_is_positive(call):
    for content in call.sequences:
        set_logprob(content[-1], 0.25)


@breaks("logprobs.alternative-count")
def at_most_three_alternatives(call):
    for entry in call.entries:
        del entry["top_logprobs"][3:]


@breaks("logprobs.alternative-labels")
def alternatives_carry_the_sampled_id(call):
    for entry in call.entries if call.route == "generate" else ():
        for other in entry["top_logprobs"]:
            other["token_id"] = entry["token_id"]


@breaks("logprobs.alternative-order")
def alternatives_worst_first(call):
    for entry in call.entries:
        entry["top_logprobs"][1:] = entry["top_logprobs"][:0:-1]


@breaks("logprobs.alternative-mass")
def runner_up_inflated(call):
    for entry in call.entries:
        for other in entry["top_logprobs"][1:2]:
            other["logprob"] = math.log(0.6) if other["logprob"] < math.log(0.6) else other["logprob"]


@breaks("logprobs.greedy")
def greedy_samples(call):
    if call.params.get("temperature") == 0:
        call.params["temperature"] = 1.0


@breaks("logprobs.prompt")
def prompt_logprobs_shifted(call):
    if call.choices and (items := call.reply.get("prompt_logprobs")):
        items.append(items.pop(0))


@breaks("logprobs.mode")
def temperature_leaks_into_raw_logprobs(call):
    for entry in call.entries:
        for each in (entry, *entry["top_logprobs"]):
            each["logprob"] /= call.params.get("temperature") or 1


@breaks("logprobs.rescoring")
def logprobs_one_position_late(call):
    for content in call.sequences:
        values = [entry["logprob"] for entry in content]
        for entry, value in zip(content[1:], values, strict=False):
            set_logprob(entry, value)


@breaks("logprobs.rescoring")
def alternatives_labelled_with_the_next_id(call):
    for entry in call.entries if call.route == "generate" else ():
        for other in entry["top_logprobs"][1:]:
            other["token_id"] += 2000


@breaks("logprobs.no-side-effect")
def asking_for_logprobs_heats_the_sampler(call):
    if call.params.get("logprobs") is None:
        call.params["temperature"] = 2.0


ignoring("logprob_token_ids", "logprobs.chosen-ids", route="chat")
ignoring("logprob_token_ids", "logprobs.chosen-ids-alone", route="chat")


@breaks("finish.length")
def length_reported_as_stop(call):
    replace_finish(call, "length", "stop")


@breaks("finish.length")
def one_token_short(call):
    if call.params.get("max_tokens", 0) > max(1, call.params.get("min_tokens", 0)):
        call.params["max_tokens"] -= 1


@breaks("finish.stop")
def stop_reported_as_length(call):
    replace_finish(call, "stop", "length")


@breaks("finish.stop-reason")
def stop_reason_always_null(call):
    for choice in call.choices:
        choice["stop_reason"] = None


@breaks("finish.eos")
def stop_ids_replace_eos(call):
    if call.params.get("stop_token_ids"):
        call.params["ignore_eos"] = True


@breaks("finish.stop-id")
def only_the_first_stop_id_counts(call):
    del call.params.get("stop_token_ids", [])[1:]


ignoring("stop", "finish.stop-string")


@breaks("finish.immediate-stop")
def lone_stop_token_stripped(call):
    for choice in call.choices:
        if choice["finish_reason"] == "stop" and len(choice["token_ids"]) == 1:
            choice["token_ids"] = []


@breaks("finish.stop-on-last-token")
def length_wins_over_stop(call):
    for choice in call.choices:
        if len(choice["token_ids"]) == call.params.get("max_tokens"):
            choice["finish_reason"] = "length"


@breaks("finish.min-tokens")
def min_tokens_one_too_few(call):
    if call.params.get("min_tokens"):
        call.params["min_tokens"] -= 1


ignoring("min_tokens", "finish.min-tokens-alone")
ignoring("ignore_eos", "finish.ignore-eos")


@breaks("finish.omitted-max-tokens")
def omitted_max_tokens_means_16(call):
    call.params.setdefault("max_tokens", 16)


@breaks("finish.context-limit")
def context_limit_reported_as_stop(call):
    if len(call.body.get("token_ids", ())) + call.params.get("max_tokens", 0) > MINIATURE_CONTEXT:
        replace_finish(call, "length", "stop")


@breaks("sampling.top-k")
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


@breaks("sampling.frequency-penalty")
def frequency_penalty_acts_as_presence(call):
    call.params["presence_penalty"] = call.params.pop("frequency_penalty", 0)


@breaks("sampling.samples-differ")
def first_sample_copied(call):
    for choice in call.choices[1:]:
        choice.update(call.choices[0], index=choice["index"])


@breaks("sampling.samples-differ")
def one_seed_for_all(call):
    call.params["seed"] = 7


@breaks("isolation.chosen-ids")
def neighbours_lose_their_alternatives(call):
    for entry in call.entries:
        entry["top_logprobs"] = []


@breaks("isolation.allowed-ids")
def last_mask_applies_to_all(call, last={}):  # noqa: B006
    if "allowed_token_ids" in call.params:
        last["allowed_token_ids"] = call.params["allowed_token_ids"]
    elif call.params.get("temperature") == 2:
        call.params.update(last)
