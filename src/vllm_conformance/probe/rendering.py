"""Which routes turn a conversation into token ids. None of these probes reaches the engine."""

from collections.abc import Sequence
from typing import Any

from vllm_conformance.contract.irrelevant import Irrelevant, irrelevant_if
from vllm_conformance.contract.target import Target
from vllm_conformance.errors import ConformanceError
from vllm_conformance.strategies.pictures import picture, showing
from vllm_conformance.wire import rendering
from vllm_conformance.wire.connection import error_message
from vllm_conformance.wire.losses import got
from vllm_conformance.wire.placeholders import safe_features, spans_in
from vllm_conformance.wire.schemas import first_problem
from vllm_conformance.wire.server import Server

_IMAGE_SECONDS = 120
_TEXT_ONLY = "not a multimodal model"
_IMAGE_REFUSALS = {
    _TEXT_ONLY: "",
    "at most": "; the clauses need a --limit-mm-per-prompt of two images",
    "context length": "; raise --max-model-len, or shrink images with --mm-processor-kwargs",
    "maximum model length": "; raise --max-model-len, or shrink images with --mm-processor-kwargs",
}
_TEMPLATE_FLAGS = ("--chat-template", "--default-chat-template-kwargs", "--tokenizer", "--tokenizer-mode")
_RENDERED_IN_CODE = ("gpt_oss", "deepseek_v32", "deepseek_v4", "kimi_k3", "inkling", "mistral", "ministral", "mixtral")


def probe_rendering(server: Server, target: Target, server_flags: Sequence[str] = ()) -> Target:
    def missing(path: str, advice: str = "") -> str | None:
        # A route that is there refuses an empty body with 400.
        status = server.connection.ask(path, {}).status
        if status not in rendering.NO_SUCH_ROUTE:
            return None
        # Clauses about other things take their token ids from /tokenize.
        return irrelevant_if(path != rendering.TOKENIZE, f"{path} answers HTTP {status}{advice}")

    target = target.lacking(
        {
            "tokenize": missing(rendering.TOKENIZE),
            "responses": missing(rendering.RESPONSES),
            "pooling": missing(rendering.POOLING, "; only a pooling model has it"),
            "render": missing(rendering.RENDER, "; the Python frontend has it, from 0.30 with --enable-scale-out"),
            "derender": missing(rendering.DERENDER, "; the Python frontend has it from 0.24"),
            "render_server": _no_render_server(server, target),
            "chat_template": _no_chat_template(server, target, server_flags),
        }
    )
    return target.lacking({"images": _no_images(server, target)})


def _no_render_server(server: Server, target: Target) -> str | None:
    if target.render_url is None:
        return Irrelevant("there is no `vllm launch render` server; give --render-url, or --variant render-server")
    answer = server.connection.ask(target.render_url + rendering.RENDER, {})
    if answer.status in (None, 401, *rendering.NO_SUCH_ROUTE):
        raise ConformanceError(f"--render-url {target.render_url} does not render: {got(rendering.RENDER, answer)}")
    return None


def _no_chat_template(server: Server, target: Target, server_flags: Sequence[str]) -> str | None:
    if target.model is None or target.model_location is None:
        return "the model's chat template is unknown; give --model"
    if not target.model.has_chat_template:
        return "the model's files have no chat template"
    if target.model.model_type.startswith(_RENDERED_IN_CODE):
        return f"vLLM may render {target.model.model_type} with code of its own, and not with the chat template"
    given = {flag.partition("=")[0].partition(".")[0].replace("_", "-") for flag in server_flags}
    if flag := next((flag for flag in _TEMPLATE_FLAGS if flag in given), None):
        return f"the server was started with {flag}, so its prompts need not be the model's"
    return None


def _no_images(server: Server, target: Target) -> str | None:
    if reason := target.absent.get("chat") or target.absent.get("render"):
        # The model may take images though this server cannot render them for the clauses.
        return reason if target.model and not target.model.media_ids else str(reason)
    # Unrecorded, since the reply holds megabytes of pixels.
    body = showing(picture(), picture(), "Go").body(target.served_name)
    answer = server.connection.ask(rendering.RENDER, body, _IMAGE_SECONDS)
    if answer.status == 200 and _would_kill(answer.json()):
        return "before 0.35, render does not say which of this model's image tokens are pixels, and generate dies of it"
    message = error_message(answer.text) if answer.status != 200 else ""
    advice = next((advice for cause, advice in _IMAGE_REFUSALS.items() if cause in message.lower()), None)
    if advice is None:
        return None
    said = f"the server says: {server.connection.key.hidden_in(message)}{advice}"
    return irrelevant_if(_TEXT_ONLY in message.lower(), said)


def _would_kill(rendered: dict[str, Any]) -> bool:
    """A malformed reply is left to the clauses."""
    if first_problem("render-response", rendered):
        return False
    inside = all(span.stop <= len(rendered["token_ids"]) for span in spans_in(rendered))
    return inside and safe_features(rendered) is None
