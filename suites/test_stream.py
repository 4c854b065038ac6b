"""`stream.`: a streamed answer is the same answer, in pieces."""

from vllm_conformance import Case, Reply, Server, Target, Usage, clause, expect, not_applicable
from vllm_conformance.checks.endings import expect_ok
from vllm_conformance.checks.streams import asks_for_usage, expect_no_error, expect_scored
from vllm_conformance.families.stream import (
    endings,
    endings_and_free_text,
    expect_joined_equals_whole,
    one_a_route,
    ragged_choices,
    rare_characters,
    scored_prompts,
    send_both_ways,
    send_streamed,
    spelling,
    two_token_characters,
)
from vllm_conformance.families.stream_echo import echoes, expect_echoes
from vllm_conformance.families.stream_tokens import alternating_words, expect_every_token
from vllm_conformance.wire.own_lines import is_refused_line
from vllm_conformance.wire.stream import DONE


@clause(
    "stream.same-answer",
    cases=endings_and_free_text,
    tokens=60,
    needs=["streams"],
    harm="silent",
    effect="streamed answers differ from the same answers without streaming",
)
def test_chunks_add_up_to_the_whole(server: Server, target: Target, case: Case) -> None:
    """The chunks, joined, have the tokens, logprobs, text and finish reason of the answer that is not streamed."""
    expect_joined_equals_whole(send_both_ways(server, case), target)


@clause(
    "stream.every-token",
    cases=alternating_words,
    tokens=300,
    needs=["streams"],
    harm="silent",
    effect="streams lose, repeat or reorder tokens",
)
def test_no_token_is_lost_repeated_or_moved(server: Server, target: Target, case: Case) -> None:
    """A stream has each token once and in order, in its ids, its logprobs and its text: on every route, with or without
    ids and usage, and when a chunk holds several tokens."""
    for reply in server.send(case):
        indexes = list(range(reply.request.params.get("n", 1)))
        is_sound = reply.stream and expect_no_error(reply)
        if is_sound and expect(reply).equal("streamed choices", observed=reply.indexes, expected=indexes):
            for completion in reply.completions:
                expect_every_token(reply, completion, target)


@clause(
    "stream.unbroken",
    needs=["streams"],
    harm="silent",
    effect="streams end without `[DONE]`, so they may have been cut short",
)
def test_streams_run_to_their_end(exchanges: list[Reply]) -> None:
    """Every stream of the run that asks for usage reaches `[DONE]` without an error event. Its chunks are then joined
    and checked like any other reply."""
    for reply in exchanges:
        is_due = asks_for_usage(reply) and reply.exchange.purpose != "private" and not is_refused_line(reply)
        if reply.stream and is_due and expect_no_error(reply):
            expect(reply).equal("last event", observed=reply.stream.events[-1:], expected=[DONE])


@clause(
    "stream.routing", needs=["streams", "routed_experts"], harm="silent", effect="streams lack their `routed_experts`"
)
def test_streams_have_their_routing(exchanges: list[Reply], target: Target) -> None:
    """From vLLM 0.24 on, every choice that generate streams to its end has `routed_experts`."""
    if not target.is_at_least("0.24"):
        not_applicable("before 0.24, a stream has no routing", irrelevant=True)
        return
    for reply in (each for each in exchanges if each.stream and each.request.route == "generate"):
        for choice in (each for each in reply.completions if each.finish_reason in ("stop", "length")):
            routing = choice.routed_experts
            expect(choice).that("streamed routed_experts", bool(routing), expected="an array", observed=routing)


@clause(
    "stream.echo",
    cases=echoes,
    tokens=20,
    needs=["completions", "stop_strings", "prompt_logprobs"],
    private=True,
    harm="silent",
    effect="with `echo`, completions returns the wrong text or logprobs",
    harm_by_subject={"text_offset": ("cosmetic", "with `echo`, `text_offset` points to the wrong places in the text")},
)
def test_echo_puts_the_prompt_first(server: Server, target: Target, case: Case) -> None:
    """With `echo`, the text and logprobs of completions begin with the prompt, streamed or not, even at `max_tokens` 0.
    Only the first token has no logprob, the others match generate's, and `text_offset` says where each token begins."""
    control, *replies = server.send(case)
    if expect_ok(control):
        sound = [each for each in replies if expect_ok(each) and each.readable and expect_no_error(each)]
        expect_echoes(control, sound, target)


@clause(
    "stream.one-finish",
    cases=endings,
    tokens=20,
    needs=["streams"],
    harm="silent",
    effect="a stream's finish reason is missing, repeated, or comes before its last chunk",
)
def test_exactly_one_finish(server: Server, case: Case) -> None:
    """Exactly one chunk of a choice has a finish reason: its last."""
    for reply, stream in send_streamed(server, case):
        for pieces in stream.pieces.values() if expect_no_error(reply) else ():
            finishing = [nth for nth, piece in enumerate(pieces) if piece.get("finish_reason")]
            expect(reply, where="by their places, from 0").equal(
                "chunks with a finish reason", observed=finishing, expected=[len(pieces) - 1]
            )


@clause(
    "stream.done",
    cases=one_a_route,
    tokens=10,
    needs=["streams"],
    harm="cosmetic",
    effect="streams do not end with exactly one whole `[DONE]` event",
)
def test_done_ends_the_stream(server: Server, case: Case) -> None:
    """A stream ends with one whole `[DONE]` event."""
    for reply, stream in send_streamed(server, case):
        places = [nth for nth, event in enumerate(stream.events) if event == DONE]
        if expect(reply).equal("text after the last whole event", observed=repr(stream.leftover), expected="''"):
            expect(reply, where="by their places, from 0").equal(
                "events that are [DONE]", observed=places, expected=[len(stream.events) - 1]
            )


@clause(
    "stream.usage",
    cases=one_a_route,
    tokens=10,
    needs=["streams"],
    harm="cosmetic",
    effect="a stream's `usage` is missing, wrong, or not in a last chunk by itself",
)
def test_usage_comes_last(server: Server, case: Case) -> None:
    """With `include_usage`, the last chunk has no choice, and counts the prompt and the tokens streamed."""
    for reply, stream in send_streamed(server, case, usage=True):
        if reply.only and reply.prompt_ids:
            prompt, generated = len(reply.prompt_ids), len(reply.only.token_ids)
            if expect(reply).equal(
                "usage", observed=reply.usage, expected=Usage(prompt, generated, prompt + generated)
            ):
                last = stream.chunks[-1]
                alone = bool(last.get("usage")) and not last["choices"]
                expect(reply).that("last chunk", alone, expected="usage and no choice", observed=last)


@clause(
    "stream.choices",
    cases=ragged_choices,
    tokens=30,
    needs=["streams", "n", "sampling"],
    harm="silent",
    effect="streams with `n` above 1 lose choices, tokens or logprobs",
)
def test_every_choice_is_streamed(server: Server, case: Case) -> None:
    """With `n` above 1, every choice is streamed to its own end, with a logprob for each token."""
    for reply, _ in send_streamed(server, case):
        params = reply.request.params
        if not expect_no_error(reply):
            continue
        expect(reply).equal("streamed choices", observed=reply.indexes, expected=list(range(params["n"])))
        for choice in filter(expect_scored, reply.completions):
            stopped = choice.token_ids[-1:] == params["stop_token_ids"]
            due = "stop" if stopped else "length" if len(choice.token_ids) == params["max_tokens"] else "more tokens"
            expect(choice).equal("finish reason", observed=choice.finish_reason, expected=due)


@clause(
    "stream.split-characters",
    cases=rare_characters,
    needs=["streams", "chat", "tokenize", "logit_bias"],
    harm="silent",
    effect="streams garble characters that span two tokens, or lose their ids or logprobs",
)
def test_a_split_character_loses_nothing(server: Server, target: Target, case: Case) -> None:
    """A character that is split across tokens arrives whole in chat's text, and each token keeps its id and logprob."""
    tokenized = server.send(case)
    split = two_token_characters(tokenized)
    if not split and all(reply.document.get("tokens") for reply in tokenized):
        not_applicable("the tokenizer splits none of the rare characters in two")
    for character, *ids in 3 * split[:1]:  # A busy server may put both tokens into one chunk, which splits nothing.
        for whole, streamed in send_both_ways(server, [spelling(target, *ids)]):
            if whole.only and whole.only.token_ids == ids and whole.only.text == character:
                expect_joined_equals_whole([(whole, streamed)], target)


@clause(
    "stream.prompt-logprobs",
    cases=scored_prompts,
    needs=["streams", "prompt_logprobs"],
    private=True,
    harm="silent",
    effect="streams leave out the prompt logprobs that were asked for",
)
def test_prompt_logprobs_are_not_dropped(server: Server, case: Case) -> None:
    """A streamed request for prompt logprobs gets them or is refused."""
    for reply in server.send([request.streamed() for request in case]):
        refused = reply.exchange.status == 400 or bool(reply.stream and reply.stream.errors)
        observed = f"{reply.answer} with {len(reply.prompt_logprobs or ())}"
        expect(reply).that(
            "streamed prompt logprobs",
            refused or bool(reply.prompt_positions),
            expected=f"{len(reply.prompt_ids)}, or a refusal",
            observed=observed,
        )
