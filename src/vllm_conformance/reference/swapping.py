"""Scores each job under its checkpoint and adapter, with one model in memory at a time."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from vllm_conformance.contract.origin import Origin
from vllm_conformance.errors import ConformanceError
from vllm_conformance.reference.adapter import adapted
from vllm_conformance.reference.jobs import Job, Orders, Scores, why_it_failed
from vllm_conformance.reference.model import cache_bytes_per_token, longest_that_fits
from vllm_conformance.reference.passes import score_jobs
from vllm_conformance.reference.rounding import is_estimated
from vllm_conformance.servers.derived import ADAPTER_RANK, derive_adapter, derive_checkpoint

_ByAdapter = dict[Origin | None, list[int]]


def score_under_policies(
    load: Callable[[Orders], Any], orders: Orders, jobs: list[Job]
) -> tuple[dict[str, Any], list[Scores]]:
    """A checkpoint or an adapter that cannot be loaded spoils only its own jobs."""
    model = load(orders)
    summary = _described(model, jobs, orders.precision)
    jobs = [job.up_to(summary["fits"]) for job in jobs]
    wanted: dict[Origin | None, _ByAdapter] = defaultdict(lambda: defaultdict(list), {None: defaultdict(list)})
    for index, job in enumerate(jobs):
        wanted[job.weights][job.adapter].append(index)
    source, scores = Path(orders.location), dict[int, Scores]()

    def score(indexes: list[int]) -> None:
        scores.update(
            zip(indexes, score_jobs(model, [jobs[index] for index in indexes], orders.precision), strict=True)
        )

    @contextmanager
    def spoiling(indexes: list[int]) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # torch, transformers and peft raise nearly every type
            scores.update(dict.fromkeys(indexes, Scores([], [], [], [], problem=why_it_failed(error))))

    def score_adapters(by_adapter: _ByAdapter) -> None:
        score(by_adapter.get(None, []))
        for adapter in filter(None, by_adapter):
            indexes = by_adapter[adapter]
            derive = partial(derive_adapter, rank=adapter.rank or ADAPTER_RANK)
            with spoiling(indexes), _at_hand(adapter, source, derive) as folder, adapted(model, folder):
                score(indexes)

    score_adapters(wanted[None])
    for weights in filter(None, wanted):
        model, indexes = None, [index for each in wanted[weights].values() for index in each]
        with spoiling(indexes), _at_hand(weights, source, derive_checkpoint) as folder:
            model = load(replace(orders, location=str(folder), dtype=summary["dtype"]))
            score_adapters(wanted[weights])
    return summary, [scores[index] for index in range(len(jobs))]


def _described(model: Any, jobs: list[Job], precision: str) -> dict[str, Any]:
    longest = min(max((len(job.tokens) for job in jobs), default=0), longest_that_fits(model))
    return {
        "dtype": str(model.dtype).removeprefix("torch."),
        "devices": sorted({str(parameter.device) for parameter in model.parameters()}),
        "weight_bytes": sum(parameter.nbytes for parameter in model.parameters()),
        "cache_bytes": longest * cache_bytes_per_token(model),
        "rounding": {"precision": precision, "estimated": is_estimated(model, precision)},
        "fits": longest,
    }


@contextmanager
def _at_hand(origin: Origin, model: Path, derive: Callable[[Path, Path, int], None]) -> Iterator[Path]:
    """A run deletes what it derived, so a later `score` derives it again."""
    with ExitStack() as scratch:
        if not (folder := Path(origin.folder)).is_dir():
            if origin.seed is None:
                raise ConformanceError(f"{folder} is not on this machine.")
            derive(model, folder := Path(scratch.enter_context(tempfile.TemporaryDirectory())), origin.seed)
        yield folder
