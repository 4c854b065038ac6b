"""Wrong numbers that a server agrees with itself about, and wrong samplers."""

import itertools

from faults.edits import answer_to, map_outputs, map_prompts, prompt_of, set_logprob, shift_late
from faults.registry import breaks


def scale_temperature(call, factor):
    if call.params.get("temperature"):
        call.params["temperature"] = min(2.0, call.params["temperature"] * factor)


@breaks("reference.sampled", kind=2, cause="1.03 times", word="logprobs-mode")
def every_logprob_three_percent_low(call):
    map_outputs(call, lambda value: value * 1.03)
    map_prompts(call, lambda value: value * 1.03)


@breaks("reference.sampled", kind=3, cause="shifted by one", word="shifted")
def outputs_shifted_by_one(call):
    shift_late(call)


@breaks("reference.sampled", kind=2, server="processed", cause="fit temperature 1.2", word="logprobs-mode")
def processed_with_a_temperature_a_fifth_too_high(call):
    scale_temperature(call, 1.2)


@breaks("reference.sampled", kind=9, server="processed", word="hidden-filter", cause="a hidden top_k 20 ")
def processed_with_a_hidden_top_k(call):
    if call.params.get("top_k", 0) <= 0:
        call.params["top_k"] = 20


@breaks("reference.sampled", kind=2, word="offset", cause="-0.30", extended=True)
def every_logprob_three_tenths_low(call):
    map_outputs(call, lambda value: value - 0.3)


@breaks("reference.sampled", kind=3, word="late-positions")
def wrong_only_deep_in_the_context(call):
    if len(prompt := prompt_of(call)) > 300:
        answer_to(call, prompt[:-1][::-1] + prompt[-1:])


@breaks("reference.sampled", kind=3, rare=True, word="shifted")
def one_reply_in_fifty_shifted(call):
    if next(call.memory.setdefault("count", itertools.count(1))) % 50 == 0:
        shift_late(call)


@breaks("reference.sampled", kind=12, word="late-positions")
def token_lost_on_resume(call):
    """The output goes on from a context that lacks a token which the reply holds."""
    if call.route == "generate" and call.params.get("ignore_eos") and call.params.get("max_tokens", 0) > 8:
        call.params["max_tokens"] += 1
        for choice in call.choices:
            del choice["token_ids"][4:5]
            del (choice["logprobs"] or {"content": []})["content"][4:5]
            call.reply["usage"]["completion_tokens"] -= 1
            call.reply["usage"]["total_tokens"] -= 1


@breaks("reference.alternatives", kind=6, word=None, cause="only their alternatives")
def alternatives_of_the_position_before(call):
    for content in call.sequences:
        for entry, earlier in zip(content[:0:-1], content[-2::-1], strict=True):
            others = [each for each in earlier["top_logprobs"][1:] if each.get("token_id") != entry.get("token_id")]
            entry["top_logprobs"][1 : 1 + len(others)] = others


@breaks("reference.prompt", kind=4, word="logprobs-mode")
def prompt_logprobs_five_percent_low(call):
    map_prompts(call, lambda value: value * 1.05)


@breaks("logprobs.rescoring", kind=3)
def output_logprobs_biased_by_three_hundredths(call):
    map_outputs(call, lambda value: value - 0.03)


@breaks("logprobs.rescoring", kind=6)
def logprob_is_zero_unless_alternatives_are_asked_for(call):
    for entry in call.entries if call.params.get("logprobs") in (0, 1) else ():
        set_logprob(entry, 0.0)


@breaks("logprobs.range", kind=6, rare=True)
def one_reply_in_fifty_has_filler(call):
    if next(call.memory.setdefault("count", itertools.count(1))) % 50 == 0:
        for content in call.sequences:
            set_logprob(content[0], -9999.0)


@breaks("sampling.distribution", kind=2, cause="a fifth too high")
def temperature_a_fifth_too_high(call):
    scale_temperature(call, 1.2)


@breaks("sampling.distribution", kind=2, cause="a fifth too low")
def temperature_a_fifth_too_low(call):
    scale_temperature(call, 0.8)


@breaks("sampling.distribution", kind=9)
def temperature_always_one(call):
    if call.params.get("temperature"):
        call.params["temperature"] = 1.0


@breaks("sampling.distribution", kind=9)
def hidden_top_k(call):
    if call.params.get("top_k", 0) <= 0:
        call.params["top_k"] = 50


@breaks("sampling.distribution", kind=9)
def any_top_k_means_greedy(call):
    if call.params.get("top_k", 0) > 0:
        call.params["top_k"] = 1


@breaks("sampling.defaults", kind=9)
def omitted_top_p_is_narrow(call):
    call.params.setdefault("top_p", 0.5)


@breaks("sampling.distribution", kind=2)
def half_the_temperature_only_with_a_seed(call):
    if "seed" in call.params:
        scale_temperature(call, 0.5)


@breaks("reference.alternatives", kind=6, word="shifted")
def lower_alternatives_carry_each_others_ids(call):
    for entry in call.entries if call.route == "generate" else ():
        lower = entry["top_logprobs"][2:]
        for each, token_id in zip(lower, [other["token_id"] for other in reversed(lower)], strict=True):
            each["token_id"] = token_id


@breaks("reference.sampled", kind=3, word="late-positions")
def drifts_after_a_hundred_tokens(call):
    for content in call.sequences if not call.params.get("allowed_token_ids") else ():
        for entry in content[100:]:
            set_logprob(entry, entry["logprob"] - 1.0)


@breaks("sampling.top-p", kind=9)
def top_p_of_095_is_ignored(call):
    if call.params.get("top_p") == 0.95:
        call.params["top_p"] = 1.0


@breaks("logprobs.greedy", kind=9)
def greedy_is_a_very_low_temperature(call):
    if call.params.get("temperature") == 0:
        call.params["temperature"] = 0.1


@breaks("logprobs.alternative-mass", kind=6)
def every_probability_a_tenth_too_high(call):
    map_outputs(call, lambda value: min(value + 0.1, 0.0))


@breaks("logprobs.precision", kind=4, cause="decimals", senders=["traffic.fixed-texts", "traffic.seeded-samples"])
def prompt_logprobs_rounded_to_three_decimals(call):
    map_prompts(call, lambda value: round(value, 3))
