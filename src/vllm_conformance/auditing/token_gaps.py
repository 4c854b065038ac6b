"""Keeps each token's gap on disk, since which rollouts are worth showing is known only at the end."""

import pickle
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, Self

import numpy as np

from vllm_conformance.auditing.inspection import Audited
from vllm_conformance.auditing.logprobs import sides_with_the_engine
from vllm_conformance.checks.track import Floats, Integers, Track
from vllm_conformance.reference.figures import LARGEST_GAP
from vllm_conformance.reference.scored import Scored


@dataclass(frozen=True)
class TokenGaps:
    """Of one rollout. A gap is the saved logprob minus the reference's, and NaN where it is not known."""

    nth: int
    positions: Integers
    engine: Floats
    trainer: Floats
    healthy: Floats
    """What rounding and noise explain."""
    change: int | None
    """The position at which its fault begins or ends, if it does."""

    @classmethod
    def of(cls, member: Audited) -> Self:
        sides = member.engine, _of_the_trainer(member)
        engine, trainer = (each.of_tokens().track if each else Track.of([], 0) for each in sides)
        positions = np.union1d(engine.positions, trainer.positions)
        columns = np.full((3, len(positions)), np.nan)
        sources = (engine, engine.signed), (trainer, trainer.signed), (engine, engine.explained)
        for column, (track, values) in zip(columns, sources, strict=True):
            column[positions.searchsorted(track.positions)] = values.clip(-LARGEST_GAP, LARGEST_GAP)
        change = member.blame.explanation.position if member.blame else None
        return cls(member.nth, positions, columns[0], columns[1], columns[2], change)


def _of_the_trainer(member: Audited) -> Scored | None:
    """A trainer that replays the engine's filters is right to, so it is set against the filtered reference."""
    engine, trainer = member.engine, member.trainer
    if engine and trainer and engine.job.applies_filters and not member.blame and sides_with_the_engine(member):
        return replace(engine, job=replace(engine.job, served=trainer.job.served))
    return trainer


def mean_size(gaps: Floats) -> float:
    """NaN if none is known."""
    known = gaps[~np.isnan(gaps)]
    return float(np.abs(known).mean()) if len(known) else np.nan


class GapFile:
    def __init__(self, file: IO[bytes], rollouts: int) -> None:
        """`file` is a private one, so what is unpickled from it is only what was pickled here."""
        self._file, self._offsets = file, array("q", [-1]) * rollouts

    def add(self, gaps: TokenGaps) -> None:
        self._offsets[gaps.nth] = self._file.tell()
        pickle.dump(gaps, self._file, pickle.HIGHEST_PROTOCOL)

    def get(self, nth: int) -> TokenGaps | None:
        if self._offsets[nth] < 0:
            return None
        self._file.seek(self._offsets[nth])
        gaps: TokenGaps = pickle.load(self._file)
        return gaps

    def __iter__(self) -> Iterator[TokenGaps]:
        return filter(None, map(self.get, range(len(self._offsets))))
