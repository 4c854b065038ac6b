"""Faults of tool calls and grammars that need no change in the engine."""

from proxy import Raw

from faults.edits import each_piece
from faults.registry import breaks


@breaks("tools.grammar", kind=9, extended=True)
def streamed_completions_drop_the_grammar(call):
    if call.route == "completions" and call.streams:
        call.body.pop("structured_outputs", None)


@breaks("tools.grammar", kind=9, extended=True)
def response_format_is_dropped(call):
    call.body.pop("response_format", None)


@breaks("tools.finish", kind=9, extended=True)
def tool_choice_is_dropped(call):
    if call.body.get("tool_choice") == "none":
        del call.body["tool_choice"]


@breaks("tools.tokens", kind=1, extended=True)
def usage_leaves_out_the_tags(call):
    if call.route == "chat" and any(choice["message"].get("tool_calls") for choice in call.choices):
        call.reply["usage"]["completion_tokens"] -= 2


@breaks("tools.tokens", kind=1, extended=True)
def a_streamed_call_loses_its_eos(call):
    each_piece(call, lambda piece: piece.get("finish_reason") == "tool_calls" and piece.update(token_ids=[]))


@breaks("tools.calls", kind=14, extended=True)
def the_parser_crashes_on_every_call(call):
    if "tool_call" in call.body.get("structured_outputs", {}).get("regex", ""):
        return Raw(500, b'{"error": {"message": "Internal server error"}}')
    return None


@breaks("tools.finish", kind=14, extended=True)
def a_demanded_streamed_call_loses_its_last_brace(call):
    def edit(piece):
        for part in piece["delta"].get("tool_calls") or ():
            if arguments := part["function"].get("arguments"):
                part["function"]["arguments"] = arguments.replace("}", "")

    if call.body.get("tool_choice") not in (None, "auto", "none"):
        each_piece(call, edit)
