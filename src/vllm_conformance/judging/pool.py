"""Picks the exchanges that a pooled rule reads, since a long run has too many."""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from vllm_conformance.wire.exchange import Exchange, read_numbered, read_requests

_BYTES_A_SENDER = 2**25
_BYTES_AN_EXCHANGE = 2**15
"""A sender may have the one or the other, so short replies are never thinned for their size."""


@dataclass(frozen=True)
class Pool:
    folder: Path
    taken: frozenset[int]
    """Their numbers in the recording."""
    wanted: int

    @classmethod
    def of(cls, folder: Path, most: int, wants: Callable[[Exchange], bool]) -> Self:
        """Each nth of a sender's exchanges, so that whether one is taken does not depend on its own reply."""
        numbers: dict[str, array[int]] = defaultdict(lambda: array("q"))
        sizes = Counter[str]()
        for number, (exchange, size) in enumerate(read_requests(folder)):
            if wants(exchange):
                numbers[exchange.sender].append(number)
                sizes[exchange.sender] += size
        wanted, taken = sum(map(len, numbers.values())), set[int]()
        for sender, its in numbers.items():
            room = max(_BYTES_A_SENDER, _BYTES_AN_EXCHANGE * len(its))
            taken.update(its[:: math.ceil(max(wanted / most, sizes[sender] / room))])
        return cls(folder, frozenset(taken), wanted)

    def __iter__(self) -> Iterator[Exchange]:
        return read_numbered(self.folder, self.taken) if self.taken else iter(())

    @property
    def note(self) -> str | None:
        if len(self.taken) == self.wanted:
            return None
        return f"It judged an even sample: {len(self.taken):,} of the {self.wanted:,} replies that it could use."
