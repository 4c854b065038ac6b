"""The ways in which releases differ on the wire, and the reading of a reply under one of them."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from vllm_conformance.wire import megatron, strict_json
from vllm_conformance.wire.completion import Completion, Reply, Usage
from vllm_conformance.wire.exchange import Exchange
from vllm_conformance.wire.logprobs import read_logprobs, read_prompt_logprobs
from vllm_conformance.wire.own_lines import LINE_HEADER
from vllm_conformance.wire.request import PATHS, Request, Route
from vllm_conformance.wire.schemas import SchemaProblem, check_reply
from vllm_conformance.wire.slices import abridged, read_in_slices
from vllm_conformance.wire.stream import Stream
from vllm_conformance.wire.table import Table
from vllm_conformance.wire.traces import as_replayed

_LONG_BODY, _HUGE_BODY = 2**13, 2**21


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

    def _translates(self, exchange: Exchange) -> bool:
        return self.is_megatron and exchange.path == PATHS["chat"]

    def request_of(self, exchange: Exchange) -> Request:
        body = megatron.vllm_request(exchange.request) if self._translates(exchange) else exchange.request
        request = Request.from_body(exchange.path, body)
        if LINE_HEADER in exchange.headers:
            request = replace(request, params=self.defaults.get(request.route, {}) | request.params)
        return as_replayed(request)

    def read(self, exchange: Exchange) -> Reply:
        request = self.request_of(exchange)
        if exchange.status != 200 or request.route == "other":
            return Reply(exchange, request)
        with _collector_paused():
            return self._parse(exchange, request, self._translates(exchange))

    def _parse(self, exchange: Exchange, request: Request, translated: bool) -> Reply:
        schema = self.schema(request.route, "chunk" if request.streams else "response")
        in_slices = len(exchange.response) > _HUGE_BODY and not (request.streams or translated)
        if in_slices and (sliced := read_in_slices(exchange.response, request.route, schema)):
            return replace(_reply(exchange, request, sliced.document, sliced.unknown_fields), abridged=sliced.abridged)
        try:
            stream = Stream.parse(exchange.response) if request.streams else None
            parts = stream.chunks if stream else [strict_json.loads(exchange.response)]
        except ValueError as error:
            return Reply(exchange, request, SchemaProblem("the body", "valid JSON", str(error)))
        found = check_reply(schema, parts)
        if isinstance(found, SchemaProblem):
            return Reply(exchange, request, found)
        document = stream.joined() if stream else parts[0]
        short = abridged(document) if not stream and len(exchange.response) > _LONG_BODY else None
        reply = _reply(exchange, request, megatron.vllm_reply(document) if translated else document, found)
        return replace(reply, stream=stream, abridged=short)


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
        prompt_logprobs=prompt_logprobs and read_prompt_logprobs(prompt_logprobs),
        unknown_fields=unknown,
    )


def _completion(exchange: Exchange, request: Request, prompt_ids: list[int], choice: dict[str, Any]) -> Completion:
    message, logprobs = choice.get("message"), choice.get("logprobs")
    return Completion.with_columns(
        logprobs if logprobs is None or isinstance(logprobs, Table) else read_logprobs(request.route, logprobs),
        exchange=exchange,
        request=request,
        index=choice["index"],
        prompt_ids=prompt_ids,
        token_ids=choice["token_ids"],
        finish_reason=choice["finish_reason"],
        stop_reason=choice.get("stop_reason"),
        text=(message.get("reasoning") or "") + (message.get("content") or "") if message else choice.get("text"),
        routed_experts=choice.get("routed_experts"),
    )


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Parsed JSON has no cycles, and looking for them in a long reply takes as long as parsing it."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
