"""`upgrade`: two servers, one after the other, on the same cases."""

import re
import shutil
from dataclasses import replace

from vllm_conformance.commands.child import ChildRun, log_of
from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.judging.tally import Tally
from vllm_conformance.options import RunOptions
from vllm_conformance.results.folder import RunFolder, new_folder
from vllm_conformance.runner.inputs import Inputs
from vllm_conformance.runner.serving import Serving
from vllm_conformance.servers.process import Say
from vllm_conformance.wire.address import base_url

_URL = re.compile(r"https?://(?!.*\.(whl|zip|tar\.gz)([?#]|$)).+|([\w.-]+|\[[\da-f:]+\]):\d+(/.*)?", re.IGNORECASE)


def upgrade(before: str, after: str, options: RunOptions, workers: int, say: Say) -> StoredRun:
    """Returns the second run, which holds the changes. Its folder's parent has a copy of its reports."""
    old, new = _aimed_at(before, options), _aimed_at(after, options)
    if options.server_flags and old.url and new.url:
        raise ConformanceError("Server flags need a server that this run starts, and both sides are URLs.")
    # A mistake on the second side should not have to wait for the first run.
    Inputs.read(options).require_selection()
    if options.out:
        RunFolder.check_free(options.out)
    servings = [Serving(side, say) for side in (old, new)]
    for serving in servings:
        serving.read_options()
    folder, tally = new_folder(options.out), Tally(new)
    try:
        for serving in servings:
            serving.prepare()
        _run(replace(old, out=folder / "from"), workers, say, is_last=False)
        run = _run(
            replace(new, out=folder / "to", baseline=folder / "from", same_cases=True), workers, say, is_last=True
        )
        if run.report.changes is None:
            raise ConformanceError(f"{new.url or new.vllm} was not checked. {' '.join(run.report.problems)}")
    except (ConformanceError, KeyboardInterrupt) as error:  # CI looks for the reports here, whatever has happened.
        RunFolder(folder).publish(tally.report([str(error) or "Interrupted."], isinstance(error, KeyboardInterrupt)))
        say(f"Results:  {folder}")
        raise
    RunFolder(folder).write_changes(run.report.changes)
    for name in ("report.html", "summary.md", "junit.xml"):
        shutil.copy(run.folder.path / name, folder)
    return run


def _aimed_at(side: str, options: RunOptions) -> RunOptions:
    if _URL.fullmatch(side.strip()):
        return replace(options, url=base_url(side), server_flags=[])
    return replace(options, vllm=side)


def _run(options: RunOptions, workers: int, say: Say, is_last: bool) -> StoredRun:
    """What the first side finds is no news: it is what the user has today."""
    assert options.out
    side = options.url or options.vllm
    log = log_of(options.out)
    say(f"Checking {side}; its log is {log}")
    child = ChildRun(options, workers, log)
    child.finish(say, f"Run {1 + is_last} of 2", str(side) if is_last else None)
    if not RunFolder(options.out).finished:
        raise ConformanceError(f"{side} was not checked. {child.error}")
    return StoredRun.open(options.out)
