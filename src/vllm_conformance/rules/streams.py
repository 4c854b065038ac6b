"""What must hold between a stream and the same answer unstreamed."""

from collections.abc import Sequence

from vllm_conformance.harness.expect import expect
from vllm_conformance.rules.agreement import expect_same_answers
from vllm_conformance.rules.endings import forced
from vllm_conformance.target import Target
from vllm_conformance.wire.completion import Completion, Reply
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.routing import decode_routing
from vllm_conformance.wire.server import Server
from vllm_conformance.wire.stream import Stream


def send_streamed(server: Server, requests: Sequence[Request], usage: bool = False) -> list[tuple[Reply, Stream]]:
    """Those that came back readable. The `shape.` clauses report the others."""
    replies = server.send([request.streamed(usage) for request in requests])
    return [(reply, reply.stream) for reply in replies if reply.stream]


def send_both_ways(server: Server, requests: Sequence[Request]) -> list[tuple[Reply, Reply]]:
    """Each answer whole and streamed, where both came back readable."""
    replies = server.send([*requests, *(request.streamed() for request in requests)])
    pairs = zip(replies[: len(requests)], replies[len(requests) :], strict=True)
    return [(whole, streamed) for whole, streamed in pairs if whole.only and streamed.stream]


def expect_no_error(reply: Reply) -> bool:
    """Counts as a check only when it fails, since the mere absence of an error shows nothing."""
    errors = [event["error"] for event in reply.stream.errors] if reply.stream else []
    shown = next((error.get("message") if isinstance(error, dict) else error for error in errors), None)
    return not errors or expect(reply).that("error event in a valid stream", False, expected="none", observed=shown)


def expect_scored(completion: Completion) -> bool:
    labels = [position.own.token_id for position in completion.logprobs or ()]
    return expect(completion).equal("ids that have a logprob", observed=labels, expected=completion.token_ids)


def expect_joined_equals_whole(pairs: Sequence[tuple[Reply, Reply]], target: Target) -> None:
    for whole, streamed in pairs:
        if not (expect_no_error(streamed) and whole.only):
            continue
        if expect(streamed, whole).equal("choice indexes", observed=streamed.indexes, expected=whole.indexes):
            _expect_same_choice(whole.only, streamed.completions[0], target)
    expect_same_answers("when streamed", pairs, target)


def _expect_same_choice(whole: Completion, joined: Completion, target: Target) -> None:
    """Free outputs may part at a near-tie, so only forced ones must have the very same tokens."""
    exact: dict[str, tuple[object, object]] = {
        "number of tokens": (len(joined.token_ids), len(whole.token_ids)),
        "finish reason": (joined.finish_reason, whole.finish_reason),
    }
    if list(forced([whole])):
        exact["token ids"] = (joined.token_ids, whole.token_ids)
        exact["stop_reason"] = (joined.stop_reason, whole.stop_reason)
        # A reasoning parser trims the whole text, but not its pieces.
        exact["text"] = (repr((joined.text or "").strip()), repr((whole.text or "").strip()))
    if whole.request.route == "generate" and target.is_at_least("0.24"):
        exact["shape of routed_experts"] = (_routing_shape(joined), _routing_shape(whole))
    check = expect(joined, whole)
    same = all(check.equal(f"{name} when streamed", observed=got, expected=due) for name, (got, due) in exact.items())
    if same and whole.labels_match and expect_scored(joined):
        counts = target.dialect.alternative_counts(whole.request.route, whole.params["logprobs"])
        listed = {len(position.alternatives) for position in joined.logprobs or ()}
        check.that("alternatives when streamed", listed <= counts, expected=sorted(counts), observed=sorted(listed))


def _routing_shape(completion: Completion) -> tuple[int, ...] | str:
    try:
        return decode_routing(completion.routed_experts).shape
    except ValueError as error:
        return str(error)


def two_token_characters(tokenized: Sequence[Reply]) -> list[tuple[str, int, int]]:
    """Each character that the tokenizer splits in two, with its ids. The first reply is the anchor's."""
    anchor, *others = [ids if isinstance(ids := reply.document.get("tokens"), list) else [] for reply in tokenized]
    return [
        (reply.exchange.request["prompt"][-1], ids[-2], ids[-1])
        for reply, ids in zip(tokenized[1:], others, strict=True)
        if anchor and ids[:-2] == anchor and ids[-2] != ids[-1]
    ]
