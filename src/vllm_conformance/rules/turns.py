"""What a later turn's prompt keeps of the earlier ones, and what the chat template says that it should."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vllm_conformance.harness.expect import expect, note
from vllm_conformance.rules.endings import due_text, forced
from vllm_conformance.rules.template import ChatTemplate
from vllm_conformance.target import Target
from vllm_conformance.wire.chat_choice import REASONING_KEYS, chat_choices
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.request import Request

_FOR_TRAINERS = (
    "That is no fault of the server, but a trainer that joins turns into one sequence must carry the ids itself."
)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


def _reasoning_of(message: dict[str, Any]) -> str:
    return next((message[key] for key in REASONING_KEYS if message.get(key)), "")


def due_prompts(request: Request, target: Target) -> list[list[int]]:
    """Usually one, and none if the template refuses the conversation."""
    # Megatron hands messages to the template as they come. vLLM hands it reasoning under both names.
    messages = [
        message | dict.fromkeys(REASONING_KEYS, thought)
        if (thought := _reasoning_of(message)) and not target.dialect.is_megatron
        else message
        for message in request.messages
    ]
    return ChatTemplate(target).prompts(replace(request, messages=messages), {})


def holds_reasoning(prompt: list[int], request: Request, target: Target) -> bool:
    """For a request whose reasoning is the opening and then some of the target's words."""
    ids = {word.text: word.id for word in target.words}
    thought = next(filter(None, map(_reasoning_of, request.messages)))
    run = [ids[f" {word}"] for word in thought.split()[1:]]
    return any(prompt[start : start + len(run)] == run for start in range(len(prompt)))


def expect_reasoning_as_templated(reply: Reply, target: Target) -> None:
    if reply.echoed_prompt and (due := due_prompts(reply.request, target)):
        observed, expected = (
            "kept" if holds_reasoning(prompt, reply.request, target) else "dropped"
            for prompt in (reply.echoed_prompt, due[0])
        )
        keys = [key for key in REASONING_KEYS if any(key in message for message in reply.request.messages)]
        expect(reply, where=f"sent as {' and '.join(keys)}").equal(
            "earlier reasoning", observed=observed, expected=expected
        )


def continuations(earlier: Reply, turn: Request) -> list[Request]:
    """`turn` after the message as it came and, if that has reasoning, after its whole text as plain content.

    Many templates drop reasoning. The second form still shows whether the server keeps the rest.
    """
    if not (earlier.only and earlier.echoed_prompt):
        return []
    (choice,) = chat_choices(earlier)[:1]
    answers = [choice.as_history, *[{"role": "assistant", "content": earlier.only.text}] * bool(choice.reasoning)]
    return [replace(turn, messages=[*earlier.request.messages, answer, turn.messages[-1]]) for answer in answers]


def expect_extension(earlier: Reply, later: Reply, target: Target) -> None:
    if not (earlier.only and earlier.echoed_prompt and later.echoed_prompt):
        return
    # The template is given the server's text, so a wrong text would pass for the template's doing.
    for completion in forced([earlier.only]):
        observed, expected = (repr(text.strip()) for text in (completion.text or "", due_text(completion, target)))
        if not expect(completion).equal("text", observed=observed, expected=expected):
            return
    tokens = earlier.echoed_prompt + earlier.only.token_ids
    kept, due = shared_length(tokens, later.echoed_prompt), len(tokens)
    if kept < due:
        if not (rendered := due_prompts(later.request, target)):
            return
        due = min(shared_length(tokens, prompt) for prompt in rendered)
    check = expect(
        later,
        earlier,
        where=f"from position {kept}: {later.echoed_prompt[kept : kept + 4]} for {tokens[kept : kept + 4]}",
    )
    if check.at_least("tokens kept from the earlier turn", observed=kept, limit=due) and kept < len(tokens):
        note(f"A turn's prompt does not extend the turn before: {_why_not(earlier, later, kept)}. {_FOR_TRAINERS}")


def _why_not(earlier: Reply, later: Reply, kept: int) -> str:
    if kept < len(earlier.echoed_prompt or ()):
        return "the chat template rewrites the earlier prompt"
    if _reasoning_of(later.request.messages[-2]):
        return "the chat template drops or rewrites the reasoning of an earlier answer"
    return "an earlier answer's text goes through the chat template and the tokenizer to other ids"
