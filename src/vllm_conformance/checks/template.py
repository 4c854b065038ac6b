"""What the model's chat template makes of a conversation, according to transformers."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from vllm_conformance.contract.target import Target
from vllm_conformance.servers.hub import ask_resident_worker
from vllm_conformance.wire.chat_choice import REASONING_KEYS
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.rendering import TEMPLATE_SWITCHES, as_parts
from vllm_conformance.wire.request import Request

_MARKER = "Lighthouse"


@dataclass(frozen=True)
class ChatTemplate:
    target: Target

    def prompts(self, conversation: Request, defaults: dict[str, Any]) -> list[list[int]]:
        """Usually one. None if the template refuses the conversation, in any form that a server may hand it."""
        params = conversation.params
        arguments = defaults | {"add_generation_prompt": True} | params.get("chat_template_kwargs", {})
        arguments |= {name: params[name] for name in ("tools", *TEMPLATE_SWITCHES) if name in params}
        by_form = [self._apply(conversation.messages, in_parts, arguments) for in_parts in self._forms]
        return [ids for prompts in by_form for ids in prompts.values()] if all(by_form) else []

    @cached_property
    def _forms(self) -> list[bool]:
        """Whether content goes in as parts, as a string or either way. The wrong form loses the text, or quotes it."""
        said = [{"role": "user", "content": _MARKER}]
        texts = {in_parts: "".join(self._apply(said, in_parts, {})) for in_parts in (False, True)}
        return [in_parts for in_parts, text in texts.items() if _MARKER in text and f"'{_MARKER}'" not in text]

    def _apply(self, messages: list[dict[str, Any]], in_parts: bool, arguments: dict[str, Any]) -> dict[str, list[int]]:
        target = self.target
        assert target.model and target.model_location
        answer = ask_resident_worker(
            "template",
            target.model_location,
            revision=target.model_revision,
            trust_remote_code=target.model.remote_code,
            messages=[_for_transformers(message, in_parts) for message in messages],
            arguments=arguments,
        )
        return dict(answer["prompts"])


def _for_transformers(message: dict[str, Any], in_parts: bool) -> dict[str, Any]:
    """It takes a call's arguments parsed, where the OpenAI API has them as JSON text."""
    parts = [] if message["content"] is None else as_parts(message["content"])
    text = "\n".join(part["text"] for part in parts)
    calls = [
        call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    content = parts if in_parts and message["role"] != "tool" else text
    return message | {"content": content} | ({"tool_calls": calls} if calls else {})


def default_arguments(rendered: Reply) -> dict[str, Any]:
    """The server's --default-chat-template-kwargs, which render shows from 0.32 on if there is a reasoning parser."""
    match rendered.document:
        case {"reasoning_parser_kwargs": {"chat_template_kwargs": dict(shown)}}:
            return {name: value for name, value in shown.items() if name not in ("tools", *TEMPLATE_SWITCHES)}
    return {}


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


def reasoning_of(message: dict[str, Any]) -> str:
    return next((message[key] for key in REASONING_KEYS if message.get(key)), "")


def due_prompts(request: Request, target: Target) -> list[list[int]]:
    """Usually one, and none if the template refuses the conversation."""
    # Megatron hands messages to the template as they come. vLLM hands it reasoning under both names.
    messages = [
        message | dict.fromkeys(REASONING_KEYS, thought)
        if (thought := reasoning_of(message)) and not target.dialect.is_megatron
        else message
        for message in request.messages
    ]
    return ChatTemplate(target).prompts(replace(request, messages=messages), {})


def holds_reasoning(prompt: list[int], request: Request, target: Target) -> bool:
    """For a request whose reasoning is the opening and then some of the target's words."""
    ids = {word.text: word.id for word in target.words}
    thought = next(filter(None, map(reasoning_of, request.messages)))
    run = [ids[f" {word}"] for word in thought.split()[1:]]
    return any(prompt[start : start + len(run)] == run for start in range(len(prompt)))
