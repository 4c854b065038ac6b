"""What chat offers beyond a plain conversation."""

from vllm_conformance.checks.template import due_prompts, holds_reasoning
from vllm_conformance.contract.irrelevant import Irrelevant
from vllm_conformance.contract.target import Target
from vllm_conformance.strategies.forced_chats import after_reasoning, thinking_aloud
from vllm_conformance.wire.chat_choice import REASONING_KEYS, chat_choices
from vllm_conformance.wire.server import Server


def probe_chat(server: Server, target: Target) -> Target:
    """It comes after the probe for the chat template."""
    no_chat = target.absent.get("chat")
    return target.lacking(
        {
            "megatron": None if target.dialect.is_megatron else Irrelevant("the server is not Megatron's"),
            "reasoning": no_chat or target.absent.get("chat_template") or _keeps_no_reasoning(target),
            "reasoning_parser": no_chat or _no_parser(server, target),
        }
    )


def _keeps_no_reasoning(target: Target) -> str | None:
    """The template is asked, not the server, since a server that loses reasoning would excuse itself."""
    request = after_reasoning(target, target.words[:3], REASONING_KEYS, in_tool_loop=True)
    kept = any(holds_reasoning(prompt, request, target) for prompt in due_prompts(request, target))
    return None if kept else Irrelevant("the model's chat template keeps no reasoning, even within a tool loop")


def _no_parser(server: Server, target: Target) -> str | None:
    choices = chat_choices(server.send_alone(thinking_aloud(target, target.words[0], 1)))
    if choices and not choices[0].reasoning:
        return Irrelevant("the server does not set reasoning apart; a reasoning model needs --reasoning-parser")
    return None
