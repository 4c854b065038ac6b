"""The checkpoints of `--weights`: which ones a run pushes, and the flags that its own server needs for them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from packaging.version import Version

from vllm_conformance.checks.updates import safe_ways, why_no_way
from vllm_conformance.contract.clause import names_in
from vllm_conformance.contract.origin import Origin
from vllm_conformance.contract.target import Feature, Target, release_of
from vllm_conformance.contract.updating import EMPTY, INCOMPLETE
from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.options import AUTO
from vllm_conformance.probe.updating import NEEDS_A_GPU
from vllm_conformance.progress import working
from vllm_conformance.results.report import REFUSED_UPDATE, RELOAD
from vllm_conformance.runner.provision import Needs, Provision
from vllm_conformance.servers import transfer_engine, unfit
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.servers.command import flag_values, has_flag
from vllm_conformance.servers.derived import derive_checkpoint, derived_bytes, require_checkpoint
from vllm_conformance.servers.room import gib
from vllm_conformance.servers.weights import fingerprint
from vllm_conformance.wire.connection import Connection

_DERIVED = {"auto-1": 1, "auto-2": 2}
"""Each one's seed."""
_LARGEST_UNASKED = 4 * 2**30
_RELOADABLE_FORMATS = {"auto", "safetensors", "hf"}
_ASK = "give --weights auto"


def provide_checkpoints(needs: Needs) -> Provision:
    """A folder that holds no checkpoint is refused here, before anything is started or sent."""
    options, wanted = needs.options, _asked_for(needs)
    if not any("checkpoints" in clause.needs or clause.id == RELOAD for clause in needs.clauses):
        if options.weights:
            needs.add_note("--weights had no effect, since no clause that updates the weights is selected.")
        return Provision(partial(_none, "none of the selected clauses needs a checkpoint"))
    if options.url is not None and not wanted:
        return Provision(partial(_none, f"it pushes new weights to the server; {_ASK}"))
    if AUTO in wanted and needs.entry is None:
        raise ConformanceError("--weights auto derives checkpoints from the model's weights, so it needs --model.")
    for folder in (Path(each) for each in wanted if each != AUTO):
        require_checkpoint(folder, needs.model_folder() if needs.entry else folder)
    flags = transfer_engine.FLAGS if wanted and _can_take_our_engine(needs) else ()
    return Provision(partial(_complete, needs, wanted), flags)


def not_restored(why: str, target: Target) -> str:
    return (
        f"THE SERVER IS NOT ON THE WEIGHTS THAT IT BEGAN WITH: {why}. Before you use {target.url} again, restart it "
        "or push your weights to it."
    )


def _asked_for(needs: Needs) -> list[str]:
    """Empty for a plain run. Someone else's server is asked for only by `--weights` itself."""
    options = needs.options
    if options.weights or options.url is not None:
        return options.weights
    if options.replay and (origins := StoredRun.open(options.replay).target.checkpoints):
        return list(dict.fromkeys(each.folder if each.seed is None else AUTO for each in origins.values()))
    named = any(name.partition(".")[0] == "weights" for name in names_in(options.only))
    return [AUTO] if named or (needs.entry and "checkpoints" in needs.entry.requires) else []


def _given_flags(needs: Needs) -> list[str]:
    return [*needs.entry.flags, *needs.options.server_flags] if needs.entry and needs.installation else []


def _can_take_our_engine(needs: Needs) -> bool:
    release = needs.installation and release_of(needs.installation.version)
    has_its_own = has_flag(_given_flags(needs), "worker-extension-cls", "weight-transfer-config")
    return bool(release and release >= Version(transfer_engine.FIRST_RELEASE)) and not has_its_own


def _none(reason: str, target: Target, connection: Connection) -> Target:
    unproven = (
        None
        if target.updating.workers == 1
        else f"the answers stayed the same, but on a server with several workers nothing shows that it acted; {_ASK}"
    )
    return target.lacking({"checkpoints": reason, "reload_proof": unproven, "gpu_transport": NEEDS_A_GPU}).lacking(
        _unasked()
    )


def _unasked() -> dict[Feature, str | None]:
    return {
        "odd_updates": f"a plain run makes only ordinary updates; {_ASK}",
        "bad_updates": f"it can kill the server, and a restart takes minutes; {_ASK}",
    }


def _complete(needs: Needs, wanted: Sequence[str], target: Target, connection: Connection) -> Target:
    """What keeps a plain run from updating is the reason for a skip. If it was asked for, the run is incomplete."""
    target = target.lacking({"weight_reload": _no_way_back(needs, target)})
    try:
        if obstacle := _obstacle(needs, target):
            raise ConformanceError(obstacle)
        if not (wanted or safe_ways(target)):
            raise ConformanceError(why_no_way(target))
        home = _home(needs, target)
        origins = _derived(needs, home, bool(wanted)) if AUTO in wanted or not wanted else {}
        origins |= _given([Path(each) for each in wanted if each != AUTO], home)
        target = replace(target, checkpoints=origins, updating=replace(target.updating, home=str(home)))
        return _with_bad_updates(needs, target) if wanted else target.lacking(_unasked())
    except ConformanceError as error:
        if wanted:
            needs.add_problem(f"No new weights were pushed: {error}")
        return _none(str(error).removesuffix("."), target, connection)


def _obstacle(needs: Needs, target: Target) -> str | None:
    needed: tuple[Feature, ...] = ("disruption", "generate", "dev_routes")
    if lacking := next((target.absent[feature] for feature in needed if not target.has(feature)), None):
        return lacking
    if target.frontend == "router":
        return "a router does not pass an update on to every worker; give a worker's --url"
    flags = _given_flags(needs)
    if not _RELOADABLE_FORMATS.issuperset(load_format := flag_values(flags, "load-format")):
        return f"the server does not read checkpoints with --load-format {' '.join(load_format)}"
    return None


def _no_way_back(needs: Needs, target: Target) -> str | None:
    """Our transfer engine mends what such a reload spoils. Without it, only a restart does."""
    harm, named = target.updating.reload_harm, names_in(needs.options.only) & {RELOAD, "weights.reload"}
    if harm and needs.installation is None and not target.has("weight_transfer") and not named:
        return f"{harm}, and only a restart fixes that; with --url, give --only weights.reload"
    return None


def _home(needs: Needs, target: Target) -> Path:
    if needs.entry:
        return needs.model_folder()
    if (root := Path(target.served_root or "")).is_absolute() and root.is_dir():
        return root
    raise ConformanceError("the run must be able to put the original weights back; give --model.")


def _derived(needs: Needs, home: Path, asked: bool) -> dict[str, Origin]:
    if (size := derived_bytes(home)) > _LARGEST_UNASKED and not asked:
        raise ConformanceError(f"it writes {len(_DERIVED)} checkpoints of {gib(size)} each; {_ASK}")
    needs.scratch.reserve(len(_DERIVED) * size, f"deriving {len(_DERIVED)} checkpoints")
    origins: dict[str, Origin] = {}
    with working(needs.say, f"Deriving {len(_DERIVED)} checkpoints of {gib(size)} from the model") as work:
        for name, seed in _DERIVED.items():
            work.report(share=len(origins) / len(_DERIVED))
            folder = needs.scratch.write(f"weights-{name}", partial(derive_checkpoint, home, seed=seed))
            origins[name] = Origin(str(folder), seed)
    return origins


def _given(folders: Sequence[Path], home: Path) -> dict[str, Origin]:
    """Each goes by its last name, or by its path if that is taken. An update between equals could show nothing."""
    seen = {found.tensors: home} if folders and (found := fingerprint(ModelEntry("", str(home)))) else {}
    for folder in folders:
        require_checkpoint(folder, home)  # Without --model, only the server has said which model it must fit.
        if (found := fingerprint(ModelEntry("", str(folder)))) and found.tensors in seen:
            raise ConformanceError(f"{folder} has the same weights as {seen[found.tensors]}.")
        seen |= {found.tensors: folder} if found else {}
    names = [*_DERIVED, EMPTY, INCOMPLETE, *(folder.name for folder in folders)]
    return {each.name if names.count(each.name) == 1 else str(each): Origin(str(each)) for each in folders}


def _with_bad_updates(needs: Needs, target: Target) -> Target:
    if needs.installation is None and REFUSED_UPDATE not in names_in(needs.options.only):
        return target.lacking({"bad_updates": f"it kills vLLM's engine; with --url, give --only {REFUSED_UPDATE}"})
    like = Path(next(iter(target.checkpoints.values())).folder)
    writers = {EMPTY: unfit.without_weights, INCOMPLETE: unfit.with_few_tensors}
    folders = {name: str(needs.scratch.write(name, partial(write, like))) for name, write in writers.items()}
    return replace(target, updating=replace(target.updating, unfit=folders))
