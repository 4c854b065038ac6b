"""`matrix`, from its plan to its verdict."""

import hashlib
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from vllm_conformance.commands.matrix import folder as matrix_folder
from vllm_conformance.commands.matrix import policies
from vllm_conformance.commands.matrix.folder import State
from vllm_conformance.commands.matrix.plan import NO_CLUSTER, Job, Runner
from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.clients.contract import Contract, contract_file, shipped_files
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.options import RunOptions
from vllm_conformance.results.age import hand_on
from vllm_conformance.results.answer import answer_of
from vllm_conformance.results.cells import NO_BASELINE, Cell
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.runner.inputs import Inputs
from vllm_conformance.servers.cache import cache_key
from vllm_conformance.servers.process import Say
from vllm_conformance.wire.address import without_passwords

UNFINISHED = "the matrix stopped before this cell had finished; the same command resumes it"

_HOURS_THAT_A_VERDICT_STANDS = 6
_SHIPPED = "shipped client"
_BEARING = ("profile", "only", "budget", "strict", "reference", "reference_dtype", "server_flags", "baseline")


@dataclass(frozen=True)
class Result:
    folder: Path
    cells: list[Cell]


def run_matrix(
    jobs: Sequence[Job], runner: Runner, options: RunOptions, workers: int, seed_given: bool, say: Say
) -> Result:
    """`options.baseline` is an earlier matrix, in which each cell finds its own."""
    (inputs := Inputs.read(replace(options, baseline=None))).require_selection()
    baselines = _baselines(jobs, options.baseline.resolve(), say) if options.baseline else {}
    with matrix_folder.opened(options.out) as (folder, resumed):
        state = _state(options, inputs, resumed, seed_given, folder)
        matrix_folder.mask_stored_specs(folder, state)
        # The default model depends on the cluster, so a plan made without one was only a guess.
        planned = {job.name for job in jobs}
        cells = {cell.folder: cell for cell in state.cells if cell.folder in planned or NO_CLUSTER not in cell.reason}
        uncompared = {job.name for job in jobs if options.baseline and job.name not in baselines}
        due = []
        for job in jobs:
            if _is_finished(cells.get(job.name), folder, job.name in uncompared):
                cells[job.name] = _without_baseline(cells[job.name]) if job.name in uncompared else cells[job.name]
                say(f"Keeping {job.name}: {cells[job.name].outcome}")
                continue
            obstacle = job.obstacle or _too_large(job, runner)
            cells[job.name] = _cell(job, "not-run", obstacle or UNFINISHED)
            if not obstacle:
                matrix_folder.set_aside(folder / job.name)
                baseline = baselines.get(job.name)
                due.append(
                    replace(
                        job, options=replace(job.options, out=folder / job.name, seed=state.seed, baseline=baseline)
                    )
                )

        if resumed and not due:
            _require_recent(folder)
            say("Nothing was left to run.")

        def save() -> None:
            state.cells = list(cells.values())
            matrix_folder.save(folder, state)

        def ended(job: Job, error: str) -> None:
            if options.baseline and job.name in uncompared:
                _keep_ages(job, options.baseline)
            cell = _ended(job, error)
            cells[job.name] = _without_baseline(cell) if job.name in uncompared else cell
            save()  # first, so that an interrupt cannot lose a verdict that was announced
            say(f"{job.name}: {cells[job.name].outcome}")

        if list(cells.values()) != state.cells:
            save()
        try:
            runner.run(due, workers, ended)
        except KeyboardInterrupt:
            say("Interrupted.")
        return Result(folder, state.cells)


def _baselines(jobs: Sequence[Job], folder: Path, say: Say) -> dict[str, Path]:
    """Each cell's own or, where the release has changed, the only one with its model and variant."""
    earlier = [cell for cell in matrix_folder.read_state(folder).cells if _has_a_verdict(cell, folder)]
    earlier = [replace(cell, vllm=without_passwords(cell.vllm)) for cell in earlier]
    found = {}
    for job in jobs:
        alike = [cell for cell in earlier if (cell.model, cell.variant) == (job.options.model, job.options.variant)]
        same_spec = [cell for cell in alike if cell.vllm == job.options.vllm]
        if len(matching := [cell for cell in alike if cell.folder == job.name] or same_spec or alike) == 1:
            found[job.name] = folder / matching[0].folder
    if not found:
        say(f"Note: no cell of the matrix in {folder} can be a baseline for one of these, so none can pass.")
    planned = {(job.options.model, job.options.variant) for job in jobs}
    for cell in (each for each in earlier if (each.model, each.variant) not in planned):
        say(f"Note: the baseline also has {cell.label}, which this matrix does not run.")
    return found


def _keep_ages(job: Job, baseline: Path) -> None:
    """A cell that was incomplete is no baseline, but it knows since when its faults have been seen."""
    assert job.options.out
    with suppress(ConformanceError, OSError):  # Either cell may have left no report.
        folder = RunFolder(job.options.out)
        earlier, report = RunFolder(baseline / job.name).load(), folder.load()
        hand_on(earlier, report)
        (folder.publish if folder.finished else folder.save)(report)


def _require_recent(folder: Path) -> None:
    """A retried CI step may ask again. A nightly job that reuses its --out must not pass on an old night's results."""
    if time.time() - (folder / "matrix.json").stat().st_mtime > _HOURS_THAT_A_VERDICT_STANDS * 3600:
        raise ConformanceError(f"The matrix in {folder} finished earlier, so nothing would run. Give another --out.")


def _state(options: RunOptions, inputs: Inputs, resumed: State | None, seed_given: bool, folder: Path) -> State:
    clients = list(map(contract_file, options.clients))
    own = [path for path in clients if path not in shipped_files().values()]
    files: dict[str, Sequence[Path | None]] = {"models": [options.models], "waivers": [options.waivers], "client": own}
    settings = {name: cache_key(str(getattr(options, name))) for name in _BEARING}
    settings |= {name: cache_key([path.read_bytes() for path in paths if path]) for name, paths in files.items()}
    # These count only when given, so that a matrix from before the option still resumes.
    if shipped := sorted({path.stem for path in clients if path not in own}):
        settings[_SHIPPED] = cache_key(shipped)
    if inputs.suites:
        settings["suite"] = cache_key([file.read_bytes() for suite in inputs.suites for file in suite.files])
    if options.max_kl is not None:
        settings["max_kl"] = cache_key(options.max_kl)
    if options.prompts:
        with options.prompts.open("rb") as file:
            settings["prompts"] = hashlib.file_digest(file, "sha256").hexdigest()[:12]
    if options.sampling is not None:
        settings["sampling"] = cache_key(json.dumps(options.sampling, sort_keys=True))
    settings |= policies.digests(options)
    if resumed is None:
        return State(options.seed, settings)
    # Earlier versions had one digest for all contracts, the shipped ones too, and those have changed since.
    one_digest = shipped and _SHIPPED not in resumed.settings and resumed.settings.get("client") != settings["client"]
    if one_digest and _ran_with(inputs.contracts.named, resumed, folder):
        resumed.settings |= {name: settings[name] for name in ("client", _SHIPPED)}
    differing = [name for name in settings | resumed.settings if settings.get(name) != resumed.settings.get(name)]
    if differing := differing + ["seed"] * (seed_given and options.seed != resumed.seed):
        raise ConformanceError(
            f"The matrix in {folder} had other options ({', '.join(differing)}). Give another --out."
        )
    return resumed


def _ran_with(named: list[Contract], state: State, folder: Path) -> bool:
    """Whether each cell that may be kept was run for these clients. A shipped one counts by its name."""

    def by_name(contracts: list[Contract]) -> dict[str, Contract | None]:
        return {each.name: None if each.name in shipped_files() else each for each in contracts}

    runs = (folder / cell.folder for cell in state.cells if RunFolder(folder / cell.folder).finished)
    return all(by_name(StoredRun.open(run).contracts.named) == by_name(named) for run in runs)


def _is_finished(cell: Cell | None, folder: Path, uncompared: bool) -> bool:
    """An incomplete one gets another try, unless all that it lacks is a baseline, and there is still none."""
    if cell is None or not RunFolder(folder / cell.folder).finished:
        return False
    return _has_a_verdict(cell, folder) and (uncompared or cell.outcome != "incomplete")


def _has_a_verdict(cell: Cell, folder: Path) -> bool:
    """A run that only lacked a baseline is whole, and so can be the next night's."""
    if cell.outcome == "incomplete" and (run := RunFolder(folder / cell.folder)).finished:
        return run.load().verdict == "pass"
    return cell.outcome in ("pass", "fail")


def _without_baseline(cell: Cell) -> Cell:
    reason = cell.reason if NO_BASELINE in cell.reason else f"{NO_BASELINE} {cell.reason}"
    return replace(cell, outcome="incomplete" if cell.outcome == "pass" else cell.outcome, reason=reason)


def _too_large(job: Job, runner: Runner) -> str | None:
    if job.gpus <= runner.most_gpus:
        return None
    return f"it needs {job.gpus} GPU{'s' * (job.gpus > 1)} on one machine, and at most {runner.most_gpus} can be had"


def _ended(job: Job, error: str) -> Cell:
    assert job.options.out
    folder = RunFolder(job.options.out)
    if not folder.finished:
        return _cell(job, "not-run", error)
    report = folder.load()
    return _cell(job, report.verdict, answer_of(report).sentence)


def _cell(job: Job, outcome: Literal["pass", "fail", "incomplete", "not-run"], reason: str) -> Cell:
    options = job.options
    return Cell(without_passwords(options.vllm), str(options.model), options.variant, job.name, outcome, reason)
