"""A JSON parser that refuses what Python's accepts and other clients do not."""

import json
import math
from collections import Counter
from itertools import chain
from typing import Any, NoReturn

from vllm_conformance.wire.text import as_text

MAX_DEPTH = 64
# Wide enough for a signed or an unsigned 64-bit field.
_INTEGERS = range(-(2**63), 2**64)
_INTEGER_CHARACTERS = 20
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789E", b"000000000e")


def loads(raw: bytes | str) -> Any:
    """Parse one JSON document, or raise a `ValueError` that names what is wrong with it."""
    text = as_text(raw)
    try:
        document = (_CAREFUL if _may_overflow(text.encode()) else _FAST).decode(text)
    except UnicodeEncodeError as error:
        raise ValueError(f"invalid UTF-8 at byte {len(text[: error.start].encode())}") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"invalid JSON at character {error.pos}: {error.msg}") from None
    except RecursionError:
        raise _too_deep() from None
    _check_depth(document)
    return document


def _may_overflow(body: bytes) -> bool:
    """Only a number with 19 digits before its point, or 3 in its exponent, can. Few bodies hold anything like it."""
    outline = body.translate(_DIGITS_AS_ZEROS).replace(b"." + b"0" * 16, b".")
    return b"0" * 19 in outline or b"0e000" in outline or b"e+000" in outline or b".e000" in outline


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


def _check_depth(document: Any) -> None:
    # A fixed limit, because what just fits the parser's stack would overflow that of later code.
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        containers = [value for value in level if type(value) in (dict, list)]
        if not containers:
            return
        level = list(chain.from_iterable([value.values() if type(value) is dict else value for value in containers]))
    raise _too_deep()


def _too_deep() -> ValueError:
    return ValueError(f"nesting is too deep: more than {MAX_DEPTH} levels")


def _clip(text: str) -> str:
    return text if len(text) <= 40 else f"{text[:37]}..."


_FAST = json.JSONDecoder(parse_constant=_constant, object_pairs_hook=_object)
_CAREFUL = json.JSONDecoder(parse_constant=_constant, parse_float=_float, parse_int=_integer, object_pairs_hook=_object)
