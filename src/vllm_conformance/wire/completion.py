"""What a server answered, in one form for every route and release."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, Self

import msgspec
import numpy as np

from vllm_conformance.wire.connection import describe, json_object
from vllm_conformance.wire.exchange import Exchange
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.schemas import SchemaProblem
from vllm_conformance.wire.stream import Stream
from vllm_conformance.wire.table import Flags, Scores, Table, or_none

MASKED = -9999.0
"""What vLLM writes for minus infinity, and for a logprob that it does not have."""


class Score(msgspec.Struct, frozen=True, gc=False):  # A frozen dataclass takes ten times as long to make.
    """One token's logprob."""

    token_id: int | None
    """`None` when the label is not a token id."""
    logprob: float
    rank: int | None = None


class Position(msgspec.Struct, frozen=True, gc=False):
    """The score of the token at one position, and the alternatives listed with it, in wire order."""

    own: Score
    alternatives: tuple[Score, ...]

    @property
    def best_first(self) -> list[float]:
        """The alternatives' logprobs, highest first."""
        return sorted([score.logprob for score in self.alternatives], reverse=True)

    @property
    def by_token(self) -> dict[int, float] | None:
        """The alternatives by id, or `None` when their labels cannot be right."""
        scores = {score.token_id: score.logprob for score in self.alternatives if score.token_id is not None}
        return scores if len(scores) == len(self.alternatives) else None


def table_of(positions: list[Position]) -> Table:
    def columns(scores: list[Score]) -> Scores:
        ids, ranks = [each.token_id for each in scores], [each.rank for each in scores]
        return Scores.of(ids, [each.logprob for each in scores], ranks)

    own, listed = [each.own for each in positions], [other for each in positions for other in each.alternatives]
    return Table.of(columns(own), columns(listed), [len(each.alternatives) for each in positions])


def positions_in(table: Table) -> list[Position]:
    def scores(columns: Scores) -> Iterator[Score]:
        return map(Score, or_none(columns.token_ids), columns.logprobs.tolist(), or_none(columns.ranks))

    listed = scores(table.listed)
    return [*map(Position, scores(table.own), [tuple(islice(listed, count)) for count in table.counts.tolist()])]


_POSITIONS_AT_A_TIME = 1024
_NO_POSITIONS = table_of([])


@dataclass(frozen=True)
class Completion:
    """One choice of one reply."""

    exchange: Exchange
    request: Request
    index: int
    prompt_ids: list[int]
    token_ids: list[int]
    finish_reason: str
    stop_reason: int | str | None
    logprobs: list[Position] | None
    """As they came; `None` if none did."""
    text: str | None
    """`None` on generate."""
    routed_experts: Any = None
    """As it came: a `.npy` file in base64."""

    @property
    def params(self) -> dict[str, Any]:
        """The request's sampling parameters."""
        return self.request.params

    @classmethod
    def with_columns(cls, columns: Table | None, **fields: Any) -> Self:
        """One whose `logprobs` are made when they are first read, since they take seven times the memory."""
        completion = cls(logprobs=None, **fields)
        if columns is not None:
            del vars(completion)["logprobs"]
            vars(completion)["columns"] = columns
        return completion

    @cached_property
    def columns(self) -> Table | None:
        """`logprobs` as arrays."""
        return None if self.logprobs is None else table_of(self.logprobs)

    @cached_property
    def labels_match(self) -> bool:
        return self.columns is not None and self.columns.own.token_ids.tolist() == self.token_ids

    @cached_property
    def table(self) -> Table:
        """`positions` as arrays."""
        if self.columns and self.labels_match and self.columns.own.logprobs.min() > MASKED:
            return self.columns
        return _NO_POSITIONS

    @cached_property
    def positions(self) -> list[Position]:
        """The logprobs, or none if they are missing, misaligned or filler: one clause each reports those."""
        return self.logprobs or [] if self.table else []

    def listing(self, alternatives: int, among: Flags | bool = True) -> Iterator[tuple[int, Position]]:
        """The `positions` that have at least so many alternatives, each after its index. It keeps none of them."""
        rows = np.flatnonzero((self.table.counts >= alternatives) & among)
        for first in range(0, len(rows), _POSITIONS_AT_A_TIME):
            some = rows[first : first + _POSITIONS_AT_A_TIME]
            yield from zip(some.tolist(), positions_in(self.table[some]), strict=True)


# A field's default cannot be a property, so this one is attached afterwards. A value that was given hides it.
_logprobs = cached_property(lambda completion: positions_in(completion.columns))
_logprobs.__set_name__(Completion, "logprobs")
Completion.logprobs = _logprobs  # type: ignore[assignment]


@dataclass(frozen=True)
class Usage:
    """The token counts that a reply states."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int

    def __str__(self) -> str:
        return f"{self.prompt_tokens} prompt, {self.completion_tokens} completion and {self.total_tokens} total tokens"


@dataclass(frozen=True)
class Reply:
    """The answer to one request, in one form for every route and release. Only a `readable` one has choices."""

    exchange: Exchange
    request: Request
    problem: SchemaProblem | None = None
    indexes: list[int] = field(default_factory=list)
    completions: list[Completion] = field(default_factory=list)
    """The choices that carry token ids."""
    usage: Usage | None = None
    cached_tokens: int | None = None
    echoed_prompt: list[int] | None = None
    prompt_logprobs: list[tuple[Score, ...] | None] | None = None
    unknown_fields: frozenset[str] = frozenset()
    stream: Stream | None = None
    """If it was streamed. The fields above then hold its chunks, joined."""
    abridged: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    """Of a long body: `document` with each list cut to two items, which spares parsing it again for its shape."""

    @cached_property
    def document(self) -> dict[str, Any]:
        """The body as it came, for what the fields above leave out. Empty unless it is a JSON object."""
        return json_object(self.exchange.response)

    @property
    def answer(self) -> str:
        """The status and, of an error, its gist."""
        return describe(self.exchange.status, self.exchange.response)

    @property
    def readable(self) -> bool:
        """Whether it is an HTTP 200 that fits its schema."""
        return self.exchange.status == 200 and self.problem is None

    @property
    def prompt_ids(self) -> list[int]:
        return self.request.prompt or self.echoed_prompt or []

    @property
    def only(self) -> Completion | None:
        """The completion of a request for one choice, if it came."""
        return self.completions[0] if len(self.completions) == 1 else None

    @property
    def prompt_positions(self) -> list[Position]:
        """Scores of prompt tokens 1 and up, or none if they are misaligned."""
        positions = []
        if self.prompt_logprobs is None or len(self.prompt_logprobs) != len(self.prompt_ids):
            return []
        for token_id, scores in zip(self.prompt_ids[1:], self.prompt_logprobs[1:], strict=True):
            for score in scores or ():
                if score.token_id == token_id:
                    positions.append(Position(score, scores or ()))
                    break
            else:
                return []
        return positions

    @cached_property
    def prompt_table(self) -> Table:
        """`prompt_positions` as arrays."""
        return table_of(self.prompt_positions)


def completions_of(replies: Iterable[Reply]) -> list[Completion]:
    return [completion for reply in replies for completion in reply.completions]
