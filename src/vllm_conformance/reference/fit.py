"""Holds tokens to the checkpoint or adapter that was due, and says which one they fit instead."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from vllm_conformance.checks.closeness import expect_close, pooled_rulings, sequence_rulings
from vllm_conformance.checks.rows import Rows
from vllm_conformance.checks.track import Track
from vllm_conformance.contract.expect import LikelyCause
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.errors import ConformanceError
from vllm_conformance.reference.scored import Scored
from vllm_conformance.wire.policy import Policy

_CLEARLY_NEARER = 0.5
_MOST_LISTED = 4

_Key = TypeVar("_Key", bound=Hashable)


def gap(sequences: Iterable[Scored]) -> float:
    """The mean absolute difference from the reference, over the tokens that came."""
    differences = Rows.joined([each.rows.heads() for each in sequences]).flat
    return float(np.abs(differences).mean()) if len(differences) else 0.0


def gaps(sequences: Sequence[Scored]) -> dict[Policy, float]:
    """Of sequences that one policy should have generated: from that one, and from each rival. The nearest is first."""
    rivals = (policy for policy in sequences[0].rivals if all(policy in each.rivals for each in sequences))
    found = {policy: gap(each.rivals[policy] for each in sequences) for policy in rivals}
    return dict(sorted((found | {sequences[0].span.policy: gap(sequences)}).items(), key=lambda pair: pair[1]))


def expect_policies(subject: str, sequences: Sequence[Scored], tolerance: Tolerance, in_replay: Tolerance) -> bool:
    """With the server's routing replayed, single tokens count, so one stale expert shows in the few that it served."""
    judged = [each for each in sequences if each.rows and not each.span.old_cache]
    routed = [each for each in judged if each.scores.replayed]
    held = _expect_each(subject, judged, tolerance) and _expect_each(subject, routed, in_replay, replayed=True)
    for unscored in (each for each in sequences if each.scores.problem):
        raise ConformanceError(f"The reference could not score {unscored.span.policy}: {unscored.scores.problem}")
    return held


def _expect_each(subject: str, sequences: Sequence[Scored], tolerance: Tolerance, replayed: bool = False) -> bool:
    """Each stay on a checkpoint is pooled by itself too, so that good updates do not dilute a bad one."""
    held = []
    for members in _grouped(sequences, lambda each: each.span.policy).values():
        comparisons = [each.of_tokens(replayed) for each in members]
        limits = tolerance.fitted(Track.joined([each.track for each in comparisons]).healthy_sizes)
        rulings = sequence_rulings(comparisons, limits)
        stays = list(_grouped(range(len(members)), partial(_moment, members)).values())
        for stay in [*stays, range(len(members))] if len(stays) > 1 else stays:
            part = [comparisons[index] for index in stay]
            by_sequence = {place: rulings[index] for place, index in enumerate(stay) if index in rulings}
            diagnose = partial(_what_they_fit, [members[index] for index in stay], limits)
            held.append(expect_close(subject, part, limits, diagnose, (by_sequence, [*pooled_rulings(part, limits)])))
    return all(held)


def _moment(sequences: Sequence[Scored], index: int) -> int:
    return sequences[index].moment


def _grouped(items: Iterable[Any], key: Callable[[Any], _Key]) -> dict[_Key, list[Any]]:
    groups: dict[_Key, list[Any]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _what_they_fit(sequences: Sequence[Scored], limits: Tolerance, failing: list[int]) -> LikelyCause | str:
    """A pool that fails also holds sound sequences, so only those near the worst are looked at."""
    worst = max(gap([sequences[index]]) for index in failing)
    off = [sequences[index] for index in failing if gap([sequences[index]]) >= _CLEARLY_NEARER * worst]
    due, found = off[0].span.policy, gaps(off)
    listed = ", ".join(f"{size:.2g} from {policy}" for policy, size in list(found.items())[:_MOST_LISTED])
    fitting = _grouped(off, lambda each: next((p for p, size in gaps([each]).items() if size < limits.sequence), due))
    if others := [policy for policy in fitting if policy != due]:
        theirs = [each for policy in others for each in fitting[policy]]
        some = "the" if len(theirs) == len(sequences) else f"{len(theirs)} of {len(sequences)}"
        nearness = gap(each.rivals[policy] for policy in others for each in fitting[policy])
        return LikelyCause(
            "other-weights",
            f"{some} answers fit {' or '.join(map(str, others))} ({nearness:.2g} off), "
            f"and not {due} ({gap(theirs):.2g} off)",
        )
    (nearest, least), *rest = found.items()
    if nearest == due and all(least < _CLEARLY_NEARER * size for _, size in rest):
        part = "a module of it was not applied, or not at its scale" if due.adapter else "a tensor was left stale"
        return f"the answers are near {due} but do not fit it, as when {part} (mean gap {listed})"
    return (
        f"the answers fit neither {due} nor any other that was served, as when old keys and values are reused or "
        f"only some tensors are loaded (mean gap {listed})"
    )


def policy_figures(sequences: Sequence[Scored]) -> list[dict[str, Any]]:
    """For the report: how near each policy's tokens are to it, and how far from the nearest other."""
    figures = []
    # Forced outputs are compared with the server's own, by clauses that report what is wrong with them.
    shown = (each for each in sequences if each.rows and (each.span.old_cache or not each.source.request.favoured_ids))
    groups = _grouped(shown, lambda each: (each.span.policy, each.span.old_cache))
    for (policy, old_cache), members in sorted(groups.items()):
        others = [size for rival, size in gaps(members).items() if rival != policy]
        figures.append(
            {
                "name": str(policy),
                "weights": policy.weights or None,
                "adapter": policy.adapter or None,
                "old_cache": old_cache,
                "tokens": sum(len(each.rows.filled) for each in members),
                "mean_abs_diff": round(gap(members), 6),
                "from_the_nearest_other": round(others[0], 6) if others else None,
            }
        )
    return figures
