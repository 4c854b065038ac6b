"""The user's lines as requests, in batches."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from vllm_conformance.contract.target import Target
from vllm_conformance.families.own_traffic.fitness import goes_alone
from vllm_conformance.families.own_traffic.prompts import CHAT_KEYS, Line
from vllm_conformance.families.own_traffic.settings import CHAT_ONLY
from vllm_conformance.wire.own_lines import LINE_HEADER
from vllm_conformance.wire.request import Request

ALTERNATIVES = 5
_MOST_LINES, _MOST_SEQUENCES = 64, 256


def request_for(line: Line, settings: Mapping[str, Any], target: Target) -> Request:
    """Each key is a route's own name for its prompt. Logprobs are all that is added to the settings."""
    fields = line.fields
    params = {name: value for name, value in settings.items() if name not in ("stream", *CHAT_ONLY)}
    params.setdefault("logprobs", len(params.get("logprob_token_ids", ())) or min(ALTERNATIVES, target.max_logprobs))
    if "token_ids" in fields:
        request = Request("generate", fields["token_ids"], params)
    elif "messages" in fields:
        params |= {name: settings[name] for name in CHAT_ONLY if name in settings}
        params |= {name: fields[name] for name in CHAT_KEYS if name in fields}
        request = Request("chat", params=params, messages=fields["messages"])
    elif isinstance(fields["prompt"], str):
        request = Request("completions", params=params, extra=fields)
    else:
        request = Request("completions", fields["prompt"], params)
    request = replace(request, headers={LINE_HEADER: str(line.number)})
    return request.streamed(usage=True) if settings.get("stream") else request


def as_token_ids(request: Request, number: int, target: Target) -> Request:
    """A built-in chat's stand-in on generate, which every server has."""
    length = len(target.text_ids) // 12
    params = {name: value for name, value in request.params.items() if name not in CHAT_ONLY}
    prompt = target.text_ids[(number - 1) % 12 * length :][: min(length, target.context_length // 4)]
    return replace(request, route="generate", prompt=prompt, params=params, messages=[])


def in_batches(requests: Iterable[Request], target: Target) -> Iterator[list[Request]]:
    batch: list[Request] = []
    for request in requests:
        batch.append(request)
        full = len(batch) == _MOST_LINES or (len(batch) + 1) * request.params.get("n", 1) > _MOST_SEQUENCES
        if full or goes_alone(request, target):
            yield batch
            batch = []
    if batch:
        yield batch
