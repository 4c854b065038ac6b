"""Requests that are under way, while a clause does something to them or to the server."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.connection import Transfers, json_object
from vllm_conformance.wire.events import split_events
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.text import as_text


@dataclass
class Flight:
    """As a context, it hangs up on whatever is still under way at its end. Nothing in it is ever retried."""

    _transfers: Transfers
    _read: Callable[[], list[Reply]]
    _patience: float
    _requests: Sequence[Request]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._transfers.hang_up()

    def chunks(self, nth: int) -> list[dict[str, Any]]:
        """What the `nth` request has streamed so far, unchecked."""
        return list(map(json_object, split_events(as_text(self._transfers.received[nth])).data))

    def tokens(self, nth: int) -> int:
        choices = [choice for chunk in self.chunks(nth) for choice in _as_list(chunk.get("choices"))]
        return sum(len(_as_list(choice.get("token_ids"))) for choice in choices if isinstance(choice, dict))

    def ended(self, nth: int) -> bool:
        return self._transfers.ended(nth)

    def await_tokens(self, nth: int, count: int = 1) -> bool:
        """Whether the `nth` request, a stream, has produced this many tokens and is still running."""
        self._transfers.wait(lambda: self.ended(nth) or self.tokens(nth) >= count, self._patience)
        return self.tokens(nth) >= count and not self.ended(nth)

    def server_ids(self, streaming: int) -> list[str]:
        """What the server calls each request: its `request_id`, behind the prefix that the stream shows."""
        own = [request.extra["request_id"] for request in self._requests]
        first = self.chunks(streaming)[0]
        shown = str(first.get("request_id") or first.get("id"))
        return [shown.replace(own[streaming], each) for each in own]

    def await_all(self, seconds: float) -> bool:
        self._transfers.wait(self._transfers.all_ended, seconds)
        return self._transfers.all_ended()

    def land(self, seconds: float | None = None) -> list[Reply]:
        """Waits for the replies. One that is later than `seconds` has no status."""
        seconds, began = self._patience if seconds is None else seconds, time.monotonic()
        self.await_all(seconds)
        self._transfers.hang_up(f"no answer within {time.monotonic() - began:.0f} s")
        return self._read()

    def drop(self) -> list[Reply]:
        """Closes the connections, as a client that gives up does."""
        self._transfers.hang_up()
        return self._read()


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
