"""What a verdict does not cover, though a reader would think so, and no clause's outcome says."""

import shlex
from collections.abc import Iterator
from typing import NamedTuple

from vllm_conformance.results.report import KILLED_SERVER, NOT_SURVIVED, Report


class Caveat(NamedTuple):
    topic: str
    text: str
    features: tuple[str, ...] = ()
    """It also speaks for the clauses that lack one of these."""
    reason: str | None = None
    """For where the topic stands beside it, if the text would only repeat that."""


def caveats(report: Report) -> list[str]:
    return [each.text for each in caveats_by_topic(report)]


def caveats_by_topic(report: Report) -> list[Caveat]:
    if report.audit or not report.server:
        return []
    about_the_model = _with_a_model if report.settings.get("model") else _without_a_model
    return [*_left_dead(report), *about_the_model(report), *_earlier_scores(report), *_replayed_clients(report)]


def _left_dead(report: Report) -> Iterator[Caveat]:
    """If a known fault or a waived one killed it, the verdict can be a pass."""
    killers = [finding.clause for finding in report.findings if finding.subject == KILLED_SERVER]
    is_told = any(problem.startswith(NOT_SURVIVED) for problem in report.problems)
    if killers and report.settings.get("url") and not is_told:
        text = f"the server did not survive {killers[0]}, and has to be restarted"
        yield Caveat(f"the server since {killers[0]} killed it (restart it)", text)


def _without_a_model(report: Report) -> Iterator[Caveat]:
    features = ("reference", "model_facts", "chat_template")
    if report.reference:
        text = "the EOS ids and chat template were not checked, since the run had no --model"
        yield Caveat("the EOS ids and chat template (give --model)", text, features, "the run had no --model")
    else:
        root = report.server.get("root")
        advice = f"give --model {shlex.quote(root)}, which the server names as its root" if root else "give --model"
        text = f"the weights, EOS ids and chat template were not checked: {advice}"
        reason = f"the run had no model's files to compare with; {advice}"
        yield Caveat("the weights, EOS ids and chat template (give --model)", text, features, reason)


def _with_a_model(report: Report) -> Iterator[Caveat]:
    reference, listed = report.reference, {clause.id for clause in report.clauses}
    if not reference and listed & {"reference.sampled", "rollout.reference"}:
        what = "the weights" if "reference.sampled" in listed else "the weights and the position encoding"
        text = f"{what} were not checked, since there was no reference pass"
        yield Caveat(f"{what} (run `vllm-conformance score` on this run)", text, ("reference",))
    if scored := reference.get("model"):
        # 0.1.0 recorded only the source.
        same = reference.get("same_weights", scored == report.settings["model"]["source"] or None)
        if not same:
            doubt = "could not be shown to be" if same is None else "are not"
            text = f"the reference had the weights of {scored}, which {doubt} those of the run's model"
            yield Caveat(f"the weights of the run's own model (it was scored against {scored})", text)


def _earlier_scores(report: Report) -> Iterator[Caveat]:
    reference = report.reference
    others = [source for source in reference.get("failed_with", ()) if source != reference.get("model")]
    if others and not reference.get("same_weights"):
        text = f"an earlier score failed against {', '.join(others)}"
        yield Caveat(f"which weights were due ({text})", text)


def _replayed_clients(report: Report) -> Iterator[Caveat]:
    for client in report.clients if report.settings.get("replay") else ():
        if client.status == "works" and client.unchecked:
            text = f"only the calls of {client.name} and the clauses that broke it were replayed"
            yield Caveat(f"the rest of {client.name}'s contract", text)
