"""Brings about a server state, with evidence that it really came about."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.metrics import CACHE_HITS
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server

_TRIES_FOR_A_HIT = 3  # Behind several engines, a repeat may first land on one that has not seen the prompt.


def cold(request: Request) -> Request:
    """A copy that no cached block can serve."""
    return replace(request, cache_salt=secrets.token_hex(8))


def send_counted(server: Server, requests: Sequence[Request], counter: str) -> list[Reply] | None:
    """The replies, if the server's counter rose while they ran."""
    before = server.counter(counter)
    replies = server.send(requests)
    after = server.counter(counter)
    rose = before is not None and after is not None and after > before
    return replies if rose or (counter == CACHE_HITS and any(reply.cached_tokens for reply in replies)) else None


def send_warm(server: Server, requests: Sequence[Request], after: Request) -> list[Reply]:
    """Replies that the blocks of `after` helped to serve; none if no hit showed."""
    warm = [replace(request, cache_salt=after.cache_salt) for request in requests]
    attempts = (send_counted(server, warm, CACHE_HITS) for _ in range(_TRIES_FOR_A_HIT))
    return next(filter(None, attempts), [])
