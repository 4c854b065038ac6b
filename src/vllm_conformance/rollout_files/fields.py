"""What the formats share: the types of their fields, and the checks that make a `Rollout` sound."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from vllm_conformance.rollout_files.rollout import Damage, Found, Rollout, Unstarted
from vllm_conformance.wire.npy import encode_array
from vllm_conformance.wire.table import Flags, Floats

MOST_TOKENS = 2**20
_MOST_EXPERT_IDS = 2**28

Ids = list[Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]]
Logprobs = list[float | None]
Mask = list[bool | float]
Label = Annotated[str, msgspec.Meta(max_length=1000)] | Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]

Fields = TypeVar("Fields", bound=msgspec.Struct)


class UnreadableError(Exception):
    """Says what is wrong with one line or sample, with neither capital nor full stop."""


class Place(NamedTuple):
    file: str
    line: int


def or_damage(read: Callable[[Any, Place], Iterable[Rollout]], record: Any, place: Place) -> Iterator[Found]:
    try:
        rollouts = iter(read(record, place))
        yield next(rollouts, Unstarted(place.line))
        yield from rollouts
    except UnreadableError as error:
        yield Damage(*place, printable(str(error)))


def printable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no output could encode."""
    return text.encode(errors="backslashreplace").decode()


def fields_of(record: Any, kind: type[Fields]) -> Fields:
    try:
        return msgspec.convert(record, kind)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).replace("`", "").partition(" - at $.")
        if missing := cause.partition("missing required field ")[2]:
            raise UnreadableError(f"{path or 'it'} has no {missing}") from error
        raise UnreadableError(f"{path or 'it'} is not valid: {cause[:1].lower()}{cause[1:]}") from error
    except UnicodeEncodeError as error:
        raise UnreadableError("a key is not valid Unicode") from error


def fields_in_memory(record: Any, kind: type[Fields]) -> Fields:
    """Arrays, tensors and their scalars count as lists and numbers. Fields of any type, such as routing, stay whole."""
    if not isinstance(record, Mapping):
        raise UnreadableError(f"it is a {type(record).__name__}, and not a dict")
    plain = {}
    for name in filter(record.__contains__, kind.__struct_fields__):
        try:
            stays = kind.__annotations__[name] is Any
            plain[name] = record[name] if stays else msgspec.to_builtins(record[name], enc_hook=_as_list)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UnreadableError(f"{name} is not valid: {error}") from error
    return fields_of(plain, kind)


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist") or isinstance(value, np.longdouble):  # which would come back as it is
        raise TypeError(f"it holds a {type(value).__name__}")
    _require_at_most(MOST_TOKENS, value)
    return value.tolist()


def _require_at_most(most: int, array: Any) -> None:
    """A tensor of a few bytes can repeat them to any shape."""
    if (size := math.prod(max(side, 1) for side in getattr(array, "shape", ()))) > most:
        raise ValueError(f"it holds {size:,} numbers, and the limit is {most:,}")


def require_one_each(tokens: int, **columns: Sized | None) -> None:
    for name, column in columns.items():
        if column is not None and len(column) != tokens:
            raise UnreadableError(f"{name} has {len(column):,} values for {tokens:,} tokens")


def floats(values: Sequence[float | None] | Floats) -> Floats:
    """A null becomes NaN."""
    return np.array(values, np.float64)


def flags(values: Mask, name: str) -> Flags:
    numbers = floats(values)
    if (odd := (numbers != 0) & (numbers != 1)).any():
        raise UnreadableError(f"{name}[{odd.argmax()}] is {numbers[odd.argmax()]:g}, and must be 0 or 1")
    return numbers.astype(bool)


def encoded_routing(value: Any, name: str) -> str | None:
    """Whether its shape and its ids fit the model is left to the routing rules."""
    if value is None or isinstance(value, str):
        return value and printable(value)
    try:
        _require_at_most(_MOST_EXPERT_IDS, value)
        array = np.asarray(value.cpu() if hasattr(value, "cpu") else value)
        if not array.ndim or (array.size and array.dtype.kind not in "iu"):
            raise TypeError("it is no list of integers")
    except (TypeError, ValueError, RuntimeError) as error:
        cause = "its rows differ in size" if "inhomogeneous" in str(error) else error
        raise UnreadableError(f"{name} is neither base64 nor an array of expert ids: {cause}") from error
    if not array.size:
        return None
    return encode_array(array.astype(np.min_scalar_type(array.max())) if array.min() >= 0 else array)


def sound_rollout(
    place: Place,
    prompt_ids: list[int],
    token_ids: list[int],
    logprobs: Sequence[float | None] | Floats,
    mask: Flags | None,
    trainer_logprobs: Sequence[float | None] | Floats | None = None,
    id: str | int | None = None,
    **rest: Any,
) -> Rollout:
    """The engine's logprobs pass as they are: a wrong count or a NaN is a finding about the engine, not damage."""
    if not prompt_ids:
        raise UnreadableError("its prompt is empty")
    if (size := len(prompt_ids) + max(len(token_ids), len(logprobs))) > MOST_TOKENS:
        raise UnreadableError(f"it has {size:,} tokens, and the limit is {MOST_TOKENS:,}")
    require_one_each(len(token_ids), loss_mask=mask, trainer_logprobs=trainer_logprobs)
    return Rollout(
        *place,
        prompt_ids,
        token_ids,
        floats(logprobs),
        id=printable(id) or None if isinstance(id, str) else id,
        loss_mask=None if mask is None or mask.all() else mask,
        trainer_logprobs=None if trainer_logprobs is None else floats(trainer_logprobs),
        **rest,
    )


def first_trained(mask: Flags) -> int:
    """Where the prompt ends in a format that saves one sequence, with one mask over all of it."""
    return int(mask.argmax()) if mask.any() else len(mask)
