"""`replay`: a run's stored cases, against any server."""

from dataclasses import replace

from vllm_conformance.errors import ConformanceError
from vllm_conformance.harness.clause import names_in
from vllm_conformance.harness.options import RunOptions
from vllm_conformance.harness.score import recorded_entry
from vllm_conformance.results.report import client_id, is_client
from vllm_conformance.servers.command import MASK
from vllm_conformance.signoff.stored_run import StoredRun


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
