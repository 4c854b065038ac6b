"""Behaves like `vllm` or its router as a process: it logs its arguments, has a stubborn child and answers /health."""

import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer


class Health(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()


signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the child inherits this
engine = subprocess.Popen(["sleep", "600"])
signal.signal(signal.SIGTERM, signal.SIG_DFL)
print("pids", os.getpid(), engine.pid)
print("gpus", os.environ.get("CUDA_VISIBLE_DEVICES"), "rust", os.environ.get("VLLM_RUST_FRONTEND_PATH"))
print("arguments", sys.argv, os.environ.get("VLLM_API_KEY"))

if "--crash" in sys.argv or ("--crash-render" in sys.argv and "render" in sys.argv):
    sys.exit("ValueError: no room for the KV cache")
if "--lose-engine" in sys.argv:
    print("(EngineCore pid=1) ERROR 01-02 03:04:05 [core.py:1] EngineCore failed to start.")
    print("(EngineCore pid=1) ERROR 01-02 03:04:05 [core.py:1] ValueError: no room for the KV cache")
    time.sleep(600)
print("(EngineCore pid=1) ValueError: an error that it survives")
if "--get-killed" in sys.argv:
    os.kill(os.getpid(), signal.SIGKILL)
HTTPServer(("127.0.0.1", int(sys.argv[-1])), Health).serve_forever()
