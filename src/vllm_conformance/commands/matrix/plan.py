"""The cells of a matrix, and what each one needs."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from vllm_conformance.errors import ConformanceError
from vllm_conformance.options import RunOptions
from vllm_conformance.servers.cache import cache_key
from vllm_conformance.servers.catalog import CPU_DEFAULT, GPU_DEFAULT, resolve_model
from vllm_conformance.servers.command import check_flags, gpus_needed, servers_of
from vllm_conformance.servers.install import is_cpu_build
from vllm_conformance.servers.spec import Spec

PLAIN = "default"
NO_CLUSTER = "It was never submitted."


@dataclass(frozen=True)
class Job:
    name: str
    """Of its folder. It is the same in every matrix that has this cell."""
    options: RunOptions
    gpus: int
    obstacle: str | None = None


class Runner(Protocol):
    """Runs jobs, each into its `options.out`."""

    @property
    def most_gpus(self) -> int:
        """That one job can have."""

    def run(self, jobs: Sequence[Job], workers: int, ended: Callable[[Job, str], None]) -> None:
        """`ended` also gets why the run gave no verdict, should it not have."""


def plan(
    specs: Sequence[str],
    models: Sequence[str],
    variants: Sequence[str],
    options: RunOptions,
    beside_gpus: bool,
    most_gpus: int | None = None,
) -> list[Job]:
    """`most_gpus` is what one job can have. Where that is too few for a set each, a router's workers share."""
    check_flags(options.server_flags)
    wanted = [name.strip().lower() for name in variants] or [PLAIN]
    jobs = {
        job.name: job
        for label, spec in labelled_specs(specs).items()
        for job in _jobs(label, models, wanted, replace(options, vllm=spec), beside_gpus, most_gpus)
    }
    for name in set(wanted) - {PLAIN, "all", *(job.options.variant for job in jobs.values())}:
        raise ConformanceError(f"None of the models has a variant {name!r}.")
    return list(jobs.values())


def labelled_specs(specs: Sequence[str]) -> dict[str, Spec]:
    """Two URLs that differ only in their masked queries may be two builds, so each needs cells of its own."""
    labelled: dict[str, Spec] = {}
    for spec in map(Spec, dict.fromkeys(Spec(each).typed for each in specs)):
        labelled[f"{spec} {len(labelled) + 1}" if spec in labelled else spec] = spec
    return labelled


def _jobs(
    label: str, models: Sequence[str], wanted: list[str], options: RunOptions, beside_gpus: bool, most_gpus: int | None
) -> Iterator[Job]:
    assert options.vllm is not None
    cpu = is_cpu_build(options.vllm, beside_gpus)
    for model in models or [CPU_DEFAULT if cpu else GPU_DEFAULT]:
        plain = resolve_model(model, options.models)
        for variant, keys in ((None, {}), *plain.variants.items()):
            if ("all" in wanted and not keys.get("only_by_name")) or (variant or PLAIN) in wanted:
                entry = plain.with_variant(variant)
                each = gpus_needed(entry, [*entry.flags, *options.server_flags])
                apart = each * servers_of(entry)
                yield Job(
                    folder_name(label, entry.name, variant),
                    replace(options, model=entry.name, variant=variant),
                    gpus=0 if cpu else apart if most_gpus is None or apart <= most_gpus else each,
                    obstacle="it needs a GPU build of vLLM" if cpu and entry.gpus and not entry.cpu else None,
                )


def folder_name(label: str, model: str, variant: str | None) -> str:
    parts = [label, model, *filter(None, [variant])]
    readable = "_".join(re.sub(r"[^A-Za-z0-9.]+", "-", part).strip("-.")[-48:] for part in parts)
    return f"{readable}_{cache_key(parts)[:4]}"
