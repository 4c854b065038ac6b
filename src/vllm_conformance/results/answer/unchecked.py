"""What a run leaves open, apart from what does not concern its server."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from vllm_conformance.results.answer.topics import OF_FEATURES, OF_SAVED_ROLLOUTS, Topic
from vllm_conformance.results.caveats import Caveat, caveats_by_topic
from vllm_conformance.results.report import ClauseResult, Report, client_id, is_client

_MOST_NAMED = 3
_RANKS = {topic: rank for rank, topic in enumerate(dict.fromkeys([*OF_SAVED_ROLLOUTS.values(), *OF_FEATURES.values()]))}
_IRRELEVANT_IN_OLDER_RUNS = (
    *("the model is dense", "has no experts", "is not a multimodal model", "prefix caching is off"),
    *("the server is no router", "the server is not Megatron's", "there is no `vllm launch render` server"),
    *("no API key is in use", "the server asks for no API key", "the server has no tool parser"),
    *("no sampling masks are returned", "trace replay is off", "trace replay takes vLLM", "teacher scoring takes"),
    *("the server returns logits", "generate returns no routing", "a reasoning model needs --reasoning-parser"),
)
"""Those runs recorded only a reason. What is not certain from that counts as an open question."""


@dataclass(frozen=True)
class Unchecked:
    topic: str
    """A few plain words, such as `MoE routing`. A short screen lists these alone."""
    reason: str
    """Why, and what would let it be checked."""
    clauses: list[str]
    needed: bool = False
    """It leaves the run incomplete."""
    partial: bool = False
    """It is a small part of something that was checked, so its topic is enough for a first screen."""


def could_not_check(report: Report) -> list[Unchecked]:
    """The most important first."""
    clauses = [each for each in report.clauses if not each.checked and not _is_irrelevant(each, report)]
    told = {client_id(client.name) for client in report.clients if client.named and client.unchecked}
    clauses = [each for each in clauses if each.id not in told]
    found = list(_left_out(report))
    for caveat in caveats_by_topic(report):
        covered = [each for each in clauses if _feature_lacked(each, report) in caveat.features]
        if caveat.features == ("reference",) and any(_was_due(each) for each in clauses):
            continue
        clauses = [each for each in clauses if each not in covered]
        found.append(_with_its_clauses(caveat, covered, report))
    found += [*_clients(report), *_by_topic(clauses, report)]
    return sorted(found, key=lambda each: not each.needed)


def does_not_concern(report: Report) -> list[Unchecked]:
    clauses = [each for each in report.clauses if _is_irrelevant(each, report)]
    return _by_topic(clauses, report, with_remedies=False)


def _is_irrelevant(clause: ClauseResult, report: Report) -> bool:
    """What a model's entry, a client or a replay requires is never irrelevant."""
    if clause.outcome != "not-applicable" or report.leaves_a_gap(clause):
        return False
    if clause.irrelevant is None:
        return any(words in (clause.reason or "") for words in _IRRELEVANT_IN_OLDER_RUNS)
    return clause.irrelevant


def _left_out(report: Report) -> Iterator[Unchecked]:
    """A report does not list what was never selected."""
    settings, listed = report.settings, {clause.id for clause in report.clauses}
    if report.audit:
        rollouts = report.audit["rollouts"]
        if unscored := rollouts["read"] - rollouts["sampled"]:
            topic = f"the logprobs of {unscored:,} of the {rollouts['read']:,} rollouts (raise --budget)"
            yield Unchecked(topic, "--budget allowed only a random sample to be compared with the model", [])
    elif settings.get("replay"):
        reason = "a replay sends only an earlier run's cases; `vllm-conformance run` checks the rest"
        yield Unchecked("everything but the replayed clauses", reason, [])
    elif only := settings.get("only"):
        yield Unchecked("everything outside --only", f"the run had --only {','.join(only)}; leave that out", [])
    elif deselected := [each for each in settings.get("deselected", ()) if each not in listed]:
        yield Unchecked("what pytest deselected", "pytest's own filters, such as -k, left these out", deselected)


def _was_due(clause: ClauseResult) -> bool:
    """The reference pass was to be made, so the clause's own reason says what kept it."""
    return clause.id in ("reference.sampled", "rollout.reference") and clause.outcome == "not-run"


def _with_its_clauses(caveat: Caveat, clauses: Sequence[ClauseResult], report: Report) -> Unchecked:
    # Without --model the clauses' reasons only repeat the caveat. With it, they say why there was no reference.
    reason = _reasons(clauses) if clauses and report.settings.get("model") else caveat.reason or caveat.text
    return Unchecked(caveat.topic, reason, [each.id for each in clauses], any(map(report.leaves_a_gap, clauses)))


def _clients(report: Report) -> Iterator[Unchecked]:
    clauses = {clause.id: clause for clause in report.clauses}
    reasons = (each.reason for each in report.clauses if not (each.checked or is_client(each.id)))
    told_elsewhere = tuple(filter(None, [*reasons, *_absent(report).values()]))
    for client in (each for each in report.clients if each.named and each.unchecked):
        own = clauses.get(client_id(client.name))
        news = [text for text in client.unchecked if not text.endswith(told_elsewhere)]
        if client.status == "unchecked" or (own and not own.checked):
            reason = _some(list(dict.fromkeys([*news, *client.unchecked])), "; ")
            needed = bool(own and report.leaves_a_gap(own))
            yield Unchecked(f"the client {client.name}", reason, [own.id] if own else [], needed)
        elif news and not report.settings.get("replay"):
            yield Unchecked(f"part of {client.name}'s contract", _some(news, "; "), [], partial=True)


def _by_topic(clauses: Sequence[ClauseResult], report: Report, with_remedies: bool = True) -> list[Unchecked]:
    named: dict[Topic, list[ClauseResult]] = defaultdict(list)
    others: dict[str | None, list[ClauseResult]] = defaultdict(list)
    for clause in clauses:
        topic = _topic(clause, report)
        (named[topic] if topic else others[clause.reason]).append(clause)

    def unchecked(topic: str, members: Sequence[ClauseResult]) -> Unchecked:
        return Unchecked(
            topic, _reasons(members), [each.id for each in members], any(map(report.leaves_a_gap, members))
        )

    found = []
    for topic in sorted(named, key=_RANKS.__getitem__):
        group = unchecked(topic.name, named[topic])
        helps = with_remedies and topic.remedy and topic.remedy in group.reason
        found.append(replace(group, topic=f"{topic.name} ({topic.remedy})") if helps else group)
    return [*found, *(unchecked(_name_of(members, report), members) for members in others.values())]


def _topic(clause: ClauseResult, report: Report) -> Topic | None:
    if report.audit:
        return OF_SAVED_ROLLOUTS.get(clause.id) or OF_SAVED_ROLLOUTS.get(clause.id.partition(".")[0])
    return OF_FEATURES.get(_feature_lacked(clause, report) or "")


def _feature_lacked(clause: ClauseResult, report: Report) -> str | None:
    """A clause that lacks a feature has that feature's reason."""
    absent = _absent(report)
    return next((name for name in OF_FEATURES if name in absent and absent[name] == clause.reason), None)


def _absent(report: Report) -> dict[str, str]:
    return dict(report.server.get("absent_features", {}))


def _name_of(clauses: Sequence[ClauseResult], report: Report) -> str:
    """For clauses that have only their reason in common."""
    if len(clauses) <= 2:
        return " and ".join(each.id for each in clauses)
    if len(clauses) == len(report.clauses):
        return f"all {len(clauses)} clauses"
    return f"{len(clauses)} clauses such as {clauses[0].id}"


def _reasons(clauses: Sequence[ClauseResult]) -> str:
    groups: dict[str, list[str]] = defaultdict(list)
    for clause in clauses:
        groups[(clause.reason or "no reason was recorded").removesuffix(".")].append(clause.id)
    if len(groups) == 1:
        return next(iter(groups))
    return ". ".join(f"For {_some(ids, ', ')}: {reason}" for reason, ids in groups.items()).replace("For", "for", 1)


def _some(texts: Sequence[str], between: str) -> str:
    rest = [f"and {len(texts) - _MOST_NAMED} more"] if len(texts) > _MOST_NAMED else []
    return between.join([*texts[:_MOST_NAMED], *rest])
