"""Small generated pictures, and conversations about them."""

import base64
import struct
import zlib
from typing import Any

from hypothesis import strategies as st

from vllm_conformance.strategies.tokens import words
from vllm_conformance.target import Target
from vllm_conformance.wire.request import NEUTRAL, Request

Colour = tuple[int, int, int]

_COLOURS: list[Colour] = [(220, 0, 0), (0, 0, 220), (0, 170, 0), (240, 220, 0), (0, 0, 0), (255, 255, 255)]
_SIZES = [(64, 64), (96, 48), (57, 83)]
_QUESTION = "What colour is it? One word."


def png(colour: Colour, width: int, height: int) -> bytes:
    """A grey bar on a plain ground."""
    ground, bar = (b"\0" + bytes(each) * width for each in (colour, (128, 128, 128)))
    rows = b"".join(bar if 8 * row // height == 1 else ground for row in range(height))
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def picture(colour: Colour = _COLOURS[0], size: tuple[int, int] = _SIZES[0]) -> dict[str, Any]:
    encoded = base64.b64encode(png(colour, *size)).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}


def pictures_in(conversation: Request) -> list[str]:
    contents = (message["content"] for message in conversation.messages if isinstance(message["content"], list))
    return [part["image_url"]["url"] for content in contents for part in content if part["type"] == "image_url"]


def showing(*parts: dict[str, Any] | str) -> Request:
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return Request("chat", params={"max_tokens": 1}, messages=[{"role": "user", "content": content}])


@st.composite
def _unlike_pictures(draw: st.DrawFn) -> list[dict[str, Any]]:
    """Of one size, so that only their features tell their prompts apart. Every fixed case has the same two, which a
    server then encodes once."""
    size = draw(st.sampled_from(_SIZES))
    return [picture(colour, size) for colour in draw(st.permutations(_COLOURS))[:2]]


@st.composite
def pictures_among_words(draw: st.DrawFn, target: Target) -> list[Request]:
    first, second = draw(_unlike_pictures())
    before, between, after = (word.text * 2 for word in draw(words(target, 3)))
    return [showing(before, first, between, second, after), showing(second, after)]


@st.composite
def questions(draw: st.DrawFn, target: Target) -> list[Request]:
    """One question, about each of two pictures."""
    params = NEUTRAL | {"temperature": 0.0, "max_tokens": 2, "ignore_eos": True}
    params["logprobs"] = min(5, target.max_logprobs)
    return [showing(each, _QUESTION).with_params(**params) for each in draw(_unlike_pictures())]
