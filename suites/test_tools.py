"""`tools.`: a tool call loses no token and says how it ended, and an output under a grammar obeys it."""

from functools import partial

from vllm_conformance import Case, Phase, Server, Target, clause
from vllm_conformance.checks.forced_calls import force_calls
from vllm_conformance.checks.steering import Steering, where_steerable
from vllm_conformance.families.errors.refusals import expect_survived
from vllm_conformance.families.tools import cases, grammars
from vllm_conformance.families.tools.calls import (
    expect_every_token,
    expect_message,
    expect_same_scores,
    expect_streamed_alike,
    sound,
)
from vllm_conformance.families.tools.endings import expect_due_reasons
from vllm_conformance.families.tools.turns import expect_next_turn
from vllm_conformance.wire.chat_choice import chat_choices


@clause(
    "tools.tokens",
    cases=cases.plain_and_rich,
    tokens=300,
    needs=["tool_parser", "streams"],
    private=True,
    harm="silent",
    effect="answers with tool calls lose token ids, or have missing or wrong logprobs",
    harm_by_subject={
        "completion tokens of a call": ("cosmetic", "`usage` miscounts the tokens of an answer with tool calls")
    },
)
def test_a_call_loses_no_token(server: Server, target: Target, case: Case) -> None:
    """The ids, the logprobs and the usage cover every token of an answer with tool calls, including its tags and EOS.
    This holds for whole and cut calls, streamed or not, with and without `return_token_ids`, and the logprobs are the
    same each way."""
    steering = Steering(server, target)
    with where_steerable():
        for forced, replies in force_calls(steering, case, partial(cases.counted_forms, target=target)):
            complete = [reply for reply in sound(replies) if expect_every_token(steering, reply, forced)]
            expect_same_scores(complete, target)


@clause(
    "tools.calls",
    cases=cases.plain_and_rich,
    tokens=200,
    needs=["tool_parser", "streams"],
    private=True,
    harm="silent",
    effect="parsed tool calls, or the text before them, differ from what the model generated",
)
def test_the_calls_are_those_generated(server: Server, target: Target, case: Case) -> None:
    """The message has each generated call in order, with its name, its arguments and an id of its own, and the text
    and the reasoning that came before the calls, streamed or not."""
    with where_steerable():
        for forced, replies in force_calls(Steering(server, target), case, partial(cases.parsed_forms, target=target)):
            for reply in sound(replies):
                for choice in chat_choices(reply):
                    expect_message(reply, choice, forced)


@clause(
    "tools.finish",
    cases=cases.one_call,
    tokens=300,
    needs=["tool_parser", "streams"],
    private=True,
    harm="silent",
    effect="cut, broken or forbidden tool calls count as whole ones, or the reverse",
)
def test_only_a_whole_call_says_tool_calls(server: Server, target: Target, case: Case) -> None:
    """The finish reason is `tool_calls` for a whole call and `length` for one that `max_tokens` cuts, streamed or not.
    It is `stop` for plain text, for arguments that are not JSON or that a stop string cuts, and with `tool_choice:
    "none"`."""
    steering = Steering(server, target)
    with where_steerable():
        for forced, replies in force_calls(steering, case, cases.whole_and_streamed):
            expect_due_reasons(steering, forced, replies)


@clause(
    "tools.next-turn",
    cases=cases.plain_and_rich,
    tokens=150,
    needs=["tool_parser", "streams", "chat_template"],
    private=True,
    harm="silent",
    effect="the prompt after a tool call does not keep the tokens that were generated",
)
def test_the_next_prompt_extends_the_call(server: Server, target: Target, case: Case) -> None:
    """After a tool call, the next turn's prompt starts with the earlier prompt and the generated ids, as far as the
    chat template keeps them. If the template itself rewrites them, that is no failure, and the report has a note."""
    steering = Steering(server, target)
    with where_steerable():
        for forced, replies in force_calls(steering, case, cases.whole_and_streamed):
            for reply in sound(replies):
                expect_next_turn(steering, reply, forced)


@clause(
    "tools.hidden-reasoning",
    cases=cases.one_call,
    needs=["tool_parser", "reasoning_parser", "streams"],
    private=True,
    harm="silent",
    effect="with `include_reasoning: false`, streams lose or change tool calls",
)
def test_hidden_reasoning_hides_no_call(server: Server, target: Target, case: Case) -> None:
    """With `include_reasoning: false`, a streamed answer has the same tool calls as one that is not streamed."""
    with where_steerable():
        for forced, replies in force_calls(Steering(server, target), case, cases.hidden_forms):
            for whole, streamed in zip(replies[::2], replies[1::2], strict=True):
                expect_streamed_alike(whole, streamed, forced)


@clause(
    "tools.grammar",
    cases=grammars.under_grammars,
    tokens=300,
    needs=["tokenize", "stop_strings"],
    private=True,
    harm="silent",
    effect="structured outputs do not obey their choice, regex or JSON schema",
)
def test_an_output_obeys_its_grammar(server: Server, target: Target, case: Case) -> None:
    """A structured output fits its choice, regex or JSON schema and has finish reason `stop`, on every route, streamed
    or not. One that is cut short is the start of one that fits. If the model reasons first, this applies to what
    follows the reasoning."""
    with where_steerable():
        grammars.expect_obeyed(Steering(server, target), case)


@clause(
    "tools.multiline-choice",
    cases=grammars.choices_of_several_lines,
    needs=["chat", "tokenize"],
    private=True,
    phase=Phase.LETHAL,
    harm="loud",
    effect="a structured-output choice with a line break kills the server",
    harm_by_subject={
        "output under a grammar": ("silent", "structured outputs do not obey a choice that has a line break"),
        "text under a grammar": ("silent", "the text of a choice with a line break comes back changed"),
    },
)
def test_a_choice_may_hold_a_line_break(server: Server, target: Target, case: Case) -> None:
    """A structured-output `choice` that contains a line break is obeyed like any other, and the server survives it."""
    steering = Steering(server, target)
    with where_steerable():
        for asked in grammars.prepared(steering, case):
            expect_survived(server, target, [asked.request], partial(grammars.expect_within_grammar, steering, asked))
