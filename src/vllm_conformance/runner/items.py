"""Clauses as pytest items: which ones there are, which ones run, in what order, and what the processes share."""

from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from itertools import chain
from pathlib import Path
from types import ModuleType

import pytest

from vllm_conformance.contract.clause import DECLARATIONS, FAMILIES, Clause, Declaration, Phase, declared_by, select
from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.watch import Body
from vllm_conformance.results.report import GUARDS
from vllm_conformance.runner.declarations import GIVEN, require_distinct, require_none_lost, require_sound
from vllm_conformance.runner.live_judge import LiveJudge
from vllm_conformance.runner.suites import Suite, our_suite

JUDGE = pytest.StashKey[LiveJudge]()
SELECTED = pytest.StashKey[bool]()
FOUND = pytest.StashKey[dict[Path, list[Declaration]]]()
"""The clauses that pytest came across in each file that it read, before any of its filters."""
BRIEFING_KEY = "vllm_conformance"
JUDGEMENT_PROPERTY = "vllm_conformance"
HARVEST_PROPERTY = "vllm_conformance_harvest"


def clause_of(item: pytest.Item | pytest.Collector) -> Clause | None:
    return declared_by(item.iter_markers("clause"))


def bodies(items: Iterable[pytest.Item]) -> dict[Clause, Body]:
    return {clause: item.obj for item in items if isinstance(item, pytest.Function) and (clause := clause_of(item))}


def _declaration(item: pytest.Item) -> Declaration | None:
    return next((Declaration(*pair) for pair in bodies([item]).items()), None)


class _Loaded(pytest.Module):
    """A file that we have loaded, so that no conftest.py or import mode around it matters."""

    loaded: ModuleType

    def _getobj(self) -> ModuleType:
        return self.loaded


def _items_in(session: pytest.Session, modules: Iterable[tuple[Path, ModuleType]]) -> list[pytest.Item]:
    items: list[pytest.Item] = []
    for file, module in modules:
        collector = _Loaded.from_parent(session, path=file, nodeid=str(file))
        collector.loaded = module
        items += filter(clause_of, session.genitems(collector))
    return items


def own_items(session: pytest.Session, suites: Sequence[Suite]) -> list[pytest.Item]:
    return _items_in(session, dict(pair for suite in suites for pair in suite.modules.items()).items())


def supporting_items(session: pytest.Session) -> list[pytest.Item]:
    """All of ours, whichever files pytest was given: any may be traffic, a guard, or what a client relies on."""
    return _items_in(session, our_suite().modules.items())


def without_repeats(items: Iterable[pytest.Item]) -> list[pytest.Item]:
    """One clause can be reached twice: through pytest's arguments and `--suite`, or by an import."""
    kept: dict[object, pytest.Item] = {}
    for item in items:
        declared = _declaration(item)
        kept.setdefault((declared.identity, item.name.partition("[")[2]) if declared else item, item)
    return list(kept.values())


def require_runnable(config: pytest.Config, items: Sequence[pytest.Item]) -> None:
    """Of the clauses from outside the package, however pytest came by them."""
    found = config.stash[FOUND]
    in_part = {config.invocation_params.dir / each.partition("::")[0] for each in config.args if "::" in each}
    require_none_lost(DECLARATIONS, found.keys() - in_part, chain(*found.values()))
    own = {item: each for item in items if (each := _declaration(item)) and not each.is_ours}
    if own:
        require_distinct([*our_suite().declarations, *own.values()])
    seen: set[str] = set()
    for item, each in own.items():
        if each.clause.family not in FAMILIES:
            require_sound(each)
        if hasattr(item, "callspec") or item.get_closest_marker("parametrize"):
            raise ConformanceError(f"{each.place}: {each.clause.id} is parametrised, and a clause runs only once.")
        if item.nodeid in seen:
            raise ConformanceError(f"{each.place}: {each.clause.id} shares the name {item.nodeid} with another clause.")
        seen.add(item.nodeid)
        assert isinstance(item, pytest.Function)
        for unknown in (
            name
            for name in item._fixtureinfo.argnames
            if name not in item._fixtureinfo.name2fixturedefs and name != "request"
        ):
            hint = "".join(f" Did you mean {match}?" for match in get_close_matches(unknown, GIVEN, n=1))
            raise ConformanceError(f"{each.place}: {each.clause.id}: nothing gives it the argument `{unknown}`.{hint}")


def plan(
    collected: Sequence[pytest.Item],
    kept: Sequence[pytest.Item],
    only: Sequence[str],
    relied_on: Collection[str] = (),
    every_rule: bool = False,
) -> list[pytest.Item]:
    """`kept` is what pytest's own filters left. The guards come back in, and the traffic if a reply rule needs it.

    With `every_rule`, all the reply rules are guards.
    """
    clauses = {item: clause for item in collected if (clause := clause_of(item))}
    selected = select([clause for clause in clauses.values() if clause.judges], only)
    items = [item for item in kept if clauses.get(item) in selected]
    for_clients = {*relied_on, *(each.id for each in clauses.values() if each.family == "client" and each.judges)}
    items += [item for item, each in clauses.items() if each.id in for_clients and item not in items]
    for item in items:
        item.stash[SELECTED] = True
    feeding = {name for item in items for name in clauses[item].fed_by}
    items += [item for item, clause in clauses.items() if clause.id in feeding and item not in items]
    if any(clauses[item].reads_traffic for item in items):
        wanted = {None, *(clauses[item].id for item in items)}
        items = [item for item, clause in clauses.items() if not clause.judges and clause.only_for in wanted] + items
    guards = {*GUARDS, *(clause.id for clause in clauses.values() if every_rule and clause.cases is None)}
    items += [item for item, clause in clauses.items() if clause.id in guards and item not in items]
    return sorted(items, key=lambda item: _place(clauses[item]))


def _place(clause: Clause) -> tuple[int, int]:
    """The dearest parallel scenarios start first, so that no worker is left alone with one at the end. Rollouts
    take minutes, so they come late in their phase. Adapters stay in the engine's slots, so they come last."""
    lateness = 2 if "adapters" in clause.needs else int("deep" in clause.needs)
    return clause.phase, -clause.tokens if clause.phase == Phase.PARALLEL else lateness
