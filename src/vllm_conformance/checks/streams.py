"""What must hold of any stream."""

from vllm_conformance.contract.expect import expect
from vllm_conformance.wire.completion import Completion, Reply


def asks_for_usage(reply: Reply) -> bool:
    return bool((reply.request.extra.get("stream_options") or {}).get("include_usage"))


def stands_for_a_whole_reply(reply: Reply) -> bool:
    """Whether the stream was asked for all that a whole reply has, and did not break off."""
    return reply.stream is not None and reply.request.asks_for_ids and asks_for_usage(reply) and not reply.stream.errors


def expect_no_error(reply: Reply) -> bool:
    """Counts as a check only when it fails, since the mere absence of an error shows nothing."""
    errors = [event["error"] for event in reply.stream.errors] if reply.stream else []
    shown = next((error.get("message") if isinstance(error, dict) else error for error in errors), None)
    said = f'the error "{shown}"'
    return not errors or expect(reply).that("error event in a valid stream", False, expected="none", observed=said)


def expect_scored(completion: Completion) -> bool:
    labels = [position.own.token_id for position in completion.logprobs or ()]
    return expect(completion).equal("ids that have a logprob", observed=labels, expected=completion.token_ids)
