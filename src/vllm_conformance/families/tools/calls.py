"""What must hold of a reply whose tool calls were forced."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from vllm_conformance.checks.agreement import weighed_difference
from vllm_conformance.checks.closeness import Comparison, expect_close
from vllm_conformance.checks.endings import expect_ok
from vllm_conformance.checks.forced_calls import Forced
from vllm_conformance.checks.steering import Steering
from vllm_conformance.checks.streams import asks_for_usage, expect_no_error
from vllm_conformance.checks.template import shared_length
from vllm_conformance.contract.expect import expect, not_applicable, note
from vllm_conformance.contract.target import Target
from vllm_conformance.wire.chat_choice import ChatChoice, ToolCall, chat_choices
from vllm_conformance.wire.completion import MASKED, Reply

PART_OF_A_CHARACTER = "\ufffd"


def sound(replies: Iterable[Reply]) -> Iterator[Reply]:
    """Reports a refusal, an error event or a missing choice. `shape.schema` reports an unreadable reply."""
    for reply in replies:
        if expect_ok(reply) and reply.readable and expect_no_error(reply):
            indexes, due = sorted(reply.indexes), list(range(reply.request.params.get("n", 1)))
            # The subject is that of `shape.choices`, by which a known fault is recognised.
            if indexes == due or expect(reply).equal("choice indexes", observed=indexes, expected=due):
                yield reply


def spells(steering: Steering, ids: list[int], forced: Forced, whole: bool = True) -> bool:
    """Whether these are the ids of the forced output and an EOS, or else of its beginning."""
    said = ids[:-1] if whole else ids
    if said == (forced.ids if whole else forced.ids[: len(said)]):
        return True
    # Some tokenizers drop or add a space at the start of a text.
    text, due = (steering.text_of(each).lstrip(" ") for each in (said, forced.ids))
    return text == due if whole else due.startswith(text.rstrip(PART_OF_A_CHARACTER))


def expect_every_token(steering: Steering, reply: Reply, forced: Forced) -> bool:
    """For a request with one choice. Says whether its ids and the labels of its logprobs are right."""
    (choice,), request, check = chat_choices(reply), reply.request, expect(reply)
    limit = request.params["max_tokens"]
    whole = limit >= forced.request.params["max_tokens"]
    accounts = {"token ids": choice.token_ids} if request.asks_for_ids else {}
    if "logprobs" in request.params:
        accounts["logprobs"] = choice.scores.own.token_ids.tolist()
    for name, ids in accounts.items():
        is_labelled = min(ids, default=0) >= 0
        holds = is_labelled and (whole or len(ids) == limit) and spells(steering, ids, forced, whole)
        due = f"the {len(forced.ids) + 1} tokens of" if whole else f"the first {limit} tokens of"
        observed = holds or f"{len(ids)}: {steering.text_of(ids) if is_labelled else ids!r}"
        if not check.that(f"{name} of a call", holds, expected=f"{due} {forced.text!r}", observed=observed):
            return False
    first, *others = accounts.values()
    if others and not check.equal("labels of a call's logprobs", observed=others[0], expected=first):
        return False
    if "logprobs" in accounts:
        values = choice.scores.own.logprobs
        check.at_each("logprob", values > MASKED, expected=f"above {MASKED:g}", observed=values)
    if not request.streams or asks_for_usage(reply):
        used = reply.usage and reply.usage.completion_tokens
        check.equal("completion tokens of a call", observed=used, expected=len(first))
    return True


def expect_same_scores(replies: Sequence[Reply], target: Target) -> None:
    """The reference cannot repeat a grammar's mask, so only another reply shows a logprob that was made up."""
    scored = [(reply, chat_choices(reply)[0].scores.own) for reply in replies if "logprobs" in reply.request.params]
    comparisons: list[Comparison] = []
    for (earlier, due), (reply, own) in product(scored[:1], scored[1:]):
        shared = shared_length(due.token_ids.tolist(), own.token_ids.tolist())
        pairs = zip(own.logprobs[:shared].tolist(), due.logprobs[:shared].tolist(), strict=True)
        rows = [[weighed_difference(*pair)] for pair in pairs]
        comparisons.append(Comparison(reply, earlier, rows, repeats=shared if comparisons else 0))
    if comparisons:
        expect_close("logprobs of a call in another form", comparisons, target.tolerance)


def _shown(calls: list[ToolCall]) -> list[str]:
    return [f"{call.name}({call.arguments})" for call in calls]


def has_the_calls(choice: ChatChoice, forced: Forced) -> bool:
    """A parser may respace the arguments. Their text is compared, since Python takes 1 for true."""
    observed, expected = (
        [
            (call.name, repr(sorted(parsed.items())) if (parsed := call.parsed_arguments) is not None else None)
            for call in calls
        ]
        for calls in (choice.calls, forced.calls)
    )
    return observed == expected


def expect_message(reply: Reply, choice: ChatChoice, forced: Forced) -> None:
    check = expect(reply, where=f"forced to be {forced.text!r}")
    same = has_the_calls(choice, forced)
    if not check.that("tool calls", same, expected=_shown(forced.calls), observed=_shown(choice.calls)):
        return
    ids = [call.id for call in choice.calls]
    check.that("ids of the calls", all(ids) and len(set(ids)) == len(ids), expected="one of its own each", observed=ids)
    # Parsers differ in the white space that they keep around a tag.
    for name, text in (("content", choice.content), ("reasoning", choice.reasoning)):
        due = forced.answer.get(name, "")
        check.equal(f"{name} before a call", observed=repr(text.strip()), expected=repr(due.strip()))


def expect_streamed_alike(whole: Reply, streamed: Reply, forced: Forced) -> None:
    """A parser may take an answer that never ends its reasoning for reasoning, but then it must do so both ways."""
    if len(list(sound([whole, streamed]))) < 2:
        return
    (choice,), (joined,) = chat_choices(whole), chat_choices(streamed)
    if not has_the_calls(choice, forced):
        not_applicable("the reasoning parser takes a call without reasoning before it for reasoning")
        return
    same, check = has_the_calls(joined, forced), expect(streamed, whole)
    check.that("tool calls when streamed", same, expected=_shown(choice.calls), observed=_shown(joined.calls))
    if not choice.scores:
        note("With `include_reasoning: false` the server withholds the logprobs, so a trainer must leave it on.")
