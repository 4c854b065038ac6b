"""`replay`: a run's stored cases, against any server."""

import shlex
from dataclasses import replace

from vllm_conformance.commands.score import recorded_entry
from vllm_conformance.contract.clause import names_in
from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.options import RunOptions
from vllm_conformance.results.report import BASE_RELOAD, REFUSED_UPDATE, RELOAD, Report, client_id, is_client
from vllm_conformance.runner.suites import all_clauses
from vllm_conformance.servers.command import MASK


def replaying(run: StoredRun, clause: str | None, options: RunOptions) -> RunOptions:
    """The options of a run that fails if a finding recurs, be it a known fault. Without a clause it takes them all."""
    report = run.report
    failing = [each.id for each in report.clauses if is_client(each.id) and each.outcome == "fail"]
    only = names_in([clause]) if clause else {*failing, *(finding.clause for finding in report.findings)}
    if not only:
        raise ConformanceError(f"The run in {run.folder.path} has no findings. Name a clause to rerun its cases.")
    for client in report.clients:
        if client_id(client.name) in only:
            only |= {breach.clause for breach in client.breaches if breach.clause}
    unnamed = {RELOAD, BASE_RELOAD, REFUSED_UPDATE} & (only - names_in([clause or ""]))
    if unnamed and options.url is not None and options.disruptive:
        raise ConformanceError(
            f"{max(unnamed)} would reload the server's weights, so with --url you must name it. "
            f"Give the clauses to replay, out of {','.join(sorted(only))}."
        )
    _require_suites(report, only, options)
    if options.url is None:
        flags = report.settings.get("extra_flags", [])
        options = replace(
            options,
            variant=report.settings.get("variant") if options.model is None else None,
            server_flags=options.server_flags or ([] if MASK in " ".join(flags) else flags),
        )
    model = options.model
    if model is None and run.model:
        entry = recorded_entry(report, options.models)
        # An entry may demand a frontend, which another server need not have.
        model = entry.name if entry.miniature or options.url is None else entry.source
    return replace(options, replay=run.folder.path, only=sorted(only), model=model, seed=run.target.seed, strict=True)


def _require_suites(report: Report, only: set[str], options: RunOptions) -> None:
    """A run folder may come from anywhere, so the code that it names is never loaded unasked."""
    if options.suites or not (suites := report.settings.get("suites")):
        return
    ours = {clause.id for clause in all_clauses()}
    for clause in (each.id for each in report.clauses if each.id not in ours and not is_client(each.id)):
        if only & {clause, clause.partition(".")[0]}:
            flags = shlex.join(word for path in suites for word in ("--suite", path))
            raise ConformanceError(f"{clause} is from a suite of your own, so give that too. The run had {flags}.")
