"""A proxy in front of a real vLLM that lets a fault edit each request and reply."""

import contextlib
import copy
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from vllm_conformance.wire.request import ROUTES


@dataclass
class Raw:
    """An answer that a fault gives in the server's place."""

    status: int
    body: bytes = b"{}"


class Hangup(Exception):
    """Closes the connection with no answer."""


class Call:
    """One request. A fault edits `params`, calls `forward()`, and edits the reply that this returns."""

    def __init__(self, upstream, path, body, headers, memory):
        self.memory = memory  # shared by all calls through one proxy
        self.path, self.body, self.headers = path, body, headers
        self.route = ROUTES.get(path) if body else None
        self._upstream = upstream
        self.params = body.get("sampling_params", body) if self.route else {}
        self.asked = copy.deepcopy(self.params)
        self.reply = self.raw = None

    def forward(self):
        response = self._upstream.request("GET" if self.body is None else "POST", self.path, json=self.body)
        self.raw = Raw(response.status_code, response.content)
        self.reply = response.json() if self.route and response.status_code == 200 else None
        return self.reply

    @property
    def choices(self):
        if self.raw is None:
            self.forward()
        return self.reply["choices"] if self.reply else []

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


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        call = Call(
            self.server.upstream, self.path, json.loads(content) if content else None, self.headers, self.server.memory
        )
        try:
            answer = self.server.fault(call) if call.route or self.server.every_path else None
            answer = answer if isinstance(answer, Raw) else call.answer()
            self.send_response(answer.status)
            self.send_header("Content-Length", str(len(answer.body)))
            self.end_headers()
            self.wfile.write(answer.body)
        except (Hangup, OSError):
            self.close_connection = True

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextlib.contextmanager
def proxy(url, fault, every_path=False):
    """Yields the proxy's URL. The fault sees only generate, chat and completions, unless `every_path` is set."""
    limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
    with httpx.Client(base_url=url, trust_env=False, timeout=300, limits=limits) as upstream:
        server = _Server(("127.0.0.1", 0), _Handler)
        server.upstream, server.fault, server.every_path = upstream, fault, every_path
        server.memory = {}
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            server.server_close()
