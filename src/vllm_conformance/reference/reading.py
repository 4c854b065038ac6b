"""Reads the jobs' scores off the decoder's output, with full-vocabulary logits for only a few rows at a time."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vllm_conformance.checks.rows import Rows
from vllm_conformance.reference.jobs import DRAW_FIGURES, Job, Scores
from vllm_conformance.reference.sampler import Sampler
from vllm_conformance.reference.spectrum import Settings, Spectrum
from vllm_conformance.reference.tail import place_draws, spectrum_of
from vllm_conformance.wire.completion import MASKED

LOGIT_ROWS = 512
_MOST_LOGITS = 2**24

Indexes = NDArray[np.int64]


class Reader:
    """For one batch. It numbers the rows of all its jobs through: first those of `ids`, then those of `drawn`."""

    def __init__(self, model: Any, jobs: Sequence[Job], places: Sequence[int], values_only: bool = False) -> None:
        """`places` are the jobs' sequences in the batch."""
        self._model, self._values_only = model, values_only
        self._ids = Rows.joined([Rows.of(job.ids, int) for job in jobs])
        draws = [np.array(() if values_only else job.drawn, np.int64).reshape(-1, 2) for job in jobs]
        self._counts = np.array([[len(job.ids) for job in jobs], list(map(len, draws))])
        offsets, self._drawn = np.concatenate(draws).T
        offsets = np.concatenate([*(job.offsets for job in jobs), offsets])
        self._job = np.tile(np.arange(len(jobs)), 2).repeat(self._counts.ravel())
        self._place = np.array(places)[self._job]
        self._position = np.array([job.first_row for job in jobs])[self._job] + offsets
        self._order = np.lexsort((self._place, self._position))
        self._temperature = np.array([job.temperature for job in jobs], np.float32)[self._job]
        self._mode = np.array([2 * (job.sampler is not None) + job.logits for job in jobs])[self._job]
        self._samplers = {index: Sampler(job) for index, job in enumerate(jobs) if job.is_edited}
        self._filtered = {index: job for index, job in enumerate(jobs) if job.applies_filters}
        self._first_rows = np.concatenate([[0], self._counts[0].cumsum()])
        self._surveyed = [np.array(() if values_only else job.surveyed, np.int64) for job in jobs]
        self._is_surveyed = np.zeros(len(self._ids), bool)
        for first, indexes in zip(self._first_rows, self._surveyed, strict=False):
            self._is_surveyed[first + indexes] = True
        self._spectra: list[tuple[Indexes, Spectrum]] = []

        self._values = np.empty(len(self._ids.flat))
        self._best, self._untempered, self._tempered = np.empty((3, len(self._ids)))
        self._placed = np.empty((len(self._drawn), DRAW_FIGURES), np.float32)

    def read(self, decoded: Any, start: int = 0) -> None:
        """`decoded` begins at position `start`. Chunks must come in order."""
        hidden = decoded.last_hidden_state
        first, end = self._position[self._order].searchsorted([start, start + hidden.shape[1]])
        width = max(min(LOGIT_ROWS, _MOST_LOGITS // self._model.config.get_text_config().vocab_size), 1)
        for block in range(first, end, width):
            rows = self._order[block : min(block + width, end)]
            # Jobs that share a context share its logits.
            cells, at = np.unique((self._position[rows] - start) * len(hidden) + self._place[rows], return_inverse=True)
            logits = _logits(self._model, decoded, hidden[cells % len(hidden), cells // len(hidden)])
            if (listed := rows < len(self._ids)).any():
                self._read_listed(rows[listed], logits, at[listed])
            if len(drawn := rows[~listed]):
                draws = drawn - len(self._ids)
                tempered = self._temper(_copy(logits, at[~listed]), drawn)
                self._placed[draws] = place_draws(tempered, self._drawn[draws]).cpu().numpy()

    def scores(self) -> list[Scores]:
        values = self._ids.holding(self._values.clip(min=MASKED))
        details = [] if self._values_only else [self._best.clip(min=MASKED), self._untempered, self._tempered]
        best, untempered, tempered = [each.tolist() for each in details] or [[], [], []]
        listed, drawn = ([slice(*each) for each in pairwise([0, *ends])] for ends in self._counts.cumsum(1).tolist())
        return [
            Scores(values[rows], best[rows], untempered[rows], tempered[rows], drawn=self._placed[draws], spectrum=its)
            for rows, draws, its in zip(listed, drawn, self._spectra_by_job(), strict=True)
        ]

    def _spectra_by_job(self) -> list[Spectrum | None]:
        if not self._spectra:
            return [None] * len(self._surveyed)
        rows, parts = zip(*self._spectra, strict=True)
        whole = Spectrum.joined(parts)[np.concatenate(rows).argsort()]
        bounds = pairwise(np.cumsum([0, *map(len, self._surveyed)]))
        return [whole[first:end] if first < end else None for first, end in bounds]

    def _read_listed(self, rows: Indexes, logits: Tensor, at: Indexes) -> None:
        """`at` are the rows' places in the logits."""
        logprobs = logits.log_softmax(1)
        for mode in np.unique(self._mode[rows]):
            (is_processed, as_logits), these = divmod(mode, 2), self._mode[rows] == mode
            if is_processed:
                scores = self._processed(_copy(logits, at[these]), rows[these])
                self._take(rows[these], scores if as_logits else scores.log_softmax(1), np.arange(len(scores)))
                self._rescale_by_filters(rows[these], scores)
            else:
                self._take(rows[these], logits if as_logits else logprobs, at[these])
        if self._values_only:
            return
        came = self._ids.flat[self._ids.bounds[rows]]
        self._untempered[rows] = self._tempered[rows] = logprobs[at, came].cpu().numpy()
        if (wanted := self._is_surveyed[rows]).any():
            self._spectra.append((rows[wanted], spectrum_of(_copy(logits, at[wanted]), came[wanted])))
        if (warm := self._temperature[rows] != 1).any():
            tempered = self._temper(_copy(logits, at[warm]), rows[warm]).log_softmax(1)
            self._tempered[rows[warm]] = tempered[np.arange(len(tempered)), came[warm]].cpu().numpy()

    def _take(self, rows: Indexes, scores: Tensor, at: Indexes) -> None:
        entries = self._ids.entries(rows)
        self._values[entries] = scores[at.repeat(self._ids.lengths[rows]), self._ids.flat[entries]].cpu().numpy()
        if not self._values_only:
            self._best[rows] = scores.amax(1).cpu().numpy()[at]

    def _rescale_by_filters(self, rows: Indexes, tempered: Tensor) -> None:
        for index in self._filtered.keys() & set(self._job[rows].tolist()):
            job, own = self._filtered[index], np.flatnonzero(self._job[rows] == index)
            entries = self._ids.bounds[rows[own]]
            served = Rows.of(job.served).firsts[rows[own] - self._first_rows[index]]
            filters = Settings.of(job.sampler or {})._replace(temperature=1.0)
            spectrum = spectrum_of(_copy(tempered, own), self._ids.flat[entries])
            self._values[entries] = spectrum.logprobs_near(served, filters)

    def _processed(self, logits: Tensor, rows: Indexes) -> Tensor:
        for job in self._samplers.keys() & set(self._job[rows].tolist()):
            own = np.flatnonzero(self._job[rows] == job)
            logits[own] = self._samplers[job].edit(logits[own])
        return self._temper(logits, rows)

    def _temper(self, logits: Tensor, rows: Indexes) -> Tensor:
        """In place."""
        return logits.div_(torch.from_numpy(self._temperature[rows, None]).to(logits.device))


def _copy(logits: Tensor, rows: Indexes) -> Tensor:
    return logits.index_select(0, torch.from_numpy(rows).to(logits.device))


def _logits(model: Any, decoded: Any, hidden: Tensor) -> Tensor:
    """Runs the model's own head on these states, since some models scale or cap what their `lm_head` gives."""
    with patch.object(model.base_model, "forward", lambda *_, **__: type(decoded)(last_hidden_state=hidden[None])):
        logits: Tensor = model(input_ids=torch.zeros((1, 1), dtype=torch.long, device=hidden.device)).logits
    return logits[0].float()
