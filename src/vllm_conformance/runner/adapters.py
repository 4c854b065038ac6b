"""The adapters of `--adapter`: which ones a run checks, and the flags that its own server needs for them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

from vllm_conformance.contract.clause import names_in
from vllm_conformance.contract.irrelevant import Irrelevant
from vllm_conformance.contract.origin import Origin
from vllm_conformance.contract.target import Target
from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.options import RunOptions
from vllm_conformance.probe.adapters import RUNTIME_LOADING, no_loading
from vllm_conformance.progress import working
from vllm_conformance.results.report import BASE_RELOAD
from vllm_conformance.runner.provision import Needs, Provision
from vllm_conformance.servers.adapter_digest import adapter_digest
from vllm_conformance.servers.command import flag_values, overridden, parallel_size
from vllm_conformance.servers.derived import ADAPTER_RANK, derive_adapter, derived_adapter_bytes, require_adapter
from vllm_conformance.servers.pushed_folders import ADAPTER_WEIGHTS
from vllm_conformance.wire.connection import Connection

_AUTO = "auto"
_DERIVED = ("auto-1", "auto-2")
_LARGEST_DERIVED_RANK, _SMALL_RANK = 64, 6
_MAX_LORA_RANKS = (16, 32, 64, 128, 256, 320, 512)
"""What `--max-lora-rank` takes, from its default up."""
_ONLY_THEIRS = "an adapter that is served already is never replaced or unloaded; add --adapter auto"
_OFF = "it needs a LoRA adapter; give --adapter auto or --adapter NAME=DIR"


@dataclass(frozen=True)
class Adapters:
    derives: bool = False
    folders: Mapping[str, Path] = field(default_factory=dict)
    largest_rank: int = 0

    def __bool__(self) -> bool:
        return self.derives or bool(self.folders)

    @classmethod
    def read(cls, given: Sequence[str]) -> Self:
        """Refuses what was mistyped, and a folder that holds no adapter."""
        words = [each.strip() for each in given]
        derives, folders = _AUTO in map(str.lower, words), dict[str, Path]()
        for word in (each for each in words if each.lower() != _AUTO):
            name, equals, path = (part.strip() for part in word.partition("="))
            if not (name and path):
                example = f"tuned={word}" if word and not equals else "tuned=./my-adapter"
                raise ConformanceError(f"--adapter takes auto or NAME=DIR, as in --adapter {example}, not {word!r}.")
            folder = Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111 (links stay as they are)
            if folders.setdefault(name, folder) != folder:
                raise ConformanceError(f"--adapter names {name!r} twice, with different folders.")
            if derives and name in _DERIVED:
                raise ConformanceError(f"--adapter auto calls one of its own {name!r}. Give yours another name.")
        return cls(derives, folders, max(map(require_adapter, folders.values()), default=0))

    @classmethod
    def of_a_stored_run(cls, folder: Path) -> Self:
        origins = StoredRun.open(folder).target.adapters
        return cls.read([f"{name}={each.folder}" if each.seed is None else _AUTO for name, each in origins.items()])


def provide_adapters(needs: Needs) -> Provision:
    options, wanted = needs.options, Adapters.read(needs.options.adapters)
    if not any("adapters" in clause.needs for clause in needs.clauses):
        if wanted:
            needs.add_note("--adapter had no effect, since no clause that checks an adapter is selected.")
        return Provision(partial(_complete, needs, Adapters()))
    if options.replay and not wanted:
        wanted = Adapters.of_a_stored_run(options.replay)
    if needs.installation is None:
        if wanted.derives and needs.entry is None:
            raise ConformanceError("--adapter auto derives adapters from the model's weights, so it needs --model.")
        return Provision(partial(_complete, needs, wanted))
    assert needs.entry
    flags = overridden(needs.entry.flags, by=options.server_flags)
    has_lora = any(flag.replace("_", "-") == "--enable-lora" for flag in flags)  # Not its --no- form.
    if not wanted and (has_lora or _are_named(options)):
        wanted = Adapters(derives=True)
    if not wanted:
        return Provision(partial(_complete, needs, wanted))
    # vLLM refuses to start with runtime loading and several API processes, which data parallelism has by default.
    one_process = flag_values(flags, "api-server-count") in ([], ["1"])
    added = [] if has_lora else ["--enable-lora", "--max-loras", "2"]
    added += ["--api-server-count", "1"] if parallel_size(flags, "data") > 1 else []
    if wanted.largest_rank > _MAX_LORA_RANKS[0]:
        enough = (rank for rank in _MAX_LORA_RANKS if rank >= wanted.largest_rank)
        added += ["--max-lora-rank", str(next(enough, _MAX_LORA_RANKS[-1]))]
    return Provision(partial(_complete, needs, wanted), added, {RUNTIME_LOADING: "1"} if one_process else {})


def _are_named(options: RunOptions) -> bool:
    return any(name.partition(".")[0] == "adapters" for name in names_in(options.only))


def _were_asked_for(options: RunOptions) -> bool:
    """And not merely implied by --enable-lora."""
    return bool(options.adapters or options.replay) or _are_named(options)


def _complete(needs: Needs, wanted: Adapters, target: Target, connection: Connection) -> Target:
    if target.served_name in wanted.folders:
        raise ConformanceError(f"--adapter {target.served_name!r} is the name of the base model, not of an adapter.")
    origins = {
        name: Origin(
            str(folder), served_as=name if name in target.served_adapters else None, digest=adapter_digest(folder)
        )
        for name, folder in wanted.folders.items()
    }
    to_load = [name for name, origin in origins.items() if not origin.served_as] + [_AUTO] * wanted.derives
    obstacle = no_loading(connection, target) if to_load else _ONLY_THEIRS
    if wanted.derives and not obstacle:
        try:
            origins |= _derived(needs, target)
        except ConformanceError as error:
            if _were_asked_for(needs.options):
                raise
            obstacle = str(error).removesuffix(".")
    if not obstacle:
        target = replace(target, adapter_staging=_staging(needs, origins))
    elif to_load:
        origins = {name: origin for name, origin in origins.items() if origin.served_as}
        tell = needs.add_problem if _were_asked_for(needs.options) else needs.add_note
        tell(f"--adapter {', '.join(to_load)} was not checked: {obstacle}.")
    if unchecked := [name for name in target.served_adapters if name not in origins]:
        needs.add_note(
            f"These adapters of the server were not checked: {', '.join(unchecked)}. To check one, give --adapter "
            "NAME=DIR and leave the `adapters` clauses selected."
        )
    off = Irrelevant(f"{no_lora}; {_OFF}") if (no_lora := target.absent.get("adapter_loading")) else _OFF
    return replace(target, adapters=origins).lacking(
        {
            "adapters": None if origins else obstacle if to_load else off,
            "adapter_loading": obstacle if wanted else None,
            "base_reload": _no_base_reload(needs.options, target),
        }
    )


def _derived(needs: Needs, target: Target) -> dict[str, Origin]:
    """The first fills a slot, so that ranks which are cut off show. The second does not, so that leftovers do."""
    model, full = needs.model_folder(), min(target.max_adapter_rank or ADAPTER_RANK, _LARGEST_DERIVED_RANK)
    origins = {}
    with working(needs.say, f"Deriving {len(_DERIVED)} adapters from the model"):
        for seed, (name, rank) in enumerate(zip(_DERIVED, (full, min(full, _SMALL_RANK)), strict=True), 1):
            needs.scratch.reserve(derived_adapter_bytes(model, rank), "deriving an adapter")
            folder = needs.scratch.write(name, partial(derive_adapter, model, seed=seed, rank=rank))
            origins[name] = Origin(str(folder), seed, rank=rank)
    return origins


def _staging(needs: Needs, origins: Mapping[str, Origin]) -> str:
    sizes = [Path(each.folder, ADAPTER_WEIGHTS).stat().st_size for each in origins.values() if not each.served_as]
    needs.scratch.reserve(max(sizes), "a copy of an adapter")
    return str(needs.scratch.write("adapter-staging", lambda folder: None))


def _no_base_reload(options: RunOptions, target: Target) -> str | None:
    if target.on_a_cpu and target.model and target.model.moe:
        return "on a CPU, a reload spoils the experts of an MoE, with or without adapters"
    if options.url is not None and BASE_RELOAD not in names_in(options.only):
        return f"a reload replaces the weights in memory with those on disk; with --url, give --only {BASE_RELOAD}"
    return None
