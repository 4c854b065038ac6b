"""`audit` for rollouts that a trainer has in memory."""

import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from os import PathLike, fspath
from pathlib import Path
from typing import Any, cast

from vllm_conformance.auditing.options import USUAL_NOISE, AuditOptions
from vllm_conformance.commands.audit import audit_sources
from vllm_conformance.errors import ConformanceError
from vllm_conformance.results.report import Report
from vllm_conformance.rollout_files.reading import read_files, read_records
from vllm_conformance.servers.hub import end_resident_worker

Location = str | PathLike[str]


def audit(
    rollouts: Iterable[Mapping[str, Any]] | Location | Sequence[Location],
    model: Location | Sequence[Location],
    *,
    sampling: Mapping[str, Any] | None = None,
    logprobs_mode: str | None = None,
    precision: str = "bfloat16",
    noise: float = USUAL_NOISE,
    budget: float | None = None,
    seed: int = 0,
    reference: str = "auto",
    reference_dtype: str = "auto",
    max_kl: float | None = None,
    waivers: Location | None = None,
    baseline: Location | None = None,
    out: Location | None = None,
    progress: Callable[[str], None] | None = None,
) -> Report:
    """Does what [`vllm-conformance audit`](audit.md) does, and takes its options.

    `rollouts` is a file, a list of files, or dicts with the keys of a line of [our format](formats.md#rollouts),
    whose values may be lists, arrays or tensors. They are read once. `model` may be a list of checkpoints, of which the
    first should have generated the rollouts.

    The model loads in a process of its own, on an idle GPU or else on the CPU. Nothing is printed, and a run folder is
    kept only if `out` is given. A fault does not raise: look at the report's `verdict` and `findings`.
    """
    if (models := _locations(model)) is None:
        raise ConformanceError(f"The model must be a checkpoint's name or folder, and not a {type(model).__name__}.")
    with ExitStack() as stack:
        stack.callback(end_resident_worker)  # The caller may live for days.
        options = AuditOptions(
            models,
            sampling=None if sampling is None else dict(sampling),
            logprobs_mode=logprobs_mode and logprobs_mode.lower(),
            precision=precision.lower(),
            noise=noise,
            budget=budget,
            seed=seed,
            reference=reference,
            reference_dtype=reference_dtype,
            max_kl=max_kl,
            waivers=Path(waivers) if waivers else None,
            baseline=Path(baseline) if baseline else None,
            out=Path(out or stack.enter_context(tempfile.TemporaryDirectory())),
        )
        files, records = _locations(rollouts), cast(Iterable[Mapping[str, Any]], rollouts)
        sources = read_files(map(Path, files)) if files else [("memory", read_records(records))]
        return audit_sources(sources, options, progress or (lambda line: None)).report


def _locations(given: Any) -> list[str] | None:
    """None unless it is one or a list of them."""
    items: Sequence[Any] = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    return list(map(fspath, items)) if all(isinstance(each, str | PathLike) for each in items) else None
