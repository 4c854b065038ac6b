"""The ways in which releases differ on the wire, and the reading of a reply under one of them."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from vllm_conformance.wire import megatron, strict_json
from vllm_conformance.wire.completion import Completion, Position, Reply, Score, Usage
from vllm_conformance.wire.exchange import Exchange
from vllm_conformance.wire.own_lines import LINE_HEADER
from vllm_conformance.wire.request import PATHS, Request, Route
from vllm_conformance.wire.schemas import SchemaProblem, check
from vllm_conformance.wire.stream import Stream

_ID_LABEL = re.compile(r"token_id:([0-9]{1,12})")


@dataclass(frozen=True)
class Dialect:
    """How this server's generate route answers. Chat and completions are the same in every release."""

    entries: Literal["0.21", "0.32"] = "0.32"
    """The release that introduced the shape of its logprob entries."""
    usage: bool = True
    stop_reason: bool = True
    echoes_prompt: bool = True
    cuts_alternatives: bool = True
    flavour: str = "vllm"
    """Or the name of a server that imitates vLLM with shapes of its own."""
    defaults: dict[str, dict[str, int | float]] = field(default_factory=dict, compare=False)
    """By route, the values that omitted sampling fields are known to take. The user's own lines are read with them."""

    @property
    def is_megatron(self) -> bool:
        return self.flavour in megatron.SCHEMAS

    @property
    def outdated(self) -> str | None:
        """The likely cause of a finding that a later shape has mended."""
        return "this Megatron predates Megatron-LM PR 5276" if self.flavour == megatron.BEFORE_5276 else None

    def has_usage(self, route: Route) -> bool:
        return self.usage or route != "generate"

    def has_stop_reason(self, route: Route) -> bool:
        return self.stop_reason if route == "generate" else not self.is_megatron

    def has_prompt_ids(self, route: Route) -> bool:
        return self.echoes_prompt or route != "generate"

    def alternative_counts(self, route: Route, asked: int) -> set[int]:
        """A list that is not cut holds one more when the sampled token is outside the best."""
        if route == "chat":
            return {asked}
        if route == "generate" and self.cuts_alternatives:
            return {max(asked, 1)}
        return {max(asked, 1), asked + 1}

    def schema(self, route: Route, kind: str = "response") -> str:
        """`kind` is `response` or `chunk`."""
        if route == "chat" and kind == "response" and self.is_megatron:
            return megatron.SCHEMAS[self.flavour]
        if route == "generate" and self.flavour == "dynamo":
            return "dynamo-generate-response"
        return f"generate-{kind}-{self.entries}" if route == "generate" else f"{route}-{kind}"

    def body(self, request: Request, model: str) -> dict[str, Any]:
        body = request.body(model)
        return megatron.own_request(body) if self.is_megatron and request.route == "chat" else body

    def read(self, exchange: Exchange) -> Reply:
        translated = self.is_megatron and exchange.path == PATHS["chat"]
        request = Request.from_body(
            exchange.path, megatron.vllm_request(exchange.request) if translated else exchange.request
        )
        if LINE_HEADER in exchange.headers:
            request = replace(request, params=self.defaults.get(request.route, {}) | request.params)
        if exchange.status != 200 or request.route == "other":
            return Reply(exchange, request)
        try:
            stream = Stream.parse(exchange.response) if request.streams else None
            parts = stream.chunks if stream else [strict_json.loads(exchange.response)]
        except ValueError as error:
            return Reply(exchange, request, SchemaProblem("the body", "valid JSON", str(error)))
        schema = self.schema(request.route, "chunk" if stream else "response")
        unknown: frozenset[str] = frozenset()
        for part in parts:
            if isinstance(found := check(schema, part), SchemaProblem):
                return Reply(exchange, request, found)
            unknown |= found
        document = stream.joined() if stream else parts[0]
        return replace(
            _reply(exchange, request, megatron.vllm_reply(document) if translated else document, unknown), stream=stream
        )


def _reply(exchange: Exchange, request: Request, document: dict[str, Any], unknown: frozenset[str]) -> Reply:
    choices = document["choices"]
    # Completions takes several prompts, so it keeps what belongs to the prompt on each choice.
    of_prompt = choices[0] if request.route == "completions" and choices else document
    echoed = of_prompt.get("prompt_token_ids")
    usage = document.get("usage")
    prompt_logprobs = of_prompt.get("prompt_logprobs")
    return Reply(
        exchange,
        request,
        indexes=[choice["index"] for choice in choices],
        completions=[
            _completion(exchange, request, request.prompt or echoed or [], choice)
            for choice in choices
            if choice.get("token_ids") is not None
        ],
        usage=usage and Usage(usage["prompt_tokens"], usage.get("completion_tokens") or 0, usage["total_tokens"]),
        cached_tokens=((usage or {}).get("prompt_tokens_details") or {}).get("cached_tokens"),
        echoed_prompt=echoed,
        prompt_logprobs=prompt_logprobs and [_prompt_scores(item) for item in prompt_logprobs],
        unknown_fields=unknown,
    )


def _completion(exchange: Exchange, request: Request, prompt_ids: list[int], choice: dict[str, Any]) -> Completion:
    message = choice.get("message")
    return Completion(
        exchange,
        request,
        index=choice["index"],
        prompt_ids=prompt_ids,
        token_ids=choice["token_ids"],
        finish_reason=choice["finish_reason"],
        stop_reason=choice.get("stop_reason"),
        logprobs=_positions(request.route, choice.get("logprobs")),
        text=(message.get("reasoning") or "") + (message.get("content") or "") if message else choice.get("text"),
        routed_experts=choice.get("routed_experts"),
    )


def _positions(route: Route, logprobs: dict[str, Any] | None) -> list[Position] | None:
    if logprobs is None:
        return None
    if route == "completions":
        columns = (logprobs.get(name) or [] for name in ("tokens", "token_logprobs", "top_logprobs"))
        return [
            Position(
                Score(_labelled_id(label), logprob),
                tuple(Score(_labelled_id(other), value) for other, value in (top or {}).items()),
            )
            for label, logprob, top in zip(*columns, strict=False)
            if logprob is not None
        ]
    return [
        Position(_score(entry), tuple(map(_score, entry.get("top_logprobs") or ())))
        for entry in logprobs.get("content") or ()
    ]


def _score(entry: dict[str, Any]) -> Score:
    # A field that the dialect does not declare is not type-checked by its schema.
    token_id, rank = entry.get("token_id"), entry.get("rank")
    if isinstance(entry.get("token"), str):
        token_id = _labelled_id(entry["token"])
    return Score(token_id, entry["logprob"], rank if isinstance(rank, int) else None)


def _labelled_id(label: str) -> int | None:
    match = _ID_LABEL.fullmatch(label)
    return int(match[1]) if match else None


def _prompt_scores(item: dict[str, Any] | None) -> tuple[Score, ...] | None:
    if item is None:
        return None
    return tuple(Score(int(token_id), entry["logprob"], entry.get("rank")) for token_id, entry in item.items())
