"""Keeps the rollouts on disk between reading and scoring."""

import pickle
import random
from array import array
from collections.abc import Iterator
from typing import IO

from vllm_conformance.rollout_files.rollout import Rollout

_LARGEST_GROUP = 4
_LONG_PROMPT = 512


def size_of(rollout: Rollout) -> int:
    return len(rollout.prompt_ids) + len(rollout.token_ids)


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        """`file` is a private one, so what is unpickled from it is only what was pickled here."""
        self._file = file
        self._offsets, self._sizes, self._group_starts = array("q"), array("q"), array("q")
        self._last_prompt: list[int] = []
        self.longest = 0

    def __len__(self) -> int:
        return len(self._offsets)

    def add(self, rollout: Rollout) -> None:
        shares = len(rollout.prompt_ids) > _LONG_PROMPT and rollout.prompt_ids == self._last_prompt
        if not shares or len(self) - self._group_starts[-1] == _LARGEST_GROUP:
            self._group_starts.append(len(self))
        self._last_prompt = rollout.prompt_ids
        self._offsets.append(self._file.tell())
        self._sizes.append(size_of(rollout))
        self.longest = max(self.longest, size_of(rollout))
        pickle.dump(rollout, self._file, pickle.HIGHEST_PROTOCOL)

    def __getitem__(self, nth: int) -> Rollout:
        self._file.seek(self._offsets[nth])
        rollout: Rollout = pickle.load(self._file)
        return rollout

    def tokens(self, nth: int) -> int:
        return self._sizes[nth]

    def shuffled(self, seed: int) -> Iterator[int]:
        """Each has the same chance to come early. Neighbours with one long prompt stay together, to share it."""
        ends = [*self._group_starts[1:], len(self)]
        for group in random.Random(seed).sample(range(len(ends)), len(ends)):
            yield from range(self._group_starts[group], ends[group])
