"""`tools.next-turn`: what the prompt that holds a call and its result keeps of the turn that made the call.

A multi-turn trainer joins the turns into one sequence, so the next prompt must begin with this turn's ids. Where the
chat template itself rewrites the turn, as Qwen3's drops an empty <think> block, the server need keep only what the
template keeps.
"""

from dataclasses import replace
from typing import Any

from vllm_conformance.checks.forced_calls import Forced, turn_ends
from vllm_conformance.checks.steering import Steering
from vllm_conformance.checks.template import due_prompts, shared_length
from vllm_conformance.contract.expect import expect, not_applicable, note
from vllm_conformance.contract.target import CHAT_OPENING
from vllm_conformance.families.tools.calls import has_the_calls, sound, spells
from vllm_conformance.wire.chat_choice import ToolCall, chat_choices
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.request import Request

_REWRITTEN = (
    "The chat template rewrites a tool call's turn as it came, so the next prompt does not extend it. That is no fault "
    "of the server, but a trainer that joins turns into one sequence must carry the ids itself."
)


def _next_turn(forced: Forced, said: dict[str, Any], calls: list[ToolCall]) -> Request:
    answer = {"role": "assistant", **said, "tool_calls": [call.to_json() for call in calls]}
    results = [{"role": "tool", "tool_call_id": call.id, "content": CHAT_OPENING} for call in calls]
    params = {name: forced.request.params[name] for name in ("tools", "chat_template_kwargs", "temperature")}
    return Request("chat", params=params | {"max_tokens": 1}, messages=[*forced.request.messages, answer, *results])


def _holds(prompt: list[int], run: list[int]) -> bool:
    return any(prompt[start : start + len(run)] == run for start in range(len(prompt)))


def expect_next_turn(steering: Steering, earlier: Reply, forced: Forced) -> None:
    """`tools.calls` and `tools.tokens` report an earlier reply that is itself wrong."""
    (choice,) = chat_choices(earlier)
    is_right = has_the_calls(choice, forced) and all(call.id for call in choice.calls)
    if not (is_right and earlier.echoed_prompt and spells(steering, choice.token_ids, forced)):
        return
    # A prompt is tokenized from text, so a spelling that only the grammar brought about cannot come back.
    output = forced.ids + [each for each in choice.token_ids[-1:] if each in turn_ends(steering.target)]
    tokens = earlier.echoed_prompt + output
    # A server may write the tools in its own way, which must not lower the bar for what comes after them.
    by_template = steering.rendered(forced.request)
    longer_by = len(earlier.echoed_prompt) - len(by_template)
    as_it_came = {"content": choice.content} | ({"reasoning": choice.reasoning} if choice.reasoning else {})
    # Templates add their own white space, and many keep the tags of an empty reasoning only if it has some.
    tidied = {"content": choice.content.strip(), "reasoning": choice.reasoning or "\n"}
    # The template gets the arguments that were generated, so a parser that reorders them is not excused.
    generated = [replace(call, id=got.id) for call, got in zip(forced.calls, choice.calls, strict=True)]
    for said in (as_it_came, tidied):
        due = due_prompts(_next_turn(forced, said, generated), steering.target)
        if any(len(prompt) + longer_by >= steering.target.context_length for prompt in due):
            not_applicable("the turn after a tool call does not fit into the context; raise --max-model-len")
            return
        limit = min((shared_length(by_template + output, prompt) for prompt in due), default=0)
        if earlier.echoed_prompt != by_template:
            limit = limit + longer_by if limit >= len(by_template) else shared_length(tokens, by_template[:limit])
        # The longest end of the output that the template keeps, wherever it puts it.
        ends = (output[start:] for start in range(len(output) - len(forced.tokens) // 2))
        kept_end = next((end for end in ends if due and all(_holds(prompt, end) for prompt in due)), None)
        if limit < len(tokens) and kept_end is None:
            not_applicable("the model's chat template does not write a tool call as it was generated")
            continue
        for later in sound(steering.server.send([_next_turn(forced, said, choice.calls)])):
            _expect_kept(earlier, later, tokens, limit, kept_end)
        if limit == len(tokens):
            return
        if said is as_it_came:
            note(_REWRITTEN)


def _expect_kept(earlier: Reply, later: Reply, tokens: list[int], limit: int, end: list[int] | None) -> None:
    if not (prompt := later.echoed_prompt):
        return
    kept = shared_length(tokens, prompt)
    check = expect(
        later, earlier, where=f"from position {kept}: {prompt[kept : kept + 4]} for {tokens[kept : kept + 4]}"
    )
    if check.at_least("tokens kept from the call's turn", observed=kept, limit=limit) and end:
        holds = _holds(prompt, end)
        expect(later, earlier).that("the call's ids in the next prompt", holds, expected=end, observed="other ids")
