"""What chat offers beyond a plain conversation."""

from vllm_conformance.target import Target
from vllm_conformance.wire.server import Server


def probe_chat(server: Server, target: Target) -> Target:
    return target
