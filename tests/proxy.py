"""A proxy in front of a real vLLM that lets a fault edit each request and reply."""

import contextlib
import copy
import itertools
import json
import selectors
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from vllm_conformance.wire.request import ROUTES

_PASSED_HEADERS = ("authorization", "x-session-id", "x-request-id")


@dataclass
class Raw:
    """An answer that a fault gives in the server's place."""

    status: int
    body: bytes = b"{}"
    then: Iterable[bytes] | None = None
    """More of the body, piece by piece. Its length is then not announced."""


class Hangup(Exception):
    """Closes the connection with no answer."""


class Call:
    """One request. A fault edits `params`, calls `forward()`, and edits the reply that this returns.

    A stream passes through as it arrives and has no `choices`. A fault edits it by setting `edit_events` to a generator
    function from events to events: each is a JSON object or "[DONE]", or else bytes to write as they are.
    """

    def __init__(self, upstream, path, body, headers, memory, method, client):
        self._client = client
        self.cleanup = contextlib.ExitStack()
        self.memory = memory  # shared by all calls through one proxy
        self.path, self.body, self.headers, self.method = path, body, headers, method
        self.route = ROUTES.get(path) if body else None
        self.streams = bool(self.route and body.get("stream"))
        self.upstream = upstream
        self.params = body.get("sampling_params", body) if self.route else {}
        self.asked = copy.deepcopy(self.params)
        self.reply = self.raw = None
        self.edit_events = iter
        self.outlives_its_client = False

    def open(self):
        """The upstream's response. If the client hangs up before that begins, so does the proxy."""
        headers = {name: value for name, value in self.headers.items() if name.lower() in _PASSED_HEADERS}
        body = None if self.body is None else json.dumps(self.body)
        connection = self.cleanup.enter_context(contextlib.closing(HTTPConnection(self.upstream, timeout=300)))
        connection.request(self.method, self.path, body, headers | {"Content-Type": "application/json"})
        with selectors.DefaultSelector() as selector:
            for watched in [connection.sock] if self.outlives_its_client else [connection.sock, self._client]:
                selector.register(watched, selectors.EVENT_READ)
            if connection.sock not in [key.fileobj for key, _ in selector.select()]:
                raise Hangup
        return self.cleanup.enter_context(connection.getresponse())

    def fetch(self):
        response = self.open()
        return Raw(response.status, response.read())

    def forward(self):
        """The reply, if it is a 200 in JSON."""
        if not self.streams:
            self.raw = self.fetch()
            with contextlib.suppress(ValueError):
                self.reply = json.loads(self.raw.body) if self.raw.status == 200 else None
        return self.reply

    @property
    def choices(self):
        if self.raw is None:
            self.forward()
        return self.reply["choices"] if self.reply and self.route else []

    @property
    def sequences(self):
        """Each choice's list of logprob entries."""
        return [content for choice in self.choices if (content := (choice["logprobs"] or {}).get("content"))]

    @property
    def entries(self):
        return [entry for content in self.sequences for entry in content]

    def answer(self):
        if self.raw is None:
            self.forward()
        return Raw(200, json.dumps(self.reply).encode()) if self.reply else self.raw


def pieces_of(event):
    """What an event of a stream holds for each choice."""
    return event.get("choices", []) if isinstance(event, dict) else []


def _events(response):
    pending = b""
    while piece := response.read1():
        *whole, pending = (pending + piece).split(b"\n\n")
        for data in (event.removeprefix(b"data: ") for event in whole):
            yield "[DONE]" if data == b"[DONE]" else json.loads(data)


def _encoded(event):
    return (
        event if isinstance(event, bytes) else f"data: {event if event == '[DONE]' else json.dumps(event)}\n\n".encode()
    )


def edited_stream(call, response):
    """All of it at once."""
    return b"".join(map(_encoded, call.edit_events(_events(response))))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(content) if content else None
        call = Call(
            self.server.upstream, self.path, body, self.headers, self.server.memory, self.command, self.connection
        )
        try:
            answer = self.server.fault(call) if call.route or self.server.every_path else None
            if isinstance(answer, Raw):
                self._send(answer)
            elif call.streams:
                self._relay(call)
            else:
                self._send(call.answer())
        except (Hangup, OSError, HTTPException):
            self.close_connection = True
        finally:
            call.cleanup.close()

    do_POST = do_GET

    def _send(self, answer):
        self.send_response(answer.status)
        self.send_header(*(("Connection", "close") if answer.then else ("Content-Length", str(len(answer.body)))))
        self.end_headers()
        for piece in itertools.chain([answer.body], answer.then or ()):
            self.wfile.write(piece)

    def _relay(self, call):
        with call.open() as response:
            if response.status != 200:
                self._send(Raw(response.status, response.read()))
                return
            self.close_connection = True
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Connection", "close")
            self.end_headers()
            for event in call.edit_events(_events(response)):
                with contextlib.suppress(*[OSError] * call.outlives_its_client):
                    self.wfile.write(_encoded(event))

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextlib.contextmanager
def proxy(url, fault, every_path=False):
    """Yields the proxy's URL. The fault sees only generate, chat and completions, unless `every_path` is set."""
    server = _Server(("127.0.0.1", 0), _Handler)
    server.upstream, server.fault, server.every_path = url.removeprefix("http://"), fault, every_path
    server.memory = {}
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()
