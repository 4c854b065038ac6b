"""Sums up a recording as its `Surface`."""

import hashlib
import json
from collections import Counter
from typing import Any

from vllm_conformance.results.report import is_client
from vllm_conformance.results.surface import Member, Shape, Surface
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.rendering import RENDER

RECALLED_TRAFFIC = "traffic.recalled"

_DESCRIBED = ("generate", "chat", "completions", "/tokenize", RENDER)
_REPLIES_OF_A_KIND = 20
_CHUNKS_AT_EACH_END = 32
_DEEPEST = 12
_OF_ONE_RUN = ("model", "cache_salt", "request_id")
_TYPES = {dict: "object", list: "array", str: "string", int: "integer", float: "number", bool: "boolean"}


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()


def request_digest(path: str, body: dict[str, Any]) -> str:
    telling = {name: value for name, value in body.items() if name not in _OF_ONE_RUN}
    return digest(path + json.dumps(telling, sort_keys=True))


class SurfaceBuilder:
    def __init__(self) -> None:
        self.surface = Surface()
        self._seen: Counter[tuple[str, str]] = Counter()

    def add(self, reply: Reply) -> None:
        exchange, label = reply.exchange, reply.request.label
        self._seen[exchange.sender, label] += 1
        early = self._seen[exchange.sender, label] <= _REPLIES_OF_A_KIND
        if exchange.status != 200 or not (early or exchange.sender == RECALLED_TRAFFIC):
            return
        if reply.readable and exchange.purpose != "private":
            self.surface.sent.append(request_digest(exchange.path, exchange.request))
        if exchange.sender == "traffic.fixed-texts" and (positions := reply.prompt_positions):
            self.surface.scores[digest(repr(reply.prompt_ids))] = [each.own.logprob for each in positions]
        # Which clients are sent differs between runs, and some of their replies are keyed by text.
        if label in _DESCRIBED and not is_client(exchange.sender):
            self._describe_reply(reply)

    def merge(self, other: "SurfaceBuilder") -> None:
        self.surface.sent += other.surface.sent
        self.surface.scores |= other.surface.scores
        for place, theirs in other.surface.replies.items():
            shape = self.surface.replies.setdefault(place, Shape())
            shape.count += theirs.count
            for name, added in theirs.members.items():
                member = shape.members.setdefault(name, Member())
                member.count += added.count
                member.types = sorted({*member.types, *added.types})

    def _describe_reply(self, reply: Reply) -> None:
        if reply.stream:
            first, rest = reply.stream.chunks[:_CHUNKS_AT_EACH_END], reply.stream.chunks[_CHUNKS_AT_EACH_END:]
            self._describe(first + rest[-_CHUNKS_AT_EACH_END:], f"{reply.request.label} stream: ", 0)
        elif document := reply.abridged or reply.document:
            self._describe([document], f"{reply.request.label} reply: ", 0)

    def _describe(self, objects: list[Any], place: str, depth: int) -> None:
        for each in objects:
            if isinstance(each, dict) and depth < _DEEPEST:
                shape = self.surface.replies.setdefault(place, Shape())
                shape.count += 1
                for key, value in each.items():
                    self._describe_member(shape, key if key.isidentifier() else "*", value, place, depth)

    def _describe_member(self, shape: Shape, name: str, value: Any, place: str, depth: int) -> None:
        member = shape.members.setdefault(name, Member())
        member.count += 1
        if (kind := _TYPES.get(type(value), "null")) not in member.types:
            member.types.append(kind)
        if isinstance(value, dict):
            self._describe([value], f"{place}{name}.", depth + 1)
        elif isinstance(value, list) and depth < _DEEPEST:
            for item in value[:2]:
                self._describe_member(shape, f"{name}[]", item, place, depth + 1)
