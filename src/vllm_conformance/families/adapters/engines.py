"""Under data parallelism each engine has its own batch, cache and adapter slots, so requests name their engine."""

import re
from dataclasses import replace

from vllm_conformance.wire import metrics
from vllm_conformance.wire.control import REPLICA_HEADER
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server


def on_each_engine(server: Server, request: Request) -> list[Request]:
    count = len(set(re.findall(rf'^{metrics.RUNNING}\{{.*?engine="(\d+)"', server.metrics(), re.MULTILINE)))
    return [replace(request, headers={REPLICA_HEADER: str(rank)}) for rank in range(count)] if count > 1 else [request]


def on_one_engine(server: Server, requests: list[Request]) -> list[Request]:
    headers = on_each_engine(server, requests[0])[-1].headers if requests else {}
    return [replace(request, headers=headers) for request in requests]


def adapter_slots(server: Server) -> int | None:
    """`--max-loras`, once the server has run a request."""
    found = re.search(rf'^{metrics.ADAPTERS}\{{.*?max_lora="(\d+)"', server.metrics(), re.MULTILINE)
    return int(found[1]) if found else None
