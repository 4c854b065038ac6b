"""How a server comes by our own weight transfer engine, which reads files and needs no trainer."""

import json
from collections.abc import Sequence

from vllm_conformance.resources import FIXTURES
from vllm_conformance.servers.command import flag_values

FOLDER = FIXTURES / "transfer_engine"
BACKEND = "conformance"
FIRST_RELEASE = "0.30"

_EXTENSION = "vllm_conformance_transfer.Extension"

FLAGS = ("--worker-extension-cls", _EXTENSION, "--weight-transfer-config", json.dumps({"backend": BACKEND}))


def environment(flags: Sequence[str]) -> dict[str, str]:
    return {"PYTHONPATH": str(FOLDER)} if flag_values(flags, "worker-extension-cls") == [_EXTENSION] else {}
