"""HTTP to one server: concurrent, bounded in time and size, and aware of a server that dies or hangs."""

import asyncio
import json
import os
import re
import resource
import ssl
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import httpx

from vllm_conformance.errors import ConformanceError, ServerLostError
from vllm_conformance.wire.address import is_this_machine
from vllm_conformance.wire.api_key import ApiKey
from vllm_conformance.wire.exchange import BROKE_OFF, NO_SECOND_TRY
from vllm_conformance.wire.losses import DIED, HANGS, STOPPED_ANSWERING, got
from vllm_conformance.wire.losses import LOSSES as LOSSES
from vllm_conformance.wire.text import as_text

MAX_BODY_BYTES = 64 * 2**20
MAX_PENDING_BYTES = 256 * 2**20
"""For all the bodies that one process is receiving at a time. Neither limit counts a call's `allowance`."""
CONNECT_SECONDS = 5.0
HEALTH_SECONDS = 10.0
HEALTH_MISSES = 2
BUSY_STATUSES = (429, 503)
RETRY_PAUSES = (0.5, 2.0, 5.0)
OWN_CONNECTION = {"Connection": "close"}
"""A call with this header gets a new connection, which nothing uses after it."""

HUNG_UP = "the client hung up"

_POINTER_TO_ITS_LOG = re.compile(r" ?See stack trace \(above\) for the root cause\.?")
"""vLLM says this in a reply too, where there is no trace above."""
_HEALTH = "/health"
_HEALTH_PAUSE = 3.0
_SECOND_LOOK_SECONDS = 0.2
_POLL_SECONDS = 0.005
_SECONDS_A_SCORE = 1e-4
"""vLLM answers nobody while it writes out a reply's logprobs, and we read no answer while we judge them."""
_MOST_ALLOWANCE = max(2**30, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 4)
_OTHER_OPEN_FILES = 128
_LARGE_BODY_BYTES = 2**16
_TURN_SECONDS = 20.0  # A proxy gives up on a client that reads nothing for a minute.


@dataclass(frozen=True)
class Call:
    path: str
    body: dict[str, Any] | None = None
    """`None` makes it a GET."""
    headers: Mapping[str, str | None] = field(default_factory=dict)
    allowance: int = 0
    """The bytes that its sheer number of tokens may add to the answer."""
    scores: int = 0
    """How many logprobs the answer may hold."""

    @property
    def method(self) -> str:
        return "GET" if self.body is None else "POST"

    def __str__(self) -> str:
        return f"{self.method} {self.path}"


@dataclass(frozen=True)
class Answer:
    status: int | None
    """`None` when no answer came; `text` then says why."""
    text: str
    started: float
    seconds: float
    too_large: bool = False
    key: ApiKey = field(default_factory=ApiKey)

    @property
    def ails(self) -> bool:
        return self.status is None or self.status >= 500

    def json(self) -> dict[str, Any]:
        return json_object(self.text)

    def __str__(self) -> str:
        return describe(self.status, self.key.hidden_in_body(self.text, self.status))


@cache
def _certificates() -> ssl.SSLContext:
    """Loading them takes as long as twenty requests."""
    return httpx.create_ssl_context()


class _TooLargeError(Exception):
    pass


def _allow_sockets(count: int) -> None:
    """Many systems let a process open only 256 or 1,024 files, unless it asks for more."""
    needed = count + _OTHER_OPEN_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < needed:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
        except (ValueError, OSError):
            raise ConformanceError(
                f"{count} requests at once need {needed} open files, and this process may have only {hard}. "
                "Raise the limit that `ulimit -Hn` shows."
            ) from None


def describe(status: int | None, body: str) -> str:
    if status is None:
        return body
    said = "" if status == 200 else _POINTER_TO_ITS_LOG.sub("", error_message(body))
    return f"HTTP {status}: {said}" if said not in ("", "{}") else f"HTTP {status}"


def json_object(body: str) -> dict[str, Any]:
    """The JSON object in a body, or an empty one."""
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def error_message(body: str) -> str:
    """The gist of an error body, on one line."""
    error = json_object(body).get("error", body)
    return " ".join(str(error.get("message", error) if isinstance(error, dict) else error).split())[:300]


def _model_names(call: Call, body: str) -> list[object]:
    if not call.path.endswith("/v1/models"):
        return [call.body.get("model")] if call.body else []
    cards = json_object(body).get("data")
    return [card.get("id") for card in cards if isinstance(card, dict)] if isinstance(cards, list) else []


@dataclass
class Transfers:
    """Calls that go on in the background. They make progress while this, or any other call, waits."""

    _loop: asyncio.Runner
    _halted: Callable[[], str | None]
    received: list[bytearray]
    tasks: list[asyncio.Task[None]]

    def ended(self, nth: int) -> bool:
        return self.tasks[nth].done()

    def all_ended(self) -> bool:
        return all(task.done() for task in self.tasks)

    def wait(self, until: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not until() and time.monotonic() < deadline:
            if reason := self._halted():
                raise ServerLostError(reason)
            self._loop.run(asyncio.sleep(_POLL_SECONDS))

    def hang_up(self, reason: str = HUNG_UP) -> None:
        async def cancel() -> None:
            await asyncio.sleep(0)  # A task that never began would end unrecorded.
            for task in self.tasks:
                task.cancel(reason)
            for outcome in await asyncio.gather(*self.tasks, return_exceptions=True):
                if isinstance(outcome, Exception):
                    raise outcome

        self._loop.run(cancel())


class Connection:
    def __init__(self, url: str, api_key: str | None, halted: Callable[[], str | None] = lambda: None) -> None:
        """`halted` gives a reason once the run has been called off elsewhere."""
        self.url = url
        self.key = ApiKey(api_key)
        self._halted = halted
        self._loop = asyncio.Runner()
        self._pending_bytes = 0
        self._idle_clients: list[httpx.AsyncClient] = []
        self._reading_large = asyncio.Lock()

    @asynccontextmanager
    async def _client(self, call: Call) -> AsyncIterator[httpx.AsyncClient]:
        """One for each request under way: the time that httpx's own pool takes grows with the square of its size."""
        if OWN_CONNECTION.items() <= call.headers.items():
            async with self._new_client() as client:
                yield client
            return
        client = self._idle_clients.pop() if self._idle_clients else self._new_client()
        try:
            yield client
        finally:
            self._idle_clients.append(client)

    def _new_client(self) -> httpx.AsyncClient:
        key = {"Authorization": f"Bearer {self.key.value}"} if self.key.value else {}
        return httpx.AsyncClient(
            base_url=self.url,
            headers={"Accept-Encoding": "identity", **key},
            timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
            # vLLM closes an idle connection after 5 s; reusing one just then would look like a reset.
            limits=httpx.Limits(keepalive_expiry=2),
            verify=_certificates(),
            trust_env=not is_this_machine(self.url),
        )

    @property
    def called_off(self) -> bool:
        return self._halted() is not None

    @contextmanager
    def despite_a_halt(self) -> Iterator[None]:
        """For the calls that undo a change to the server."""
        halted, self._halted = self._halted, lambda: None
        try:
            yield
        finally:
            self._halted = halted

    def close(self) -> None:
        for client in self._idle_clients:
            self._loop.run(client.aclose())
        self._loop.close()

    def ask(self, path: str, body: dict[str, Any] | None = None, seconds: float = HEALTH_SECONDS) -> Answer:
        """A GET, or a POST of `body`. It is tried again on a new connection, since vLLM closes one after a 500."""
        answer = self._loop.run(self._attempt(Call(path, body), seconds))
        if answer.status is None and answer.seconds < 1 and not answer.too_large:
            answer = self._loop.run(self._attempt(Call(path, body, OWN_CONNECTION), seconds))
        return answer

    def death(self) -> str | None:
        """Why the server counts as dead, if it does. It is for when no request is under way."""
        ailment = self._loop.run(self._ailment(HEALTH_SECONDS))
        return f"{DIED}. After the last request, {got(_HEALTH, ailment)}" if ailment else None

    def begin(self, calls: Sequence[Call], on_answer: Callable[[int, Answer], None]) -> Transfers:
        """Sends each call once, with no time limit and no verdict on the server's health."""
        if reason := self._halted():
            raise ServerLostError(reason)
        _allow_sockets(len(calls) + len(self._idle_clients))
        received = [bytearray() for _ in calls]
        # Some releases close a connection unannounced after a refusal, which the next call would meet as a reset.
        calls = [replace(call, headers={**call.headers, **OWN_CONNECTION}) for call in calls]

        async def transfer(index: int) -> None:
            started = time.time()
            try:
                on_answer(index, await self._attempt(calls[index], None, received[index]))
            except asyncio.CancelledError as reason:
                on_answer(index, Answer(None, str(reason), started, time.time() - started))

        tasks = [self._loop.get_loop().create_task(transfer(index)) for index in range(len(calls))]
        return Transfers(self._loop, self._halted, received, tasks)

    def post_all(self, posts: Sequence[Call], seconds: float, on_answer: Callable[[int, Answer], None]) -> None:
        """Sends all at once. `on_answer` gets each as it arrives, so a `ServerLostError` loses none."""
        if reason := self._halted():
            raise ServerLostError(reason)
        _allow_sockets(len(posts))
        self._loop.run(self._post_all(posts, seconds, on_answer))

    async def _post_all(self, posts: Sequence[Call], seconds: float, on_answer: Callable[[int, Answer], None]) -> None:
        health_seconds = HEALTH_SECONDS + min(_SECONDS_A_SCORE * sum(call.scores for call in posts), seconds)

        async def post(index: int) -> None:
            started = time.time()
            try:
                answer, loss = await self._post(posts[index], seconds, health_seconds)
            except asyncio.CancelledError:
                on_answer(index, Answer(None, "abandoned", started, time.time() - started))
                raise
            on_answer(index, Answer(None, loss, started, answer.started + answer.seconds - started) if loss else answer)
            if loss:
                raise ServerLostError(loss)

        sending = [asyncio.create_task(post(index)) for index in range(len(posts))]
        watching = [asyncio.create_task(self._watch_health(health_seconds)), asyncio.create_task(self._watch_halt())]
        ends: list[asyncio.Future[Any]] = [asyncio.gather(*sending), *watching]
        try:
            done, _ = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            for end in done:
                end.result()
        finally:
            for task in (*sending, *watching):
                task.cancel()
            await asyncio.gather(*sending, *ends, return_exceptions=True)

    async def _post(self, call: Call, seconds: float, health_seconds: float) -> tuple[Answer, str | None]:
        """The last answer and, if it shows that the run cannot go on, why."""
        for pause in (*RETRY_PAUSES, None):
            answer = await self._attempt(call, seconds)
            if answer.status is None and answer.seconds >= seconds:
                return answer, f"{HANGS}: {got(call, answer)} If it is only slow, raise --timeout."
            if answer.too_large:
                return answer, f"The server does not stop sending: {got(call, answer)}"
            undelivered = answer.status is None or answer.status in BUSY_STATUSES
            if (undelivered or (answer.status or 0) >= 500) and (ailment := await self._ailment(health_seconds)):
                return answer, f"{DIED}. {got(call, answer)} After that, {got(_HEALTH, ailment)}"
            if not undelivered or answer.text.startswith(BROKE_OFF):
                return answer, None
            if pause:
                await asyncio.sleep(pause)
        tries = f"{call} failed {len(RETRY_PAUSES) + 1} times, though {_HEALTH} is well"
        return answer, f"The server gives no answer: {tries}. {got('The last try', answer)}"

    async def _ailment(self, seconds: float) -> Answer | None:
        """A kept connection may be one that a live server has just closed. Even a new one can be reset once, or reach a
        gateway whose own connection was closed, and which answers 502."""
        call = Call(_HEALTH, headers=OWN_CONNECTION)
        answer = await self._attempt(call, seconds)
        if answer.ails and answer.seconds < seconds:
            await asyncio.sleep(_SECOND_LOOK_SECONDS)
            answer = await self._attempt(call, seconds)
        return answer if answer.ails else None

    async def _watch_health(self, seconds: float) -> None:
        misses = 0
        while misses < HEALTH_MISSES:
            await asyncio.sleep(_HEALTH_PAUSE)
            ailment = await self._ailment(seconds)
            misses = misses + 1 if ailment else 0
        raise ServerLostError(f"{STOPPED_ANSWERING}: {got(_HEALTH, ailment)}")

    async def _watch_halt(self) -> None:
        while not (reason := self._halted()):
            await asyncio.sleep(0.25)
        raise ServerLostError(reason)

    async def _attempt(self, call: Call, seconds: float | None, content: bytearray | None = None) -> Answer:
        started, clock = time.time(), time.monotonic()
        status: int | None = None
        content = bytearray() if content is None else content
        try:
            async with asyncio.timeout(seconds), self._client(call) as client:
                status, text = await self._read(client, call, content)
        except TimeoutError:
            waited = seconds or 0.0
            return Answer(None, f"no answer within {waited:.0f} s", started, waited)
        except _TooLargeError as error:
            return Answer(None, str(error), started, time.monotonic() - clock, too_large=True)
        except httpx.HTTPError as error:
            is_final = content and NO_SECOND_TRY.items() <= call.headers.items()
            text = f"{BROKE_OFF if is_final else 'no answer'} ({str(error) or type(error).__name__})"
        text = self.key.without_echoes(text, model_names=_model_names(call, text) if self.key.value else ())
        return Answer(status, text, started, time.monotonic() - clock, key=self.key)

    async def _read(self, client: httpx.AsyncClient, call: Call, content: bytearray) -> tuple[int, str]:
        request = client.build_request(call.method, call.path, json=call.body)
        for name, value in call.headers.items():
            if value is None:
                request.headers.pop(name, None)
            else:
                request.headers[name] = value
        response = await client.send(request, stream=True)
        counted, allowance, has_turn = 0, min(call.allowance, _MOST_ALLOWANCE), False
        try:
            has_turn = await self._await_turn(response)
            async for chunk in response.aiter_bytes():
                content += chunk
                beyond = max(len(content) - allowance, 0)
                self._pending_bytes += beyond - counted
                if (counted := beyond) > MAX_BODY_BYTES:
                    raise _TooLargeError(f"a body of more than {(MAX_BODY_BYTES + allowance) // 2**20} MiB")
                if self._pending_bytes > MAX_PENDING_BYTES:
                    raise _TooLargeError(f"bodies of more than {MAX_PENDING_BYTES // 2**20} MiB at once")
        finally:
            self._pending_bytes -= counted
            if has_turn:
                self._reading_large.release()
            await response.aclose()
        return response.status_code, as_text(content)

    async def _await_turn(self, response: httpx.Response) -> bool:
        """The outputs of a crowd end together. Read side by side, they would all be in memory before one is judged."""
        if int(response.headers.get("Content-Length", 0)) >= _LARGE_BODY_BYTES:
            with suppress(TimeoutError):
                async with asyncio.timeout(_TURN_SECONDS):
                    return await self._reading_large.acquire()
        return False
