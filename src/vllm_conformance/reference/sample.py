"""Picks what the reference scores of a recording that may be too long for it, in one reading."""

import heapq
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from vllm_conformance.reference.left_out import LeftOut, Source, is_own, scored_length
from vllm_conformance.wire.completion import Completion, Reply

MOST_SCORED_REPLIES = 4_000
MOST_ROLLOUT_TOKENS = 5_000_000
"""Several deep runs. Only a night gets there, and these two keep its end within time and memory."""
LONGEST_KEPT = 32


@dataclass(order=True)
class _Entry:
    rank: float
    nth: int
    weight: int = field(compare=False)
    sources: list[Source] = field(compare=False)


class _Best:
    """Keeps the entries of the highest rank, up to a total weight."""

    def __init__(self, room: int) -> None:
        self.entries: list[_Entry] = []
        self._room = room

    def add(self, entry: _Entry) -> Iterator[_Entry]:
        """Yields those that make way."""
        heapq.heappush(self.entries, entry)
        self._room -= entry.weight
        while self._room < 0:
            dropped = heapq.heappop(self.entries)
            self._room += dropped.weight
            yield dropped


def sources_of(reply: Reply) -> list[Source]:
    asked = reply.prompt_logprobs is not None or reply.request.params.get("prompt_logprobs") is not None
    return [*[reply] * (asked and reply.readable), *(each for each in reply.completions if each.token_ids)]


def asks_for_logprobs(source: Source) -> bool:
    names = ("logprobs", "logprob_token_ids")
    return isinstance(source, Reply) or any(source.params.get(name) is not None for name in names)


def sample(replies: Iterable[Reply], left_out: LeftOut) -> list[Source]:
    """In their order: the user's own lines, the longest sequences, the rollouts, and a random sample of the rest."""
    own: list[_Entry] = []
    longest, rollouts, others = _Best(LONGEST_KEPT), _Best(MOST_ROLLOUT_TOKENS), _Best(MOST_SCORED_REPLIES)
    chance = random.Random(0)
    for nth, reply in enumerate(replies):
        if reply.problem or (reply.indexes and not reply.completions):
            tokens = reply.usage.completion_tokens if reply.usage else 0
            left_out.add("private" if reply.exchange.purpose == "private" else "unreadable", reply, tokens)
        if not (sources := sources_of(reply)):
            continue
        if reply.exchange.purpose == "private":
            for source in sources:
                left_out.add("private", source)
        elif is_own(reply):
            own.append(_Entry(0, nth, 0, sources))
        else:
            for entry in longest.add(_Entry(max(map(_reach, sources)), nth, 1, sources)):
                is_rollout = entry.sources[0].exchange.sender.startswith("rollout.")
                entry.rank, entry.weight = chance.random(), sum(map(scored_length, entry.sources)) if is_rollout else 1
                for source in (
                    each for dropped in (rollouts if is_rollout else others).add(entry) for each in dropped.sources
                ):
                    left_out.add("sample" if asks_for_logprobs(source) else "no_logprobs", source)
    kept = sorted([*own, *longest.entries, *rollouts.entries, *others.entries], key=lambda entry: entry.nth)
    return [source for entry in kept for source in entry.sources]


def _reach(source: Source) -> int:
    """How far into the context it has logprobs."""
    return asks_for_logprobs(source) * (len(source.prompt_ids) + isinstance(source, Completion) * scored_length(source))
