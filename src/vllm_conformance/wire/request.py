"""A request in one form for every route, and its translation to and from each route's body."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self
from urllib.parse import urlsplit

Route = Literal["generate", "chat", "completions", "other"]
"""The three that return choices, and every other: render, tokenize, pause and so on."""

PATHS: dict[Route, str] = {
    "generate": "/inference/v1/generate",
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
}
ROUTES: dict[str, Route] = {path: route for route, path in PATHS.items()}

NO_PENALTIES: dict[str, Any] = {"presence_penalty": 0.0, "frequency_penalty": 0.0, "repetition_penalty": 1.0}
NEUTRAL: dict[str, Any] = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, **NO_PENALTIES}
"""Sampling parameters that change nothing, spelled out so that no default of the model's applies."""

_SCORE_EDITS = (
    *("logit_bias", "allowed_token_ids", "bad_words", "min_tokens", "structured_outputs"),
    "trace_decode_token_ids",  # It overrules the draw.
)
_IDS_NOT_TEXT = {"return_token_ids": True, "return_tokens_as_token_ids": True}
_TRANSPORT = ("stream", "stream_options", "request_id")
_MEGATRON = ("return_tokenized_data", "prevent_retokenization", "return_raw_text")
_NOT_SAMPLING = {"model", "prompt", "messages", "cache_salt", *_IDS_NOT_TEXT, *_TRANSPORT, *_MEGATRON}


@dataclass(frozen=True)
class Request:
    """A request for the route `generate`, `completions` or `chat`, as in `Request("generate", ids, params)`.

    `params` uses the names of generate's `sampling_params` on every route. On chat only `messages` is sent;
    `prompt` then holds the ids they should render to, where those are known.
    """

    route: Route
    prompt: list[int] = field(default_factory=list)
    params: dict[str, Any] = field(default_factory=dict)
    messages: list[dict[str, Any]] = field(default_factory=list)
    cache_salt: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    """Top-level fields that override the body's own; `None` removes one."""
    headers: dict[str, str | None] = field(default_factory=dict)
    """`None` removes one, such as the API key's."""
    other_path: str = ""
    method: str = "POST"

    @classmethod
    def to(cls, path: str, body: Mapping[str, Any] | None = None, method: str = "POST") -> Self:
        """For any other route. `path` may hold a query, or be another server's URL. The model's name is added."""
        return cls("other", extra=dict(body or {}), other_path=path, method=method)

    @property
    def path(self) -> str:
        return self.other_path or PATHS[self.route]

    @property
    def label(self) -> str:
        """How reports and the catalogue of known faults name its route."""
        return urlsplit(self.other_path).path if self.route == "other" else self.route

    @property
    def streams(self) -> bool:
        return self.route != "other" and self.extra.get("stream") is True

    @property
    def asks_for_ids(self) -> bool:
        return self.route == "generate" or self.asks_for_prompt_ids

    @property
    def asks_for_prompt_ids(self) -> bool:
        """Generate returns the output's ids unasked, but not the prompt's."""
        return self.route != "other" and bool(self.extra.get("return_token_ids", True))

    def with_extra(self, **fields: Any) -> Self:
        """A copy with these top-level fields."""
        return replace(self, extra=self.extra | fields)

    def streamed(self, usage: bool = False) -> Self:
        """A copy that asks for a stream. Its reply holds the chunks, joined."""
        return self.with_extra(stream=True, stream_options={"include_usage": True} if usage else None)

    def with_params(self, **changes: Any) -> Self:
        """A copy with these parameters set; `None` omits one."""
        merged = self.params | changes
        return replace(self, params={name: value for name, value in merged.items() if value is not None})

    @property
    def leaves_scores_alone(self) -> bool:
        """Whether it is certain that no penalty, bias or mask acts before the temperature."""
        unpenalised = all(self.params.get(name) == value for name, value in NO_PENALTIES.items())
        return unpenalised and not any(self.params.get(name) for name in _SCORE_EDITS)

    @property
    def stop_strings(self) -> list[str]:
        stop = self.params.get("stop") or []
        return [stop] if isinstance(stop, str) else list(stop)

    @property
    def favoured_ids(self) -> list[int]:
        """The allowed ids or, without any, the biased ones."""
        return list(self.params.get("allowed_token_ids") or map(int, self.params.get("logit_bias", ())))

    def body(self, model: str) -> dict[str, Any]:
        body = self._own_body(model) | self.extra if self.method == "POST" else {}
        return {name: value for name, value in body.items() if value is not None or name not in self.extra}

    def _own_body(self, model: str) -> dict[str, Any]:
        body: dict[str, Any] = {"model": model}
        if self.route == "other":
            return body
        if self.cache_salt:
            body["cache_salt"] = self.cache_salt
        if self.route == "generate":
            return body | {"token_ids": self.prompt, "sampling_params": self.params, "return_token_ids": True}
        if self.route == "completions":
            return body | {"prompt": self.prompt} | self.params | _IDS_NOT_TEXT
        body |= {"messages": self.messages} | self.params | _IDS_NOT_TEXT
        if "logprobs" in self.params:
            body |= {"logprobs": True, "top_logprobs": self.params["logprobs"]}
        elif "logprob_token_ids" in self.params:
            body["logprobs"] = True
        return body

    @classmethod
    def verbatim(cls, path: str, body: Mapping[str, Any]) -> Self:
        """A request that is sent as this very body. The model's name is added if it has none."""
        request = cls.from_body(path, body)
        made = request.body("")
        differing = {name: body.get(name) for name in (*made, *body) if made.get(name) != body.get(name)}
        return request.with_extra(**{name: value for name, value in differing.items() if name != "model" or value})

    @classmethod
    def from_body(cls, path: str, body: Mapping[str, Any]) -> Self:
        if (route := ROUTES.get(path)) is None:
            return cls.to(path, body)
        salt = body.get("cache_salt")
        extra = {name: body[name] for name in (*_TRANSPORT, *_MEGATRON, "features") if name in body}
        extra |= {"return_token_ids": None} if not body.get("return_token_ids") else {}
        if route == "generate":
            return cls(route, body.get("token_ids", []), body.get("sampling_params", {}), [], salt, extra)
        params = {name: value for name, value in body.items() if name not in _NOT_SAMPLING}
        if route == "chat":
            params.pop("logprobs", None)
            if "top_logprobs" in params:
                params["logprobs"] = params.pop("top_logprobs")
        if isinstance(prompt := body.get("prompt", []), str):
            prompt, extra = [], extra | {"prompt": prompt}
        return cls(route, prompt, params, body.get("messages", []), salt, extra)
