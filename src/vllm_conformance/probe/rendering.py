"""Which routes turn a conversation into token ids."""

from vllm_conformance.target import Target
from vllm_conformance.wire.server import Server


def probe_rendering(server: Server, target: Target) -> Target:
    return target
