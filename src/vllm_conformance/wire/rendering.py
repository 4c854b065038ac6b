"""One conversation as each route that tokenizes it takes it, and the token ids in each route's reply.

A conversation is a chat `Request`, with its tools, template arguments and truncation among the `params`.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vllm_conformance.wire import strict_json
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.request import PATHS, Request
from vllm_conformance.wire.schemas import SchemaProblem, first_problem

TOKENIZE = "/tokenize"
RESPONSES = "/v1/responses"
POOLING = "/pooling"
RENDER = PATHS["chat"] + "/render"
DERENDER = PATHS["chat"] + "/derender"
COMPLETIONS_RENDER = PATHS["completions"] + "/render"
COMPLETIONS_DERENDER = PATHS["completions"] + "/derender"
RESPONSES_RENDER = RESPONSES + "/render"

NO_SUCH_ROUTE = (403, 404, 405, 501)
TEMPLATE_SWITCHES = ("add_generation_prompt", "continue_final_message")

_SCHEMAS = {
    TOKENIZE: "tokenize-response",
    RENDER: "render-response",
    RESPONSES_RENDER: "render-response",
    COMPLETIONS_RENDER: "render-completions-response",
    DERENDER: "derender-response",
    COMPLETIONS_DERENDER: "derender-completions-response",
}
_TEMPLATE_INPUTS = ("tools", "chat_template", "chat_template_kwargs", *TEMPLATE_SWITCHES)
_TRUNCATION = ("truncate_prompt_tokens", "truncation_side")


def to_render(request: Request) -> Request:
    """The same body, for the render route of chat or of completions."""
    body = request.body("")
    return Request.to(request.path + "/render", {name: value for name, value in body.items() if name != "model"})


def to_render_server(conversation: Request, url: str) -> Request:
    """It names no model, since that server may know it by another name."""
    return replace(to_render(conversation), other_path=url + RENDER).with_extra(model=None)


def to_tokenize(request: Request) -> Request:
    if request.route == "completions":
        return Request.to(TOKENIZE, _picked(request.extra, "prompt", "add_special_tokens"))
    return Request.to(TOKENIZE, {"messages": request.messages} | _picked(request.params, *_TEMPLATE_INPUTS))


def to_pooling(conversation: Request) -> Request:
    body = {"add_generation_prompt": True} | to_tokenize(conversation).extra
    return Request.to(POOLING, body)


def to_responses(conversation: Request, path: str) -> Request:
    params = conversation.params
    return Request.to(
        path,
        {
            "input": list(_response_items(conversation.messages)),
            "tools": [{"type": "function"} | tool["function"] for tool in params.get("tools", ())],
            "max_output_tokens": 1,
            "store": False,
            "enable_response_messages": True,
        }
        | _picked(params, "chat_template_kwargs"),
    )


def _response_items(messages: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for nth, message in enumerate(messages):
        if message["role"] == "tool":
            yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
            continue
        if thought := message.get("reasoning") or message.get("reasoning_content"):
            parts = [{"type": "reasoning_text", "text": thought}]
            yield {"type": "reasoning", "id": f"rs_{nth}", "summary": [], "content": parts}
        if isinstance(content := message["content"], list):
            yield {"role": message["role"], "content": [part | {"type": "input_text"} for part in content]}
        elif content or not message.get("tool_calls"):
            yield {"role": message["role"], "content": content}
        for call in message.get("tool_calls", ()):
            yield {"type": "function_call", "call_id": call["id"]} | call["function"]


def as_text(conversation: Request) -> Request:
    """What it says, as the text prompt of a completions request."""
    contents = (message["content"] or "" for message in conversation.messages)
    said = [part["text"] for content in contents for part in as_parts(content)]
    params = _picked(conversation.params, "max_tokens", *_TRUNCATION)
    return Request("completions", params=params, extra={"prompt": "\n".join(said), "add_special_tokens": False})


def as_parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def to_generate(rendered: Reply) -> Request:
    """Render's reply, posted as it came, but for asking to see the prompt."""
    body = generate_body(rendered)
    rest = {name: value for name, value in body.items() if value is not None}
    prompt, params, salt = rest.pop("token_ids"), rest.pop("sampling_params"), rest.pop("cache_salt", None)
    return Request("generate", prompt, params, cache_salt=salt, extra=rest | {"return_token_ids": True})


def to_derender(generated: dict[str, Any], request: Request, prompt_tokens: int) -> Request:
    """`generated` is generate's reply to what `request`, for chat or completions, renders to."""
    asked = to_render(request).extra
    if request.route == "chat":
        return Request.to(
            DERENDER, {"generate_response": generated, "prompt_tokens": prompt_tokens, "chat_request": asked}
        )
    body = {"generate_responses": [generated], "prompt_tokens": [prompt_tokens], "completion_request": asked}
    return Request.to(COMPLETIONS_DERENDER, body)


def problem_in(reply: Reply) -> SchemaProblem | None:
    """Where a 200 breaks its route's schema."""
    schema = next((name for path, name in _SCHEMAS.items() if reply.request.label.endswith(path)), None)
    if schema is None:
        return reply.problem
    try:
        return first_problem(schema, strict_json.loads(reply.exchange.response))
    except ValueError as error:
        return SchemaProblem("the body", "valid JSON", str(error))


def generate_body(rendered: Reply) -> dict[str, Any]:
    """Of a render reply that fits its schema."""
    return rendered.document or dict(strict_json.loads(rendered.exchange.response)[0])


def prompt_ids_in(reply: Reply) -> list[int] | None:
    """Of a reply that fits its schema. Pooling shows none, nor do the responses of some models and frontends."""
    if reply.request.label.endswith("/render"):
        return list(generate_body(reply)["token_ids"])
    match reply.document:
        case {"tokens": list(ids)} | {"input_messages": [{"tokens": list(ids)}]}:
            return ids
    return reply.echoed_prompt


def prompt_length_in(reply: Reply) -> object:
    match reply.document.get("usage"):
        case {"prompt_tokens": count} | {"input_tokens": count}:
            return count
    return None


def _picked(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: fields[name] for name in names if name in fields}
