"""What a verdict does not cover, though a reader would think so. Every view puts it in the verdict's own line."""

import shlex
from collections.abc import Iterator

from vllm_conformance.results.report import KILLED_SERVER, Report


def caveats(report: Report) -> list[str]:
    if report.audit or not report.server:
        return []
    about_the_model = _with_a_model if report.settings.get("model") else _without_a_model
    return [*_left_dead(report), *about_the_model(report), *_earlier_scores(report), *_replayed_clients(report)]


def _left_dead(report: Report) -> Iterator[str]:
    """If a known fault or a waived one killed it, the verdict can be a pass."""
    killers = [finding.clause for finding in report.findings if finding.subject == KILLED_SERVER]
    if killers and report.settings.get("url"):
        yield f"the server did not survive {killers[0]}, and has to be restarted"


def _without_a_model(report: Report) -> Iterator[str]:
    if report.reference:
        yield "the EOS ids and chat template were not checked, since the run had no --model"
    else:
        root = report.server.get("root")
        advice = f"give --model {shlex.quote(root)}, which the server names as its root" if root else "give --model"
        yield f"the weights, EOS ids and chat template were not checked: {advice}"


def _with_a_model(report: Report) -> Iterator[str]:
    reference = report.reference
    if not reference and any(clause.id == "reference.sampled" for clause in report.clauses):
        yield "the weights were not checked, since there was no reference pass"
    elif not reference and any(clause.id == "rollout.reference" for clause in report.clauses):
        yield "the weights and the position encoding were not checked, since there was no reference pass"
    if scored := reference.get("model"):
        # 0.1.0 recorded only the source.
        same = reference.get("same_weights", scored == report.settings["model"]["source"] or None)
        if not same:
            doubt = "could not be shown to be" if same is None else "are not"
            yield f"the reference had the weights of {scored}, which {doubt} those of the run's model"


def _earlier_scores(report: Report) -> Iterator[str]:
    reference = report.reference
    others = [source for source in reference.get("failed_with", ()) if source != reference.get("model")]
    if others and not reference.get("same_weights"):
        yield f"an earlier score failed against {', '.join(others)}"


def _replayed_clients(report: Report) -> Iterator[str]:
    for client in report.clients if report.settings.get("replay") else ():
        if client.status == "works" and client.unchecked:
            yield f"only the calls of {client.name} and the clauses that broke it were replayed"
