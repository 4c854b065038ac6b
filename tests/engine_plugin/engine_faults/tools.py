"""Faults in tool calls and grammars."""

import json

from . import plants


def _edit_streamed_choices(wrap, edit):
    """`edit` gets each chunk's choice and the request, as they are about to be sent."""
    from vllm.entrypoints.openai.chat_completion import serving

    @wrap(serving, "maybe_filter_parallel_tool_calls")
    def on_its_way(original, choice, request):
        if request.stream and request.tools:
            edit(choice, request)
        return original(choice, request)


def _says_nothing(choice):
    return not (choice.finish_reason or choice.delta.content or choice.delta.reasoning or choice.delta.tool_calls)


@plants("tools.tokens", kind=1)
def held_back_tokens_lose_their_logprobs(wrap):
    """Undoes the fix of vLLM issue 37738."""

    def edit(choice, request):
        if _says_nothing(choice) and not request.return_token_ids:
            choice.logprobs = None

    _edit_streamed_choices(wrap, edit)


@plants("tools.tokens", kind=1, extended=True)
def held_back_tokens_lose_their_ids(wrap):
    """vLLM issue 27482."""

    def edit(choice, request):
        if _says_nothing(choice):
            choice.token_ids = None

    _edit_streamed_choices(wrap, edit)


@plants("tools.tokens", kind=6, extended=True)
def held_back_tokens_get_a_logprob_of_zero(wrap):
    def edit(choice, request):
        for entry in choice.logprobs.content if _says_nothing(choice) and choice.logprobs else ():
            entry.logprob = 0.0

    _edit_streamed_choices(wrap, edit)


@plants("tools.finish", kind=11)
def a_cut_stream_says_tool_calls(wrap):
    """Undoes the fix of vLLM issue 53269."""

    def edit(choice, request):
        if choice.finish_reason == "length":
            choice.finish_reason = "tool_calls"

    _edit_streamed_choices(wrap, edit)


@plants("tools.finish", kind=11, extended=True)
def a_whole_streamed_call_says_stop(wrap):
    def edit(choice, request):
        if choice.finish_reason == "tool_calls":
            choice.finish_reason = "stop"

    _edit_streamed_choices(wrap, edit)


@plants("tools.finish", kind=11, extended=True)
def a_required_streamed_call_says_stop(wrap):
    def edit(choice, request):
        if choice.finish_reason == "tool_calls" and request.tool_choice == "required":
            choice.finish_reason = "stop"

    _edit_streamed_choices(wrap, edit)


@plants("tools.calls", kind=14)
def every_streamed_call_is_the_first(wrap):
    def edit(choice, request):
        for call in choice.delta.tool_calls or ():
            call.index = 0

    _edit_streamed_choices(wrap, edit)


@plants("tools.hidden-reasoning", kind=1)
def hiding_the_reasoning_hides_the_calls(wrap):
    def edit(choice, request):
        if not request.include_reasoning:
            choice.delta.tool_calls = []

    _edit_streamed_choices(wrap, edit)


def _edit_parsed(wrap, edit):
    from vllm.tool_parsers.hermes_tool_parser import Hermes2ProToolParser

    @wrap(Hermes2ProToolParser, "extract_tool_calls")
    def extract(original, *arguments, **options):
        edit(found := original(*arguments, **options))
        return found


@plants("tools.calls", kind=14, extended=True)
def the_text_before_a_call_is_lost(wrap):
    _edit_parsed(wrap, lambda found: found.tools_called and setattr(found, "content", None))


@plants("tools.next-turn", kind=14)
def the_parser_sorts_the_arguments(wrap):
    def edit(found):
        for call in found.tool_calls:
            call.function.arguments = json.dumps(json.loads(call.function.arguments), sort_keys=True)

    _edit_parsed(wrap, edit)


@plants("tools.next-turn", kind=14, extended=True)
def earlier_calls_reach_the_template_as_compact_text(wrap):
    from vllm.renderers import chat_utils

    @wrap(chat_utils, "_postprocess_messages")
    def postprocess(original, conversation):
        original(conversation)
        for call in (call for message in conversation for call in message.get("tool_calls") or ()):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], separators=(",", ":"))


def _edit_grammars(wrap, edit):
    from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

    @wrap(XgrammarBackend, "compile_grammar")
    def compile_grammar(original, self, kind, text, *arguments, **options):
        return original(self, kind, edit(kind.name, text), *arguments, **options)


@plants("tools.grammar", kind=9)
def a_schema_requires_nothing(wrap):
    _edit_grammars(wrap, lambda kind, text: json.dumps(json.loads(text) | {"required": []}) if kind == "JSON" else text)


@plants("tools.grammar", kind=9, extended=True)
def a_schema_allows_further_members(wrap):
    def edit(kind, text):
        return json.dumps(json.loads(text) | {"additionalProperties": True}) if kind == "JSON" else text

    _edit_grammars(wrap, edit)


@plants("tools.grammar", kind=9, extended=True)
def a_grammar_never_starts_after_reasoning(wrap):
    from vllm.v1.structured_output import StructuredOutputManager

    @wrap(StructuredOutputManager, "accept_tokens")
    def accept_tokens(original, self, request, *arguments):
        waits = request.use_structured_output and request.structured_output_request.reasoning_ended is False
        return waits or original(self, request, *arguments)


@plants("tools.multiline-choice", kind=9)
def a_line_break_in_a_choice_is_taken_for_a_backslash(wrap):
    _edit_grammars(wrap, lambda kind, text: text.replace(r"\n", r"\\n") if kind == "GRAMMAR" else text)
