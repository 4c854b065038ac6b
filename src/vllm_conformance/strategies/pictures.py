"""Small generated pictures."""

import base64
import struct
import zlib
from typing import Any

from vllm_conformance.wire.request import Request

Colour = tuple[int, int, int]

COLOURS: list[Colour] = [(220, 0, 0), (0, 0, 220), (0, 170, 0), (240, 220, 0), (0, 0, 0), (255, 255, 255)]
SIZES = [(64, 64), (96, 48), (57, 83)]


def png(colour: Colour, width: int, height: int) -> bytes:
    """A grey bar on a plain ground."""
    ground, bar = (b"\0" + bytes(each) * width for each in (colour, (128, 128, 128)))
    rows = b"".join(bar if 8 * row // height == 1 else ground for row in range(height))
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def picture(colour: Colour = COLOURS[0], size: tuple[int, int] = SIZES[0]) -> dict[str, Any]:
    encoded = base64.b64encode(png(colour, *size)).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}


def showing(*parts: dict[str, Any] | str) -> Request:
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return Request("chat", params={"max_tokens": 1}, messages=[{"role": "user", "content": content}])
