"""Gathers what the page and the terminal show of an audit. Its size does not grow with the files."""

from collections.abc import Sequence
from itertools import chain, islice, zip_longest
from typing import IO, Any

import numpy as np

from vllm_conformance.auditing.excerpts import excerpt, numbers, with_text
from vllm_conformance.auditing.inspection import Batch
from vllm_conformance.auditing.metrics import Metrics
from vllm_conformance.auditing.spool import Spool
from vllm_conformance.auditing.token_gaps import GapFile, TokenGaps, mean_size
from vllm_conformance.checks.track import Floats, Mask
from vllm_conformance.contract.target import Target
from vllm_conformance.reference.figures import ByPosition, worth_plotting
from vllm_conformance.results.report import Finding
from vllm_conformance.servers.hub import start_resident_worker

MOST_SHOWN, _FEWEST_SHOWN = 8, 3


class Figures:
    def __init__(self, target: Target, spool: Spool, labels: Sequence[str | int], scratch: IO[bytes]) -> None:
        """`spool` has all the rollouts by now."""
        self._target, self._spool, self._labels = target, spool, labels
        self._gaps, self._metrics = GapFile(scratch, len(spool)), Metrics()
        self._rounded_tokens, self._rounding, self._limit = 0, 0.0, 0.0
        start_resident_worker()  # It will decode the tokens.

    def see(self, batch: Batch) -> None:
        """After the clauses have."""
        self._metrics.see(batch.members)
        compared = [each for each in batch.members if each.is_compared]
        for member in compared:
            self._gaps.add(TokenGaps.of(member))
        sizes = np.concatenate([np.empty(0), *(each.engine.rounding_sizes for each in compared if each.engine)])
        self._rounded_tokens += len(sizes)
        self._rounding += float(sizes.sum())
        self._limit += batch.tolerance.fitted(sizes).mean * len(sizes)

    def conclude(self, findings: Sequence[Finding]) -> dict[str, Any]:
        """They go into the report's `audit`. A finding's `seen_in` holds the `nth` of each rollout, as text."""
        count = len(self._spool)
        blamed = np.full(count, -1)
        for index, finding in reversed(list(enumerate(findings))):
            blamed[list(map(int, finding.seen_in))] = index
        series = {name: ByPosition(self._spool.longest) for name in ("engine", "trainer", "healthy", "at_fault")}
        means = np.full((count, 2), np.nan)
        for each in self._gaps:
            means[each.nth] = mean_size(each.engine), mean_size(each.trainer)
            columns = {"engine": each.engine, "trainer": each.trainer, "healthy": each.healthy}
            if (index := blamed[each.nth]) >= 0:
                columns["at_fault"] = each.trainer if findings[index].cause == "trainer" else each.engine
            for name, column in columns.items():
                series[name].add(each.positions, column)
        shown = [
            {"rollout": self._labels[nth]}
            | excerpt(self._spool[nth], self._gaps.get(nth), findings[blamed[nth]] if blamed[nth] >= 0 else None)
            for nth in _worst(findings, means)
        ]
        return {
            "gap": self._overall(series),
            "gap_by_position": {name: each.bins() for name, each in series.items()},
            "gap_by_rollout": _by_rollout(means, blamed >= 0),
            "metrics": self._metrics.conclude(),
            "worst": with_text(shown, self._target),
        }

    def _overall(self, series: dict[str, ByPosition]) -> dict[str, Any]:
        means, tokens = {name: series[name].mean for name in ("engine", "trainer", "healthy")}, self._rounded_tokens
        largest = max(means["engine"] or 0.0, means["trainer"] or 0.0)
        rounding = round(self._rounding / tokens, 6) if tokens else None
        return means | {"rounding": rounding, "above_rounding": largest * tokens > self._limit}


def _sizes(means: Floats) -> Floats:
    return np.asarray(np.fmax(means[:, 0], means[:, 1]))


def _worst(findings: Sequence[Finding], means: Floats) -> list[int]:
    """The findings take turns, so that a rare fault is shown beside a common one. Others fill up a short list."""
    turns = zip_longest(*(each.seen_in[:MOST_SHOWN] for each in findings))
    at_fault = list(dict.fromkeys(int(nth) for nth in chain.from_iterable(turns) if nth is not None))[:MOST_SHOWN]
    sizes = _sizes(means)
    others = (int(nth) for nth in np.argsort(-sizes, kind="stable") if nth not in at_fault and not np.isnan(sizes[nth]))
    return [*at_fault, *islice(others, max(_FEWEST_SHOWN - len(at_fault), 0))]


def _by_rollout(means: Floats, at_fault: Mask) -> list[dict[str, Any]]:
    sizes, kept = _sizes(means), []
    for among in (at_fault, ~at_fault):
        members = np.flatnonzero(among & ~np.isnan(sizes))
        kept += members[worth_plotting(sizes[members])].tolist()
    return [
        {"number": nth + 1, "at_fault": bool(at_fault[nth])}
        | dict(zip(("engine", "trainer"), numbers(means[nth]), strict=True))
        for nth in sorted(kept)
    ]
