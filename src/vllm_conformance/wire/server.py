"""The server as clauses see it: requests in, recorded replies out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import partial

from vllm_conformance.errors import ServerLostError
from vllm_conformance.wire import control, metrics
from vllm_conformance.wire.completion import Completion, Reply, completions_of
from vllm_conformance.wire.connection import Answer, Call, Connection
from vllm_conformance.wire.custody import Custody
from vllm_conformance.wire.dialect import Dialect
from vllm_conformance.wire.exchange import Exchange, Purpose, Recorder
from vllm_conformance.wire.flight import Flight
from vllm_conformance.wire.policy import Span
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.size import Size, count

_LAST_WORD_SECONDS = 5.0
_TYPICAL_CHAT_PROMPT = 24
_TYPICAL_OUTPUT = 24
_UNKNOWN_CONTEXT = 4096
_MOST_COUNTED = 300  # Longer prompts mostly share one cached prefix.


def token_cost(request: Request) -> int:
    """About how many tokens the server has to compute, if nothing is cached."""
    if request.route == "other":
        return 1
    prompt = len(request.prompt) or _TYPICAL_CHAT_PROMPT
    return count(request.params.get("n"), 1) * (prompt + count(request.params.get("max_tokens"), _TYPICAL_OUTPUT))


@dataclass(frozen=True)
class Patience:
    """How long a batch may take before the server counts as hung."""

    seconds: float
    seconds_per_token: float = 0.0
    seconds_for_weights: float = 0.0
    """What a sleep, a wake or a reload may take on top."""
    context_length: int = _UNKNOWN_CONTEXT
    """Where an output ends that has no `max_tokens`."""

    def for_batch(self, requests: Sequence[Request]) -> float:
        for_weights = self.seconds_for_weights * any(each.label in control.MOVING_WEIGHTS for each in requests)
        work = sum(Size.of(request, self.context_length).work for request in requests)
        return self.seconds + self.seconds_per_token * work + for_weights


@dataclass
class Server:
    """What a scenario sends with. Each request that it sends is recorded, and the reply rules judge its reply too.
    Reads of `/metrics` are not recorded."""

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
    before_sending: Callable[[], None] = lambda: None
    """Restarts a server that an input has killed."""
    killed: bool = False
    """Whether a request of this sender did, and nothing was sent since."""
    was_killed: Callable[[Reply], None] = lambda culprit: None
    witness: Callable[[Reply], None] = lambda reply: None
    """Gets every reply, even one that its sender never reads."""
    precaution: Callable[[Request], Request] = lambda request: request
    """Takes out of each request what this server must not get."""
    is_ours: bool = True
    """Whether the run started it, and so knows that nothing else has changed it."""
    policies_of: Callable[[Request], list[Span]] = lambda request: []
    """Asked as each reply arrives. The reference scores its tokens under these."""
    custody: Custody = field(default_factory=Custody)
    """Shared by all the clauses of a run."""
    _is_undoing: bool = field(default=False, init=False)

    def send(self, requests: Sequence[Request]) -> list[Reply]:
        """Sends the requests concurrently and returns their replies in the same order."""
        replies: dict[int, Reply] = {}
        self.feed(requests, replies.__setitem__)
        return _in_order(replies)

    def feed(self, requests: Sequence[Request], each: Callable[[int, Reply], object] | None = None) -> None:
        """Like `send`, but it keeps no reply, so a crowd of long outputs takes little memory. `each` gets every
        reply as it arrives, after the index of its request."""
        take = each or (lambda index, reply: None)
        if self.masks_alone and len(requests) > 1 and any("allowed_token_ids" in one.params for one in requests):
            for index, request in enumerate(requests):
                take(index, self.send_alone(request))
            return
        # The connection has a context of its own, in which `expect` would not find the clause's ledger.
        context = copy_context()
        calls, record = self._prepare(requests, lambda index, reply: context.run(take, index, reply))
        self.connection.post_all(calls, self.patience.for_batch(requests), record)

    def begin(self, requests: Sequence[Request]) -> Flight:
        """Like `send`, but it returns at once, and a request that gets no answer is the clause's to judge."""
        replies: dict[int, Reply] = {}
        transfers = self.connection.begin(*self._prepare(requests, replies.__setitem__))
        return Flight(transfers, partial(_in_order, replies), self.patience.for_batch(requests), requests)

    def send_risky(self, request: Request) -> Reply:
        """If the server dies of it, the reply has no status and says so. The run goes on."""
        replies: dict[int, Reply] = {}
        try:
            self.feed([request], replies.__setitem__)
        except ServerLostError:
            if self.connection.called_off or not replies:
                raise
        return replies[0]

    def send_regardless(self, request: Request) -> Reply:
        """Like `send_risky`, even when the run has been called off. It waits as long as the server is healthy."""
        with self._undoing(), self.connection.despite_a_halt():
            return self.send_risky(request)

    def send_last(self, request: Request) -> Reply:
        """Goes out even when the run has been called off, so that no server is left paused or asleep."""
        with self._undoing():
            try:
                return self.send_alone(request)
            except ServerLostError as loss:
                replies: dict[int, Reply] = {}
                (call,), record = self._prepare([request], replies.__setitem__)
                answer = self.connection.ask(call.path, call.body, _LAST_WORD_SECONDS)
                record(0, answer if answer.status else replace(answer, text=str(loss)))
                return replies[0]

    @contextmanager
    def _undoing(self) -> Iterator[None]:
        """A full disk must not keep the calls that follow from putting the server back."""
        self._is_undoing = True
        try:
            yield
        finally:
            self._is_undoing = False

    def _prepare(
        self, requests: Sequence[Request], take: Callable[[int, Reply], object]
    ) -> tuple[list[Call], Callable[[int, Answer], None]]:
        """The calls, and what records and reads each answer."""
        self.before_sending()
        self.killed = False
        calls = [self._call(request) for request in requests]

        def record(index: int, answer: Answer) -> None:
            call = calls[index]
            exchange = Exchange(
                self.recorder.next_id(),
                self.sender,
                self.purpose,
                call.path,
                call.body or {},
                status=answer.status,
                response=answer.text,
                started=answer.started,
                seconds=answer.seconds,
                method=call.method,
                headers=dict(call.headers),
                policies=self.policies_of(requests[index]),
            )
            with suppress(*[OSError] * self._is_undoing):
                self.recorder.add(replace(exchange, response=answer.key.hidden_in_body(answer.text, answer.status)))
            reply = self.dialect.read(exchange)
            self.witness(reply)
            take(index, reply)

        self.tokens_spent += sum(min(token_cost(request), _MOST_COUNTED) for request in requests)
        return calls, record

    def _call(self, request: Request) -> Call:
        if self.greedy_only and request.route != "other":
            request = request.with_params(temperature=0.0, n=None)
        request = self.precaution(request)
        body = self.dialect.body(request, self.served_name) if request.method == "POST" else None
        size = Size.of(request, self.patience.context_length)
        return Call(request.path, body, request.headers, size.bytes, size.scores)

    def send_alone(self, request: Request) -> Reply:
        """Sends one request and waits for its reply."""
        return self.send([request])[0]

    def complete(self, requests: Sequence[Request]) -> list[Completion]:
        """Every choice that came back readable. The `shape.` clauses report those that did not."""
        return completions_of(self.send(requests))

    def counter(self, name: str) -> float | None:
        """A value from `/metrics`, summed over the engines; `None` if it is not shown."""
        return metrics.counter(self.metrics(), name)

    def metrics(self) -> str:
        return self.connection.ask("/metrics").text


def _in_order(replies: dict[int, Reply]) -> list[Reply]:
    return [replies[index] for index in sorted(replies)]
