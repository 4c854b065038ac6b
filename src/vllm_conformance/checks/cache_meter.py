"""How many of one request's tokens came from the prefix cache."""

from dataclasses import dataclass, replace

from vllm_conformance.wire import metrics, rendering
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server

_MOST_ENGINES = 16


@dataclass
class CacheMeter:
    """Sends one request at a time, and tells how many of its tokens came from the cache."""

    server: Server
    _metrics: str | None = None

    def send(self, request: Request, salt: str) -> tuple[Reply, float | None]:
        """The count is the reply's `cached_tokens`, or else the rise in `/metrics` if the cache was asked about our
        tokens alone meanwhile. It is `None` if neither shows it."""
        before = self._metrics or self.server.metrics()
        salted = request.with_extra(cache_salt=salt) if request.route == "other" else replace(request, cache_salt=salt)
        reply = self.server.send_alone(salted)
        self._metrics = after = self.server.metrics()
        if reply.exchange.status != 200 or reply.cached_tokens is not None:
            return reply, reply.cached_tokens
        length = len(reply.prompt_ids) or rendering.prompt_length_in(reply)
        alone = metrics.rise(before, after, metrics.CACHE_QUERIES) == length
        return reply, metrics.rise(before, after, metrics.CACHE_HITS) if alone else None

    def repeat_until_served(self, request: Request, salt: str) -> tuple[Reply, float | None]:
        """Under data parallelism each engine has a cache of its own, and they may take requests in turns."""
        for _ in range(_MOST_ENGINES):
            reply, hits = self.send(request, salt)
            if hits != 0:
                break
        return reply, hits
