"""`audit` for rollouts that a trainer has in memory."""

import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from vllm_conformance.auditing.options import USUAL_NOISE, AuditOptions
from vllm_conformance.commands.audit import audit_sources
from vllm_conformance.results.report import Report
from vllm_conformance.rollout_files.reading import read_file, read_records

Location = str | PathLike[str]


def audit(
    rollouts: Iterable[Mapping[str, Any]] | Location,
    model: Location | Sequence[Location],
    *,
    sampling: Mapping[str, Any] | None = None,
    logprobs_mode: str | None = None,
    precision: str = "bfloat16",
    noise: float = USUAL_NOISE,
    budget: float | None = None,
    reference: str = "auto",
    waivers: Location | None = None,
    out: Location | None = None,
    progress: Callable[[str], None] | None = None,
) -> Report:
    """Does what [`vllm-conformance audit`](audit.md) does, and takes its options.

    `rollouts` is a file, or dicts with the keys of a line of [our own format](rollout-files.md), whose values may be
    lists, arrays or tensors. They are read once. `model` may be several checkpoints, of which the first was due.

    The model loads in a process of its own, on an idle GPU or else on the CPU. Nothing is printed, and a run folder is
    kept only if `out` is given. A fault does not raise: look at the report's `verdict` and `findings`.
    """
    models = [model] if isinstance(model, str | PathLike) else model
    if isinstance(rollouts, str | PathLike):
        source = fspath(rollouts), read_file(Path(rollouts))
    else:
        source = "memory", read_records(rollouts)
    with tempfile.TemporaryDirectory() as scratch:
        options = AuditOptions(
            [fspath(each) for each in models],
            sampling=None if sampling is None else dict(sampling),
            logprobs_mode=logprobs_mode and logprobs_mode.lower(),
            precision=precision.lower(),
            noise=noise,
            budget=budget,
            reference=reference,
            waivers=Path(waivers) if waivers else None,
            out=Path(out or scratch),
        )
        return audit_sources([source], options, progress or (lambda line: None)).report
