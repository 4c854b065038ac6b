"""Which program answers HTTP, and what that rules out."""

from vllm_conformance.target import Target
from vllm_conformance.wire.server import Server


def probe_frontend(server: Server, target: Target) -> Target:
    return target
