"""One fault gives one finding: the other clauses that it breaks or blocks point to it."""

from collections.abc import Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import replace

from vllm_conformance.results.harm import gravity
from vllm_conformance.results.report import ClauseResult, Finding
from vllm_conformance.results.words import listed

NOT_MET = "no reply showed the case that the rule is about; another --seed, or --profile nightly, sends other requests"


def merge_findings(findings: Iterable[Finding]) -> list[Finding]:
    """Folds a finding into one of the same known fault, or of the same family that covers all its exchanges.
    Other families' rules see the rollouts too, so there the same subject is enough."""
    kept: list[Finding] = []
    order = sorted(findings, key=lambda each: (each.outcome == "known", -len(each.seen_in), each.harm == "cosmetic"))
    for finding in order:
        first = next((other for other in kept if _explains(other, finding)), None)
        if first is None:
            kept.append(replace(finding, also_breaks=list(finding.also_breaks)))
        else:
            fold_into(first, finding)
    return kept


def fold_into(first: Finding, other: Finding) -> None:
    """It takes the other's harm if that is graver, so that no fault hides behind a milder sign of it."""
    if other.clause not in (first.clause, *first.also_breaks):
        first.also_breaks.append(other.clause)
    if gravity(other.harm) < gravity(first.harm):
        first.harm, first.effect = other.harm, other.effect


def _explains(first: Finding, second: Finding) -> bool:
    if first.known_fault or second.known_fault:
        return first.known_fault == second.known_fault
    families = {each.clause.partition(".")[0] for each in (first, second)}
    related = len(families) == 1 or ("rollout" in families and first.subject == second.subject)
    return related and set(second.seen_in) <= set(first.seen_in)


def point_to_findings(
    clause: ClauseResult, findings: Sequence[Finding], spoiled: Mapping[str, AbstractSet[str]], otherwise: str = NOT_MET
) -> ClauseResult:
    """`spoiled` maps a clause to the senders whose exchanges it found at fault. `otherwise` is the reason for a clause
    that judged nothing in a run without a failure."""
    if clause.outcome in ("fail", "known"):
        return replace(clause, see=[finding.clause for finding in findings if clause.id in finding.also_breaks])
    if clause.outcome != "not-run" or clause.reason is not None:
        return clause
    failed = list(dict.fromkeys(finding.clause for finding in findings if finding.outcome == "fail"))
    if blockers := [other for other in failed if clause.id in spoiled.get(other, ())]:
        reason = f"the replies already break {listed(blockers)}; fix that first"
    elif blockers := failed:
        reason = f"no reply showed the case that the rule is about, perhaps because of the fault in {listed(failed)}"
    else:
        reason = otherwise
    return replace(clause, reason=reason, see=blockers)
