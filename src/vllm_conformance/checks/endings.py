"""Where an output is due to end, and why."""

from collections.abc import Iterable, Iterator

from vllm_conformance.contract.expect import expect
from vllm_conformance.contract.target import Target
from vllm_conformance.wire.completion import Completion, Reply


def stop_ids(completion: Completion, target: Target) -> set[int]:
    """The ids known to end this output."""
    eos_ids = () if completion.params.get("ignore_eos") else target.eos_ids
    return {*eos_ids, *completion.params.get("stop_token_ids", ())}


def token_limit(completion: Completion, target: Target) -> int:
    room = target.context_length - len(completion.prompt_ids)
    limit: int = min(completion.params.get("max_tokens", room), room)
    return limit


def plain_reason(completion: Completion) -> str:
    """Chat says `tool_calls` for `stop` where the output calls one of the request's tools."""
    calls_a_tool = completion.finish_reason == "tool_calls" and "tools" in completion.params
    return "stop" if calls_a_tool else completion.finish_reason


def could_have_stopped(completion: Completion, target: Target) -> bool:
    """Whether its last token may have been a reason to stop, as far as the ids can tell."""
    if not completion.token_ids:
        return False
    last = completion.token_ids[-1]
    eos_unknown = target.model is None and not completion.params.get("ignore_eos")
    may_be_eos = eos_unknown and last not in target.ordinary_ids
    return may_be_eos or last in stop_ids(completion, target) or bool(completion.request.stop_strings)


def forced(completions: Iterable[Completion]) -> Iterator[Completion]:
    """Those that kept to the ids they were confined to. The `sampling.` clauses report the others."""
    return (each for each in completions if set(each.token_ids) <= set(each.request.favoured_ids))


def due(completion: Completion, target: Target) -> tuple[int, str]:
    """The length and finish reason of a forced output: one word repeated, then perhaps a favoured stop."""
    limit, minimum = token_limit(completion, target), completion.params.get("min_tokens", 0)
    allowed = completion.request.favoured_ids
    if allowed[-1] in stop_ids(completion, target):
        return (minimum + 1, "stop") if minimum < limit else (limit, "length")
    count = tokens_to_a_stop_string(completion, target)
    return (count, "stop") if count else (limit, "length")


def tokens_to_a_stop_string(completion: Completion, target: Target) -> int | None:
    """How many repeats of the forced word first complete one, past `min_tokens` and within the limit."""
    text = next((word.text for word in target.words if word.id == completion.request.favoured_ids[0]), "")
    counts = range(completion.params.get("min_tokens", 0) + 1, token_limit(completion, target) + 1)
    stops = completion.request.stop_strings
    return next((count for count in counts if any(stop in text * count for stop in stops)), None) if stops else None


def expect_ending(completion: Completion, tokens: int, reason: str) -> None:
    where = f"finish_reason {completion.finish_reason}"
    if expect(completion, where=where).equal("number of tokens", observed=len(completion.token_ids), expected=tokens):
        expect(completion).equal("finish reason", observed=completion.finish_reason, expected=reason)


def expect_due_endings(completions: Iterable[Completion], target: Target) -> None:
    for completion in forced(completions):
        expect_ending(completion, *due(completion, target))


def due_text(completion: Completion, target: Target) -> str:
    """For an output of one repeated word."""
    text = "".join(word.text for token_id in completion.token_ids for word in target.words if word.id == token_id)
    return text[: min((text.find(stop) for stop in completion.request.stop_strings if stop in text), default=None)]


def expect_due_text(completion: Completion, target: Target) -> None:
    if completion.text is not None:
        observed, expected = (repr(text.strip()) for text in (completion.text, due_text(completion, target)))
        expect(completion).equal("text", observed=observed, expected=expected)


def expect_accepted(reply: Reply) -> bool:
    """Checks that the answer is HTTP 200."""
    return expect(reply).equal("answer to a valid request", observed=reply.answer, expected="HTTP 200")


def expect_ok(reply: Reply) -> bool:
    """Only a refusal counts as a check: a call that is merely accepted has shown nothing yet."""
    return reply.exchange.status == 200 or expect_accepted(reply)
