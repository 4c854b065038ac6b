"""By what the known faults of tool calls and grammars are recognised."""

from vllm_conformance.contract.expect import Violation
from vllm_conformance.contract.symptom import symptom
from vllm_conformance.contract.target import Target
from vllm_conformance.families.tools.grammars import WAITS_FOR_REASONING
from vllm_conformance.reference.questions import has_grammar
from vllm_conformance.wire.chat_choice import ToolCall, chat_choices
from vllm_conformance.wire.completion import Reply


def _calls_called_finished(reply: Reply, violation: Violation, due: str) -> list[ToolCall]:
    finished = [choice for choice in chat_choices(reply) if choice.finish_reason == "tool_calls"]
    return [call for choice in finished for call in choice.calls] if violation.expected == due else []


def _are_json(calls: list[ToolCall]) -> bool:
    return all(call.parsed_arguments is not None for call in calls)


def _forbids_calls(reply: Reply) -> bool:
    return reply.request.params.get("tool_choice") == "none"


@symptom("streamed-call-loses-logprobs")
def _held_back_logprobs_lost(reply: Reply, violation: Violation, target: Target) -> bool:
    """The chunks that say nothing are left out. Each of the others, after the one with the role, has its logprobs."""
    pieces = reply.stream.pieces[0][1:] if reply.stream and not reply.request.asks_for_ids else []
    scored = all((piece.get("logprobs") or {}).get("content") for piece in pieces)
    return bool(pieces) and scored and all(piece["delta"] for piece in pieces[:-1])


@symptom("streamed-cut-call-finishes")
def _streamed_cut_call(reply: Reply, violation: Violation, target: Target) -> bool:
    return reply.request.streams and bool(_calls_called_finished(reply, violation, "length"))


@symptom("streamed-bare-tag-finishes")
def _streamed_bare_tag(reply: Reply, violation: Violation, target: Target) -> bool:
    """After reasoning, a blank line comes before the tag."""
    empty = [choice.finish_reason for choice in chat_choices(reply) if not (choice.calls or choice.content.strip())]
    return reply.request.streams and violation.expected == "length" and empty == ["tool_calls"]


@symptom("cut-call-finishes")
def _cut_call(reply: Reply, violation: Violation, target: Target) -> bool:
    calls = _calls_called_finished(reply, violation, "length")
    return not reply.request.streams and bool(calls) and _are_json(calls)


@symptom("streamed-broken-call-finishes")
def _broken_call(reply: Reply, violation: Violation, target: Target) -> bool:
    """The model was forced to begin that call. One that the server made up, or spoilt itself, is another fault."""
    calls = _calls_called_finished(reply, violation, "stop")
    forced = (reply.request.params.get("structured_outputs") or {}).get("regex", "")
    begun = all(call.name and call.name in forced for call in calls)
    return reply.request.streams and begun and not _forbids_calls(reply) and not _are_json(calls)


@symptom("streamed-call-despite-none")
def _call_despite_none(reply: Reply, violation: Violation, target: Target) -> bool:
    return reply.request.streams and _forbids_calls(reply) and bool(_calls_called_finished(reply, violation, "stop"))


@symptom("hidden-reasoning-swallows-call")
def _call_swallowed(reply: Reply, violation: Violation, target: Target) -> bool:
    in_pieces = min(reply.request.params.get("logit_bias", {}).values(), default=0) < 0
    return in_pieces and not any(choice.calls or choice.content for choice in chat_choices(reply))


@symptom("grammar-waits-for-reasoning")
def _grammar_waits(reply: Reply, violation: Violation, target: Target) -> bool:
    """The output is what it would be with no grammar at all: the favoured word, if there is one, to the limit."""
    favoured = reply.request.favoured_ids
    unbound = not favoured or all(each.token_ids == favoured * each.params["max_tokens"] for each in reply.completions)
    return violation.cause == WAITS_FOR_REASONING and unbound


def _has_a_multiline_choice(reply: Reply) -> bool:
    return any("\n" in text for text in (reply.request.params.get("structured_outputs") or {}).get("choice") or ())


@symptom("multiline-choice-fails")
def _multiline_choice_fails(reply: Reply, violation: Violation, target: Target) -> bool:
    return _has_a_multiline_choice(reply) and reply.exchange.status == 500


@symptom("multiline-choice-kills")
def _multiline_choice_kills(reply: Reply, violation: Violation, target: Target) -> bool:
    return _has_a_multiline_choice(reply)


def _needs_one_backend(reply: Reply) -> bool:
    params = reply.request.params
    return has_grammar(params) if reply.request.route == "chat" else "choice" in params.get("structured_outputs", ())


@symptom("grammar-backends-clash")
def _backends_clash(reply: Reply, violation: Violation, target: Target) -> bool:
    """With `logprobs`, generate complains instead that none came."""
    said = str(violation.observed)
    return _needs_one_backend(reply) and ("Internal server error" in said or "generation returned none" in said)


@symptom("grammar-backends-clash-unstreamed")
def _backends_clash_unstreamed(reply: Reply, violation: Violation, target: Target) -> bool:
    return _needs_one_backend(reply) and violation.observed == '"error"'
