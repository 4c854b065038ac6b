"""Faults in how bad requests are answered. A death is the proxy's own, so the real server lives on."""

from proxy import Raw

from faults.edits import prompt_of
from faults.registry import breaks

KEY = "the-test-key"
ERROR = b'{"error": {"message": "the engine is dead", "type": "InternalServerError"}}'


@breaks("errors.token-ids", kind=14)
def ids_are_cast_to_32_bits(call):
    if call.route == "generate":
        call.body["token_ids"] = [each % 2**32 if each >= 2**32 else each for each in prompt_of(call)]


@breaks("errors.prompt-length", kind=9)
def long_prompts_are_cut_silently(call):
    if len(prompt_of(call)) >= 512:
        call.body["token_ids"] = prompt_of(call)[-8:]


@breaks("errors.parameters", kind=15)
def bad_top_p_is_a_500(call):
    return Raw(500, ERROR) if call.params.get("top_p", 1) > 1 else None


@breaks("errors.unknown-model", kind=9)
def any_model_is_served(call):
    call.body.pop("model", None)


@breaks("errors.missing-field", kind=15)
def refusals_have_no_body(call):
    call.forward()
    return Raw(400, b"") if call.raw and call.raw.status == 400 else None


@breaks("errors.api-key", kind=15, every_path=True, environment={"VLLM_API_KEY": KEY}, probed=True)
def generate_is_not_guarded(call):
    guarded = call.path.startswith("/v1") and call.headers.get("Authorization") != f"Bearer {KEY}"
    return Raw(401, b'{"error": "Unauthorized"}') if guarded else None


def dies_of(clause_id, name, is_lethal, server="dense"):
    def fault(call):
        call.memory["dead"] = call.memory.get("dead") or is_lethal(call.params)
        return Raw(500, ERROR) if call.memory["dead"] else None

    fault.__name__ = f"dies_of_{name}"
    return breaks(clause_id, kind=15, server=server, every_path=True)(fault)


dies_of("errors.stop-id-outside", "a_stop_id", lambda params: max(params.get("stop_token_ids", [0])) > 10**6)
dies_of("errors.routing-start", "a_routing_start", lambda params: "routed_experts_prompt_start" in params, "moe")
dies_of("errors.long-minimum", "a_long_minimum", lambda params: params.get("min_tokens", 0) > 512)
dies_of("errors.long-id-lists", "a_long_id_list", lambda params: len(params.get("allowed_token_ids", ())) > 1024)
dies_of("errors.scored-batch", "a_scored_prompt", lambda params: params.get("prompt_logprobs") == 0)


@breaks("errors.long-id-lists", kind=15)
def long_id_list_is_a_500(call):
    return Raw(500, ERROR) if len(call.params.get("logit_bias", ())) > 1024 else None


@breaks("errors.seeded-chunks", kind=15)
def seeded_long_prompt_is_a_500(call):
    return Raw(500, ERROR) if "seed" in call.params else None


@breaks("errors.first-id-outside", kind=15)
def the_bound_is_off_by_one(call):
    if call.route == "generate":
        call.body["token_ids"] = [each - (each == 1664) for each in prompt_of(call)]
