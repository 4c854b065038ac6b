"""The one place where a reply's bytes become text."""


def as_text(body: bytes | bytearray | str) -> str:
    """Bytes that are not UTF-8 are kept as lone surrogates, so the recording is exact and a parser can refuse them."""
    return body if isinstance(body, str) else body.decode("utf-8", "surrogateescape")


def as_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
