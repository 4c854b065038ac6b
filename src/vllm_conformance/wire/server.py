"""The server as clauses see it: requests in, recorded replies out."""

from collections.abc import Sequence
from dataclasses import dataclass

from vllm_conformance.wire import metrics
from vllm_conformance.wire.completion import Completion, Reply, completions_of
from vllm_conformance.wire.connection import Answer, Connection
from vllm_conformance.wire.dialect import Dialect
from vllm_conformance.wire.exchange import Exchange, Purpose, Recorder
from vllm_conformance.wire.request import PATHS, Request

_TYPICAL_CHAT_PROMPT = 24
_TYPICAL_OUTPUT = 24
_MOST_COUNTED = 300  # Longer prompts mostly share one cached prefix.


def token_cost(request: Request) -> int:
    """About how many tokens the server has to compute, if nothing is cached."""
    prompt = len(request.prompt) or _TYPICAL_CHAT_PROMPT
    cost: int = request.params.get("n", 1) * (prompt + request.params.get("max_tokens", _TYPICAL_OUTPUT))
    return cost


@dataclass(frozen=True)
class Patience:
    """How long a batch may take before the server counts as hung."""

    seconds: float
    seconds_per_token: float = 0.0

    def for_batch(self, requests: Sequence[Request]) -> float:
        return self.seconds + self.seconds_per_token * sum(map(token_cost, requests))


@dataclass
class Server:
    connection: Connection
    recorder: Recorder
    served_name: str
    dialect: Dialect
    patience: Patience
    sender: str
    purpose: Purpose = "check"
    masks_alone: bool = False
    greedy_only: bool = False
    """Sampling would kill this server, so every request goes out at temperature 0."""
    tokens_spent: int = 0

    def send(self, requests: Sequence[Request]) -> list[Reply]:
        """Sends the requests concurrently and returns their replies in the same order."""
        if self.masks_alone and len(requests) > 1 and any("allowed_token_ids" in each.params for each in requests):
            return [self.send_alone(request) for request in requests]
        if self.greedy_only:
            requests = [request.with_params(temperature=0.0, n=None) for request in requests]
        posts = [(PATHS[request.route], request.body(self.served_name)) for request in requests]
        exchanges: dict[int, Exchange] = {}

        def record(index: int, answer: Answer) -> None:
            exchanges[index] = Exchange(
                self.recorder.next_id(),
                self.sender,
                self.purpose,
                *posts[index],
                status=answer.status,
                response=answer.text,
                started=answer.started,
                seconds=answer.seconds,
            )
            self.recorder.add(exchanges[index])

        self.tokens_spent += sum(min(token_cost(request), _MOST_COUNTED) for request in requests)
        self.connection.post_all(posts, self.patience.for_batch(requests), record)
        return [self.dialect.read(exchanges[index]) for index in range(len(posts))]

    def send_alone(self, request: Request) -> Reply:
        return self.send([request])[0]

    def complete(self, requests: Sequence[Request]) -> list[Completion]:
        """Every choice that came back readable. The `shape.` clauses report those that did not."""
        return completions_of(self.send(requests))

    def counter(self, name: str) -> float | None:
        return metrics.counter(self.connection.ask("/metrics").text, name)
