"""Clauses as pytest items: which ones run, in what order, and what the processes share."""

from collections.abc import Iterable, Sequence

import pytest

from vllm_conformance.harness.clause import GUARDS, Clause, Phase, declared_by, select
from vllm_conformance.harness.judge import Judge
from vllm_conformance.harness.watch import Body

JUDGE = pytest.StashKey[Judge]()
SELECTED = pytest.StashKey[bool]()
BRIEFING_KEY = "vllm_conformance"
JUDGEMENT_PROPERTY = "vllm_conformance"
HARVEST_PROPERTY = "vllm_conformance_harvest"


def clause_of(item: pytest.Item | pytest.Collector) -> Clause | None:
    return declared_by(item.iter_markers("clause"))


def bodies(items: Iterable[pytest.Item]) -> dict[Clause, Body]:
    return {clause: item.obj for item in items if isinstance(item, pytest.Function) and (clause := clause_of(item))}


def plan(collected: Sequence[pytest.Item], kept: Sequence[pytest.Item], only: Sequence[str]) -> list[pytest.Item]:
    """`kept` is what pytest's own filters left. The guards come back in, and the traffic if a reply rule needs it."""
    clauses = {item: clause for item in collected if (clause := clause_of(item))}
    selected = select([clause for clause in clauses.values() if clause.judges], only)
    items = [item for item in kept if clauses.get(item) in selected]
    items += [item for item, each in clauses.items() if each.family == "client" and each.judges and item not in items]
    for item in items:
        item.stash[SELECTED] = True
    if any(clauses[item].cases is None for item in items):
        wanted = {None, *(clauses[item].id for item in items)}
        items = [item for item, clause in clauses.items() if not clause.judges and clause.only_for in wanted] + items
    items += [item for item, clause in clauses.items() if clause.id in GUARDS and item not in items]
    return sorted(items, key=lambda item: _place(clauses[item]))


def _place(clause: Clause) -> tuple[int, int]:
    """The dearest parallel scenarios start first, so that no worker is left alone with one at the end."""
    return clause.phase, -clause.tokens if clause.phase == Phase.PARALLEL else 0
