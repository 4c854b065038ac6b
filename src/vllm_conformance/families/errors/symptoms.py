"""The known faults that `errors.` meets. All deaths look alike, so each is known by its input and its server."""

from collections.abc import Sequence

from vllm_conformance.contract.expect import Violation
from vllm_conformance.contract.symptom import symptom
from vllm_conformance.contract.target import Target
from vllm_conformance.families.errors.invalid import LONGEST_ID_LIST
from vllm_conformance.wire.completion import Reply

_ANY_VOCABULARY = 2**19


def _is_beyond_the_vocabulary(token_ids: Sequence[int], target: Target) -> bool:
    return max(token_ids, default=0) >= (target.model.vocab_size if target.model else _ANY_VOCABULARY)


def _minimum_does_not_fit(reply: Reply, target: Target) -> bool:
    return bool(len(reply.prompt_ids) + reply.request.params.get("min_tokens", 0) > target.context_length)


@symptom("stop-id-outside-kills")
def _stop_id_outside(reply: Reply, violation: Violation, target: Target) -> bool:
    params = reply.request.params
    return params.get("min_tokens", 0) > 0 and _is_beyond_the_vocabulary(params.get("stop_token_ids", ()), target)


@symptom("routing-start-kills")
def _routing_start(reply: Reply, violation: Violation, target: Target) -> bool:
    start: int = reply.request.params.get("routed_experts_prompt_start", -1)
    return target.has("routed_experts") and start >= len(reply.prompt_ids)


@symptom("long-minimum-never-ends")
def _never_ends(reply: Reply, violation: Violation, target: Target) -> bool:
    timed_out = reply.exchange.status is None and reply.exchange.response.startswith("no answer within")
    return timed_out and reply.request.params.get("max_tokens") is not None and _minimum_does_not_fit(reply, target)


@symptom("long-minimum-stops-the-engine")
def _stops_the_engine(reply: Reply, violation: Violation, target: Target) -> bool:
    return reply.request.params.get("max_tokens", 0) is None and _minimum_does_not_fit(reply, target)


@symptom("long-id-list-kills")
def _long_id_list(reply: Reply, violation: Violation, target: Target) -> bool:
    return target.has("runner_v2") and len(reply.request.favoured_ids) > LONGEST_ID_LIST


@symptom("seeded-chunks-kill")
def _seeded_chunks(reply: Reply, violation: Violation, target: Target) -> bool:
    params = reply.request.params
    is_cut = target.prefill_chunk is not None and len(reply.prompt_ids) > target.prefill_chunk
    draws_by_seed = "seed" in params and params.get("temperature") != 0
    return is_cut and draws_by_seed and target.on_a_cpu and not target.has("runner_v2")


@symptom("scored-batch-kills")
def _scored_batch(reply: Reply, violation: Violation, target: Target) -> bool:
    return "prompt_logprobs" in reply.request.params and not target.has("prompt_logprobs")


@symptom("first-id-outside-kills")
def _first_id_outside(reply: Reply, violation: Violation, target: Target) -> bool:
    model = target.model
    return model is not None and reply.prompt_ids == [model.vocab_size] and model.tokenizer_size == model.vocab_size


@symptom("unchecked-id-kills")
def _unchecked_id(reply: Reply, violation: Violation, target: Target) -> bool:
    return _is_beyond_the_vocabulary(reply.prompt_ids, target) and not target.has("stop_strings")


@symptom("generate-needs-no-key")
def _served_without_a_key(reply: Reply, violation: Violation, target: Target) -> bool:
    return "Authorization" in reply.exchange.headers and reply.exchange.status == 200


@symptom("router-refuses-in-plain-text")
def _plain_text(reply: Reply, violation: Violation, target: Target) -> bool:
    return reply.exchange.response.startswith("Failed to deserialize the JSON body into the target type: ")
