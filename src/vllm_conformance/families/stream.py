"""`stream.`: what must hold between a stream and the same answer whole. A case holds its requests unstreamed."""

from collections.abc import Sequence

from hypothesis import strategies as st

from vllm_conformance.checks.agreement import expect_same_answers
from vllm_conformance.checks.endings import forced
from vllm_conformance.checks.streams import expect_no_error, expect_scored
from vllm_conformance.contract.expect import Violation, expect
from vllm_conformance.contract.symptom import symptom
from vllm_conformance.contract.target import OVERWHELMING_BIAS, Target
from vllm_conformance.strategies.parameters import GREEDY, scored
from vllm_conformance.strategies.tokens import real_text, words
from vllm_conformance.wire.completion import Completion, Reply
from vllm_conformance.wire.request import NEUTRAL, Request
from vllm_conformance.wire.routing import decode_routing
from vllm_conformance.wire.server import Server
from vllm_conformance.wire.stream import Stream

# Two bytes each in UTF-8, and too rare for most vocabularies to hold whole. The last two are unassigned.
_RARE_CHARACTERS = "\u04a9\u01c5\u0223\u07cb\u0496\u0182\u0378\u07fb"
ANCHOR = "a"
"""Goes before such a character, since some tokenizers mark the start of a text."""


@st.composite
def endings(draw: st.DrawFn, target: Target) -> list[Request]:
    """Forced outputs that end by length on each route, by a stop id and by a stop string."""
    opener, word = draw(words(target, 2))
    params = GREEDY | target.confining([word.id]) | scored(target, draw(st.integers(0, 3)) + 2)
    params["max_tokens"] = draw(st.integers(3, 8))
    batch = [target.saying(route, [opener]).with_params(**params) for route in target.routes]
    batch.append(batch[0].with_params(stop_token_ids=[word.id]))
    if target.has("stop_strings") and target.has("logit_bias"):
        # Its start is held back from the text while it may still match, but not from the ids.
        batch.append(batch[draw(st.integers(0, len(target.routes) - 1))].with_params(stop=[word.text * 2]))
    return batch


@st.composite
def endings_and_free_text(draw: st.DrawFn, target: Target) -> list[Request]:
    free = Request("generate", draw(real_text(target)), GREEDY | scored(target, 5) | {"max_tokens": 6})
    return [*draw(endings(target)), free]


@st.composite
def one_a_route(draw: st.DrawFn, target: Target) -> list[Request]:
    params = GREEDY | {"max_tokens": draw(st.integers(2, 8)), "ignore_eos": True}
    return [target.saying(route, draw(words(target, 1))).with_params(**params) for route in target.routes]


@st.composite
def ragged_choices(draw: st.DrawFn, target: Target) -> list[Request]:
    cast = draw(words(target, 4))
    ids = [word.id for word in cast[1:]]
    params = NEUTRAL | scored(target, 0) | target.confining(ids) | {"temperature": 2.0, "stop_token_ids": ids[:1]}
    counts = {"generate": target.max_choices, "chat": 2}
    return [
        target.saying(route, cast[:1]).with_params(**params, n=counts[route], max_tokens=draw(st.integers(4, 8)))
        for route in target.routes
    ]


def scored_prompts(target: Target) -> st.SearchStrategy[list[Request]]:
    counts = st.integers(0, min(2, target.max_logprobs))
    return st.builds(
        lambda prompt, count: [Request("generate", prompt, GREEDY | {"max_tokens": 1, "prompt_logprobs": count})],
        real_text(target),
        counts,
    )


def rare_characters(target: Target) -> st.SearchStrategy[list[Request]]:
    """Asks for the ids of `ANCHOR`, and then of each character after it."""
    return st.permutations(_RARE_CHARACTERS).map(
        lambda characters: [
            Request.to("/tokenize", {"prompt": ANCHOR + text, "add_special_tokens": False})
            for text in ["", *characters]
        ]
    )


def spelling(target: Target, first: int, second: int) -> Request:
    """A chat reply of these two tokens: the bias puts them in order, and the penalty sinks each once it is out."""
    bias = {str(first): OVERWHELMING_BIAS, str(second): 0.55 * OVERWHELMING_BIAS}
    params = GREEDY | scored(target, 0) | {"logit_bias": bias, "repetition_penalty": 100.0, "max_tokens": 2}
    return target.saying("chat", target.words[:1]).with_params(**params)


def send_streamed(server: Server, requests: Sequence[Request], usage: bool = False) -> list[tuple[Reply, Stream]]:
    """Those that came back readable. The `shape.` clauses report the others."""
    replies = server.send([request.streamed(usage) for request in requests])
    return [(reply, reply.stream) for reply in replies if reply.stream]


def send_both_ways(server: Server, requests: Sequence[Request]) -> list[tuple[Reply, Reply]]:
    """Each answer whole and streamed, where both came back readable."""
    replies = server.send([*requests, *(request.streamed() for request in requests)])
    pairs = zip(replies[: len(requests)], replies[len(requests) :], strict=True)
    return [(whole, streamed) for whole, streamed in pairs if whole.only and streamed.stream]


def expect_joined_equals_whole(pairs: Sequence[tuple[Reply, Reply]], target: Target) -> None:
    for whole, streamed in pairs:
        if not (expect_no_error(streamed) and whole.only):
            continue
        if expect(streamed, whole).equal("choice indexes", observed=streamed.indexes, expected=whole.indexes):
            _expect_same_choice(whole.only, streamed, target)
    expect_same_answers("when streamed", pairs, target)


def _expect_same_choice(whole: Completion, streamed: Reply, target: Target) -> None:
    """Free outputs may part at a near-tie, so only forced ones must have the very same tokens."""
    joined = streamed.completions[0]
    exact: dict[str, tuple[object, object]] = {
        "number of tokens": (len(joined.token_ids), len(whole.token_ids)),
        "finish reason": (joined.finish_reason, whole.finish_reason),
    }
    if list(forced([whole])):
        exact["token ids"] = (joined.token_ids, whole.token_ids)
        exact["stop_reason"] = (joined.stop_reason, whole.stop_reason)
        # A reasoning parser trims the whole text, but not its pieces.
        exact["text"] = (repr((joined.text or "").strip()), repr((whole.text or "").strip()))
    is_reported = _lost_routing_in_a_merge(streamed, joined) and not target.is_at_least("0.31")  # by `stream.routing`
    if whole.request.route == "generate" and target.is_at_least("0.24") and not is_reported:
        exact["shape of routed_experts"] = (_routing_shape(joined), _routing_shape(whole))
    check = expect(joined, whole)
    same = all(check.equal(f"{name} when streamed", observed=got, expected=due) for name, (got, due) in exact.items())
    if same and whole.labels_match and expect_scored(joined):
        counts = target.dialect.alternative_counts(whole.request.route, whole.params["logprobs"])
        listed = {len(position.alternatives) for position in joined.logprobs or ()}
        check.that("alternatives when streamed", listed <= counts, expected=sorted(counts), observed=sorted(listed))


def _lost_routing_in_a_merge(reply: Reply, completion: Completion) -> bool:
    last = reply.stream.pieces[completion.index][-1] if reply.stream else {}
    return completion.routed_experts is None and len(last.get("token_ids") or ()) > 1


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


@symptom("streamed-choices-crash")
def _choices_crash(reply: Reply, violation: Violation, target: Target) -> bool:
    return bool(reply.request.params.get("n", 1) > 1 and violation.observed == 'the error "list index out of range"')


@symptom("streamed-prompt-logprobs-dropped")
def _prompt_logprobs_dropped(reply: Reply, violation: Violation, target: Target) -> bool:
    return reply.only is not None and reply.prompt_logprobs is None


@symptom("streamed-routing-lost")
def _routing_lost(reply: Reply, violation: Violation, target: Target) -> bool:
    return all(_lost_routing_in_a_merge(reply, each) for each in reply.completions if not each.routed_experts)
