"""A JSON parser that refuses what Python's accepts and other clients do not."""

import gc
import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any, NoReturn

import msgspec

from vllm_conformance.wire.text import as_text

MAX_DEPTH = 64
# Wide enough for a signed or an unsigned 64-bit field.
_INTEGERS = range(-(2**63), 2**64)
_INTEGER_CHARACTERS = 20
_ESCAPED_COLON = re.compile(r"\\u003[aA]")


def loads(raw: bytes | str) -> Any:
    """Parse one JSON document, or raise a `ValueError` that names what is wrong with it."""
    return loads_each([as_text(raw)])[0]


def loads_each(texts: Sequence[str], max_depth: int = MAX_DEPTH) -> list[Any]:
    """msgspec is five times as fast, but keeps the last of duplicate keys and words its errors in its own way. So
    Python's parser gets whatever is not plainly sound."""
    with suppress(msgspec.MsgspecError, ValueError, RecursionError, OverflowError):
        documents = [*map(msgspec.json.decode, texts)]
        _check_depth(documents, max_depth)
        msgspec.msgpack.encode(documents)  # It takes the integers of `_INTEGERS`, and no others.
        # A key that was dropped takes its colon with it. Only one that was written as an escape could make up for that.
        same_colons = msgspec.json.encode(documents).count(b":") == sum(map(str.count, texts, repeat(":")))
        if same_colons and not any(map(_ESCAPED_COLON.search, texts)):
            return documents
    return [_loads_carefully(text, max_depth) for text in texts]


def _loads_carefully(text: str, max_depth: int) -> Any:
    try:
        text.encode()
        document = _CAREFUL.decode(text)
    except UnicodeEncodeError as error:
        raise ValueError(f"invalid UTF-8 at byte {len(text[: error.start].encode())}") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"invalid JSON at character {error.pos}: {error.msg}") from None
    except RecursionError:
        raise _too_deep() from None
    _check_depth([document], max_depth)
    return document


def _constant(literal: str) -> NoReturn:
    raise ValueError(f"{literal} is not a JSON number")


def _float(literal: str) -> float:
    value = float(literal)
    if not math.isfinite(value):
        raise ValueError(f"the number {_clip(literal)} overflows a 64-bit float")
    return value


def _integer(literal: str) -> int:
    if len(literal) > _INTEGER_CHARACTERS or (value := int(literal)) not in _INTEGERS:
        raise ValueError(f"the integer {_clip(literal)} does not fit in 64 bits")
    return value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"duplicate key {json.dumps(_clip(key))}")
    return members


def _check_depth(level: list[Any], max_depth: int) -> None:
    # A fixed limit, because what just fits the parser's stack would overflow that of later code.
    for _ in range(max_depth):
        if not (level := gc.get_referents(*level)):  # The members of all the lists and objects, with no loop.
            return
    if not {dict, list}.isdisjoint(map(type, level)):
        raise _too_deep()


def _too_deep() -> ValueError:
    return ValueError(f"nesting is too deep: more than {MAX_DEPTH} levels")


def _clip(text: str) -> str:
    return text if len(text) <= 40 else f"{text[:37]}..."


_CAREFUL = json.JSONDecoder(parse_constant=_constant, parse_float=_float, parse_int=_integer, object_pairs_hook=_object)
