"""The known faults of the Rust frontend and of Dynamo."""

from dataclasses import replace

from vllm_conformance.checks.endings import token_limit
from vllm_conformance.checks.template import ChatTemplate
from vllm_conformance.contract.expect import Violation
from vllm_conformance.contract.symptom import symptom
from vllm_conformance.contract.target import Target
from vllm_conformance.wire.completion import Position, Reply
from vllm_conformance.wire.rendering import as_parts, prompt_ids_in
from vllm_conformance.wire.request import PATHS, Request


def _positions(reply: Reply) -> list[Position]:
    return [position for completion in reply.completions for position in completion.positions]


@symptom("negative-top-k-refused")
def _negative_top_k_refused(reply: Reply, violation: Violation, target: Target) -> bool:
    return reply.request.params.get("top_k") == -1 and "integer `-1`, expected u32" in reply.answer


@symptom("logit-bias-refused")
def _logit_bias_refused(reply: Reply, violation: Violation, target: Target) -> bool:
    return any(f'string "{key}", expected u32' in reply.answer for key in reply.request.params.get("logit_bias", ()))


@symptom("stop-strings-ignored")
@symptom("last-stop-string-ignored")
def _stop_strings_ignored(reply: Reply, violation: Violation, target: Target) -> bool:
    ran_on = [
        each.finish_reason == "length" and len(each.token_ids) == token_limit(each, target)
        for each in reply.completions
    ]
    return bool(reply.request.stop_strings) and not reply.request.params.get("stop_token_ids") and ran_on == [True]


@symptom("tied-rank-repeated")
def _tied_rank_repeated(reply: Reply, violation: Violation, target: Target) -> bool:
    return all(map(_ranked_but_for_a_tie, _positions(reply)))


def _ranked_but_for_a_tie(position: Position) -> bool:
    """The sampled token has the last rank among its equals, and leaves its own place in the list empty."""
    own, others = position.own, position.alternatives[1:]
    first = 1 + sum(other.logprob > own.logprob for other in others)
    last = 1 + sum(other.logprob >= own.logprob for other in others)
    ranks = [other.rank for other in others]
    places = range(1, len(others) + 2)
    # If it is the list's worst, more of its equals may lie beyond the end.
    counts_its_equals = own.rank == last or (last == len(places) and (own.rank or 0) > last)
    return counts_its_equals and any(
        ranks == [place for place in places if place != empty] for empty in range(first, last + 1)
    )


@symptom("prompt-logprobs-unordered")
def _prompt_logprobs_unordered(reply: Reply, violation: Violation, target: Target) -> bool:
    return bool(reply.prompt_positions) and violation.observed[0] is None


@symptom("sampled-token-not-first")
@symptom("alternatives-unordered")
def _alternatives_unordered(reply: Reply, violation: Violation, target: Target) -> bool:
    return all((each.by_token or {}).get(each.own.token_id or 0) == each.own.logprob for each in _positions(reply))


@symptom("neighbours-alternatives-listed")
@symptom("neighbours-alternatives-streamed")
def _too_many_alternatives(reply: Reply, violation: Violation, target: Target) -> bool:
    fewest = max(reply.request.params["logprobs"], 1)
    counts = [len(position.alternatives) for position in _positions(reply)]
    cuts = reply.request.route == "generate" and not target.is_at_least("0.33")
    return bool(counts) and not cuts and min(counts) >= fewest and max(counts) > fewest


@symptom("both-reasoning-names-refused")
def _both_names_refused(reply: Reply, violation: Violation, target: Target) -> bool:
    both = any({"reasoning", "reasoning_content"} <= turn.keys() for turn in reply.exchange.request.get("messages", ()))
    return both and reply.exchange.status == 400 and "Failed to deserialize" in reply.answer


@symptom("special-token-spacing-refused")
def _spacing_refused(reply: Reply, violation: Violation, target: Target) -> bool:
    return reply.exchange.status == 400 and "spaces_between_special_tokens is not supported" in reply.answer


@symptom("text-parts-run-together")
def _parts_run_together(reply: Reply, violation: Violation, target: Target) -> bool:
    """The ids must be the template's for the same conversation with its parts run together."""
    chat = Request.from_body(PATHS["chat"], reply.exchange.request)
    if not target.has("chat_template") or all(len(as_parts(turn["content"] or "")) < 2 for turn in chat.messages):
        return False
    texts = ("".join(part["text"] for part in as_parts(turn["content"] or "")) for turn in chat.messages)
    joined = [turn | {"content": text} for turn, text in zip(chat.messages, texts, strict=True)]
    return prompt_ids_in(reply) in ChatTemplate(target).prompts(replace(chat, messages=joined), {})
