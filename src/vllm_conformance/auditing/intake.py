"""Reads the files once, and counts what was read and what was damaged."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm_conformance.rollout_files.rollout import Damage, Found, Rollout, Unstarted

MOST_DAMAGE_LISTED = 1000
_MOST_DAMAGE_TOLD = 5
_ALWAYS_READS_SECONDS = 60
_TOKENS_AT_A_TIME = 50_000

Source = tuple[str, Iterable[Found]]
"""A file's name, and what it holds."""


@dataclass
class Intake:
    sources: Sequence[Source]
    labels: list[str | int] = field(default_factory=list)
    """Each rollout's id, or else its line number. With several files, a line number comes after the file's name."""
    files: list[dict[str, Any]] = field(default_factory=list)
    formats: set[str] = field(default_factory=set)
    damage: list[Damage] = field(default_factory=list)
    stopped_at: Rollout | None = None

    def chunks(self, budget: float | None) -> Iterator[list[Rollout]]:
        """Of a `budget` in seconds it takes at most half, or a minute."""
        chunk, tokens = list[Rollout](), 0
        deadline = None
        for rollout in self._rollouts():
            chunk.append(rollout)
            self.labels.append(self._label(rollout))
            if (tokens := tokens + len(rollout.prompt_ids) + len(rollout.token_ids)) < _TOKENS_AT_A_TIME:
                continue
            yield chunk
            chunk, tokens = [], 0
            # From here, since the models are fetched after the first chunk.
            deadline = deadline or (budget and time.monotonic() + max(budget / 2, _ALWAYS_READS_SECONDS))
            if deadline and time.monotonic() > deadline:
                self.stopped_at = rollout
                return
        if chunk:
            yield chunk

    def _rollouts(self) -> Iterator[Rollout]:
        for name, found in self.sources:
            counts: dict[str, Any] = {"name": name, "format": None, "rollouts": 0, "tokens": 0}
            counts |= {"damaged": 0, "unstarted": 0}
            self.files.append(counts)
            for each in found:
                if isinstance(each, Damage):
                    counts["damaged"] += 1
                    self.damage += [each] * (len(self.damage) < MOST_DAMAGE_LISTED)
                    continue
                if isinstance(each, Unstarted):
                    counts["unstarted"] += 1
                    continue
                counts["format"] = each.trainer or "vllm-conformance"
                self.formats.add(counts["format"])
                counts["rollouts"] += 1
                counts["tokens"] += len(each.trained)
                yield each

    def _label(self, rollout: Rollout) -> str | int:
        if rollout.id is not None:
            return rollout.id
        return rollout.line if len(self.sources) == 1 else f"{rollout.file}:{rollout.line}"

    def notes(self) -> Iterator[str]:
        if unstarted := sum(each["unstarted"] for each in self.files):
            yield f"Samples that were aborted or failed before they had a token, and so are no rollouts: {unstarted:,}."

    def problems(self) -> Iterator[str]:
        if damaged := sum(each["damaged"] for each in self.files):
            told = [
                f"{each.file}, line {each.line}: {each.problem.rstrip('.')}" for each in self.damage[:_MOST_DAMAGE_TOLD]
            ]
            listed = "which report.json lists" + f" up to the {MOST_DAMAGE_LISTED:,}th" * (damaged > MOST_DAMAGE_LISTED)
            told += [f"{damaged - len(told):,} more, {listed}"] * (damaged > len(told))
            lines = "1 line is damaged and was" if damaged == 1 else f"{damaged:,} lines are damaged and were"
            yield f"{lines} not checked: {'; '.join(told)}."
        if last := self.stopped_at:
            yield (
                f"Reading took its share of --budget by {last.file}, line {last.line}. "
                "What follows was not read, so the sample is no fair one. Give more time, or fewer files."
            )
