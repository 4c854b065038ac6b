"""The dialect comes from the wire, since forks, nightlies and routers misreport versions."""

from typing import Any

from vllm_conformance.probe.features import Features
from vllm_conformance.probe.vocabulary import Vocabulary
from vllm_conformance.wire.connection import json_object
from vllm_conformance.wire.dialect import Dialect
from vllm_conformance.wire.request import NEUTRAL, Request
from vllm_conformance.wire.server import Server


def probe_dialect(server: Server, vocabulary: Vocabulary, features: Features, handler: str = "python") -> Dialect:
    """Three replies vote, so that one faulty reply cannot excuse the rest."""
    asked = min(1, features.max_logprobs)
    # At this temperature the sampled token is hardly ever the best one, so a list that is not cut shows its extra.
    params = NEUTRAL | {"temperature": 2.0, "max_tokens": 4, "ignore_eos": True, "logprobs": asked}
    requests = [Request("generate", [word.id], params) for word in vocabulary.words[:3]]
    if server.greedy_only:
        requests = [request.with_params(allowed_token_ids=request.prompt) for request in requests]
    replies = server.send(requests)
    documents = [json_object(reply.exchange.response) for reply in replies if reply.exchange.status == 200]
    choices = _members(documents, "choices")
    entries = _members([choice.get("logprobs") for choice in choices], "content")
    return Dialect(
        entries="0.32" if 2 * sum("token" not in entry for entry in entries) >= len(entries) else "0.21",
        usage=any(document.get("usage") for document in documents),
        stop_reason=any("stop_reason" in choice for choice in choices),
        echoes_prompt=any(document.get("prompt_token_ids") for document in documents),
        cuts_alternatives=not any(len(_members([entry], "top_logprobs")) > 1 for entry in entries),
        flavour="dynamo" if handler == "dynamo" else "vllm",
    )


def _members(parents: list[Any], key: str) -> list[dict[str, Any]]:
    lists = [parent.get(key) for parent in parents if isinstance(parent, dict)]
    return [member for members in lists if isinstance(members, list) for member in members if isinstance(member, dict)]
