"""The symptoms of `fixtures/known_faults/generate.yaml`."""

from vllm_conformance.harness.expect import Violation
from vllm_conformance.symptoms import symptom
from vllm_conformance.target import Target
from vllm_conformance.wire.completion import MASKED, Reply

_OLD_DEFAULT_MAX_TOKENS = 16


@symptom("alternatives-mislabelled")
def _alternatives_mislabelled(reply: Reply, violation: Violation, target: Target) -> bool:
    positions = [position for completion in reply.completions for position in completion.positions]
    return all(other.token_id == position.own.token_id for position in positions for other in position.alternatives)


@symptom("omitted-max-tokens-means-16")
def _cut_at_16(reply: Reply, violation: Violation, target: Target) -> bool:
    endings = {(len(completion.token_ids), completion.finish_reason) for completion in reply.completions}
    return "max_tokens" not in reply.request.params and endings == {(_OLD_DEFAULT_MAX_TOKENS, "length")}


@symptom("choices-lost")
def _choices_lost(reply: Reply, violation: Violation, target: Target) -> bool:
    indexes = set(reply.indexes)
    return 0 < len(indexes) == len(reply.indexes) and indexes < set(range(reply.request.params.get("n", 1)))


@symptom("chosen-ids-cut")
def _chosen_ids_cut(reply: Reply, violation: Violation, target: Target) -> bool:
    asked = reply.request.params.get("logprobs")
    return asked is not None and violation.observed == violation.expected[: max(asked, 1)]


@symptom("chosen-ids-ignored")
def _chosen_ids_ignored(reply: Reply, violation: Violation, target: Target) -> bool:
    return "logprobs" not in reply.request.params and all(each.logprobs is None for each in reply.completions)


@symptom("chosen-ids-spoil-neighbours")
def _alternatives_replaced_by_padding(reply: Reply, violation: Violation, target: Target) -> bool:
    positions = [position for completion in reply.completions for position in completion.positions]
    short = [position for position in positions if len(position.alternatives) < reply.request.params["logprobs"]]
    # The padding is token 0 at minus infinity, so it merges with a sampled token 0.
    return bool(short) and all(position.best_first[1:] == [MASKED] or position.own.token_id == 0 for position in short)


@symptom("allowed-ids-leak")
def _confined_by_a_neighbour(reply: Reply, violation: Violation, target: Target) -> bool:
    allowed = target.dialect.read(violation.exchanges[-1]).request.params["allowed_token_ids"]
    return set(violation.observed) <= set(allowed)


@symptom("min-tokens-refused")
def _min_tokens_refused(reply: Reply, violation: Violation, target: Target) -> bool:
    params = reply.request.params
    return (
        "max_tokens" not in params
        and params.get("min_tokens", 0) > _OLD_DEFAULT_MAX_TOKENS
        and reply.exchange.status == 400
        and f"max_tokens={_OLD_DEFAULT_MAX_TOKENS}" in reply.exchange.response
    )


@symptom("speculation-runs-past-stop-string")
def _runs_past_stop_string(reply: Reply, violation: Violation, target: Target) -> bool:
    speculative = not target.has("logit_bias")
    stopped = all(completion.finish_reason == "stop" for completion in reply.completions)
    return speculative and stopped and bool(reply.request.stop_strings) and violation.observed > violation.expected


@symptom("grammar-rejects-tool-call")
def _grammar_rejects_tool_call(reply: Reply, violation: Violation, target: Target) -> bool:
    under_a_grammar = "structured_outputs" in reply.request.params and target.has("reasoning_parser")
    return under_a_grammar and reply.answer == "HTTP 500: Internal server error"
