"""Asks each route for a conversation's token ids, and holds the answers against each other."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from vllm_conformance.checks.endings import expect_accepted
from vllm_conformance.contract.expect import expect, shown
from vllm_conformance.contract.target import Target
from vllm_conformance.wire import rendering
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.connection import error_message
from vllm_conformance.wire.request import NEUTRAL, Request
from vllm_conformance.wire.server import Server

# No feature stands for these: a release or frontend may have their siblings without them.
_OPTIONAL = (rendering.RESPONSES_RENDER, rendering.COMPLETIONS_RENDER, rendering.COMPLETIONS_DERENDER)
_RESPONSES_LACK = {*rendering.TEMPLATE_SWITCHES, "chat_template", "truncate_prompt_tokens"}
_GENERATE_DEFAULTS = NEUTRAL | {"n": 1, "min_tokens": 0, "ignore_eos": False}
_OLD_DEFAULT_MAX_TOKENS = 16


@dataclass(frozen=True)
class Prompt:
    """A conversation's ids, with the reply that gave them."""

    conversation: Request
    reply: Reply
    ids: list[int]


def ask(server: Server, requests: Sequence[Request]) -> list[Reply]:
    """A server without a tool parser takes tools only if told to call none. Others may then leave the tools out."""
    return [
        server.send_alone(request.with_extra(tool_choice="none"))
        if reply.exchange.status != 200 and "tool-call-parser" in reply.exchange.response
        else reply
        for request, reply in zip(requests, server.send(requests) if requests else [], strict=True)
    ]


def offered(reply: Reply) -> bool:
    return not (reply.request.label in _OPTIONAL and reply.exchange.status in rendering.NO_SUCH_ROUTE)


def expect_well_formed(reply: Reply) -> bool:
    if reply.exchange.status != 200:
        return expect_accepted(reply)
    problem = rendering.problem_in(reply)
    return expect(reply, where=problem.path if problem else "").that(
        "reply", problem is None, expected=problem and problem.expected, observed=problem and problem.observed
    )


def usable(reply: Reply) -> bool:
    """Reports a reply that is not. One that is counts for nothing, since the clause has yet to check it."""
    if reply.exchange.status == 200 and rendering.problem_in(reply) is None:
        return True
    return offered(reply) and expect_well_formed(reply)


def to_plainest_route(conversation: Request, target: Target) -> Request:
    return rendering.to_render(conversation) if target.has("render") else rendering.to_tokenize(conversation)


def prompts_of(server: Server, target: Target, conversations: Sequence[Request]) -> list[Prompt]:
    """Of those that the template takes and the context holds. `render.template` judges the refusals."""
    replies = ask(server, [to_plainest_route(each, target) for each in conversations])
    pairs = list(zip(conversations, replies, strict=True))
    # No template refuses everything, so then the refusals are the finding.
    answered = [(each, reply) for each, reply in pairs if not refused(reply)] or pairs
    prompts = (Prompt(each, reply, rendering.prompt_ids_in(reply) or []) for each, reply in answered if usable(reply))
    return [prompt for prompt in prompts if fits(prompt.ids, target)]


def refused(reply: Reply) -> bool:
    """Older releases answer a template's own error with 500."""
    return reply.exchange.status in (400, 500)


def fits(ids: list[int], target: Target) -> bool:
    return len(ids) + 1 < target.context_length


def to_responses(conversation: Request, path: str, target: Target) -> list[Request]:
    """Nothing, if that API has no one way to say the same."""
    params = conversation.params
    if "chat_template_kwargs" in params and not target.is_at_least("0.22"):
        return []
    # There, reasoning is an item of its own, and which message it joins has changed between releases.
    thinking_aloud = any(
        message["content"] and (message.keys() & {"reasoning", "reasoning_content", "tool_calls"})
        for message in conversation.messages
    )
    sayable = not params.keys() & _RESPONSES_LACK and (target.is_at_least("0.30") or not thinking_aloud)
    return [rendering.to_responses(conversation, path)] if sayable and target.has("responses") else []


def expect_ids(reply: Reply, ids: list[int], *evidence: Reply, cause: str | None = None) -> None:
    """Of a route that shows no ids, their number."""
    if not usable(reply):
        return
    observed = rendering.prompt_ids_in(reply)
    if observed is None:
        count = rendering.prompt_length_in(reply)
        expect(reply, *evidence).equal("number of prompt tokens", observed=count, expected=len(ids))
        return
    start = next((nth for nth, (ours, theirs) in enumerate(zip_longest(observed, ids)) if ours != theirs), 0)
    where = f"{len(observed)} ids against {len(ids)}, shown from position {start}"
    expect(reply, *evidence, where=where, cause=cause).equal(
        "prompt ids", observed=observed[start:], expected=ids[start:]
    )


def expect_same_ids(server: Server, prompt: Prompt, requests: Sequence[Request]) -> None:
    for reply in ask(server, requests):
        expect_ids(reply, prompt.ids, prompt.reply)


def expect_same_from_tokenize(server: Server, prompt: Prompt) -> None:
    """A difference comes with render's ids for the conversation without its reasoning, which may explain it."""
    asked = prompt.conversation
    reply, evidence = server.send_alone(rendering.to_tokenize(asked)), [prompt.reply]
    if reply.document.get("tokens") != prompt.ids and any("reasoning_content" in each for each in asked.messages):
        messages = [
            {key: value for key, value in each.items() if key != "reasoning_content"} for each in asked.messages
        ]
        evidence += ask(server, [rendering.to_render(replace(asked, messages=messages))])
    expect_ids(reply, prompt.ids, *evidence)


def expect_same_from_responses(server: Server, prompt: Prompt, target: Target) -> None:
    """A difference comes with the ids for the conversation with a turn for each item, which may explain it."""
    asked = prompt.conversation
    for reply in ask(server, to_responses(asked, rendering.RESPONSES, target)):
        evidence, apart = [prompt.reply], [turn for message in asked.messages for turn in _turn_for_each_item(message)]
        if usable(reply) and rendering.prompt_ids_in(reply) != prompt.ids and len(apart) > len(asked.messages):
            evidence += ask(server, [to_plainest_route(replace(asked, messages=apart), target)])
        expect_ids(reply, prompt.ids, *evidence)


def _turn_for_each_item(message: dict[str, Any]) -> list[dict[str, Any]]:
    if message["content"] or not message.get("tool_calls"):
        return [message]
    thought = message.get("reasoning") or message.get("reasoning_content")
    parts = [{"reasoning": thought}] * bool(thought) + [{"tool_calls": [call]} for call in message["tool_calls"]]
    return [{"role": "assistant", "content": None} | part for part in parts]


def cut(ids: list[int], request: Request) -> list[int]:
    limit = request.params["truncate_prompt_tokens"]
    if limit == -1:
        return ids
    keeps_start = request.params.get("truncation_side") == "right"
    return ids[:limit] if keeps_start else ids[-limit:]


def expect_template_refused_or_used(reply: Reply, ids: list[int]) -> None:
    if reply.exchange.status == 200:
        expect_ids(reply, ids)
    else:
        said_why = reply.exchange.status == 400 and "template" in error_message(reply.exchange.response).lower()
        expect(reply).that("answer", said_why, expected="HTTP 400 that names the template", observed=reply.answer)


def as_completions(chat: Request, target: Target) -> Request:
    """With the same sampling parameters, but for one that older releases take on chat alone."""
    text = replace(rendering.as_text(chat), params=chat.params, cache_salt=chat.cache_salt)
    return text if target.is_at_least("0.26") else text.with_params(bad_words=None)


def expect_params_kept(request: Request, rendered: Reply, target: Target) -> None:
    body = rendering.generate_body(rendered)
    expect(rendered).equal("cache_salt", observed=body.get("cache_salt"), expected=request.cache_salt)
    kept = _generate_defaults(target) | body["sampling_params"]
    for name, asked in request.params.items():
        observed = kept.get(name, "left out")
        if name == "max_tokens" and target.output_cap and observed == target.output_cap < asked:
            continue
        expect(rendered, where=f"asked for {shown(asked)}").that(
            f"rendered {name}", _holds(name, observed, asked), expected=asked, observed=observed
        )


def _generate_defaults(target: Target) -> dict[str, Any]:
    """What a key means that render leaves out."""
    old = target.release is not None and not target.is_at_least("0.22")
    return _GENERATE_DEFAULTS | ({"max_tokens": _OLD_DEFAULT_MAX_TOKENS} if old else {})


def _holds(name: str, observed: Any, asked: Any) -> bool:
    """Render may add the model's own stop ids, and the unset members of an object."""
    if name == "stop_token_ids" and isinstance(observed, list):
        return set(asked) <= set(observed)
    if name != "logit_bias" and isinstance(asked, dict) and isinstance(observed, dict):
        return all(observed.get(key) == value for key, value in asked.items())
    return bool(observed == asked)


def rendered_for_generate(server: Server, request: Request) -> Request | None:
    (reply,) = ask(server, [rendering.to_render(request)])
    return rendering.to_generate(reply) if usable(reply) else None


def said_in(document: dict[str, Any], target: Target) -> dict[str, Any]:
    """What a user reads in the first choice of a chat or completions reply."""
    choice = document["choices"][0]
    message = choice.get("message") or {"content": choice.get("text")}
    # Until 0.31 derender is not given the prompt, so some tokenizers lose the output's first space.
    spaces = "" if target.is_at_least("0.32") else " "
    return {name: (message.get(name) or "").lstrip(spaces) for name in ("reasoning", "content")}
