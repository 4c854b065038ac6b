"""`shape.`: the cases and the known faults that concern a reply's form."""

from hypothesis import strategies as st

from vllm_conformance.contract.expect import Violation
from vllm_conformance.contract.symptom import symptom
from vllm_conformance.contract.target import Target
from vllm_conformance.strategies.parameters import GREEDY, scored
from vllm_conformance.strategies.texts import chat_routes, text_batch
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.request import Request


def greedy_chats(target: Target) -> st.SearchStrategy[list[Request]]:
    return text_batch(target, chat_routes(target), GREEDY | scored(target, 10) | {"max_tokens": 5})


@symptom("choices-lost")
def _choices_lost(reply: Reply, violation: Violation, target: Target) -> bool:
    indexes = set(reply.indexes)
    return 0 < len(indexes) == len(reply.indexes) and indexes < set(range(reply.request.params.get("n", 1)))


@symptom("grammar-rejects-tool-call")
def _grammar_rejects_tool_call(reply: Reply, violation: Violation, target: Target) -> bool:
    under_a_grammar = "structured_outputs" in reply.request.params and target.has("reasoning_parser")
    # The `tools.` clauses end the reasoning themselves, or hold the tag off with a bias.
    steered = reply.exchange.sender.startswith("tools.") and (reply.request.route == "chat" or target.has("logit_bias"))
    return under_a_grammar and not steered and reply.answer == "HTTP 500: Internal server error"
