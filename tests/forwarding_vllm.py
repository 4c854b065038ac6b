"""Starts at once in place of `vllm serve`, and forwards to a real vLLM that is already running.

usage: forwarding_vllm.py URL JOURNAL [vllm's arguments]
"""

import os
import signal
import sys
import time
from pathlib import Path

from proxy import _Handler, _Server

upstream, journal, *arguments = sys.argv[1:]


def write(event):
    with Path(journal).open("a") as file:
        print(event, os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES") or "-", file=file)


def fault(call):
    if "--drop-stop-ids" in arguments:
        call.params.pop("stop_token_ids", None)
    if "--hang" in arguments and Path(f"{journal}.hang").exists():
        write("hanging")
        time.sleep(600)


def stop(*_):
    write("stop")
    os._exit(0)


if "--help=all" in arguments or "--crash" in arguments:
    sys.exit("ValueError: no room for the KV cache")
signal.signal(signal.SIGTERM, stop)
write("start")
server = _Server(("127.0.0.1", int(arguments[-1])), _Handler)
server.upstream, server.fault, server.every_path, server.memory = upstream.removeprefix("http://"), fault, False, {}
server.serve_forever()
