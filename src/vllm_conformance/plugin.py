"""The pytest plugin: options, fixtures, and the running of a clause. `conftest.py` loads it."""

import gc
import inspect
import pickle
import shlex
from collections.abc import Generator, Iterable
from typing import Any

import pytest

from vllm_conformance.contract.clause import Declaration, declared_by
from vllm_conformance.contract.target import Target
from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.clients.contract import client_clause
from vllm_conformance.judging.stored_run import Contracts
from vllm_conformance.judging.watch import VIEWS, arguments_of, shown_to
from vllm_conformance.options import RunOptions
from vllm_conformance.reference.reference import Reference
from vllm_conformance.resources import SUITES
from vllm_conformance.results.text import explanation, printable
from vllm_conformance.runner.arguments import add_run_options
from vllm_conformance.runner.controller import CONTROLLER, OPTIONS, take_control
from vllm_conformance.runner.items import (
    BRIEFING_KEY,
    FOUND,
    HARVEST_PROPERTY,
    JUDGE,
    JUDGEMENT_PROPERTY,
    bodies,
    clause_of,
    own_items,
    supporting_items,
    without_repeats,
)
from vllm_conformance.runner.live_judge import LiveJudge
from vllm_conformance.runner.suites import load_suites
from vllm_conformance.wire.completion import Completion, Reply
from vllm_conformance.wire.server import Server


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("vllm-conformance")
    add_run_options(group.addoption)
    group.addoption("--server-flags", metavar="FLAGS", default="", help="more flags for the server of --vllm")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "clause: a clause of the contract, or traffic for its reply rules")
    paths = [(config.invocation_params.dir / argument.partition("::")[0]).resolve() for argument in config.args]
    wanted = (
        config.option.url
        or config.option.vllm
        or config.option.suites
        or any(path.is_relative_to(SUITES) for path in paths)
    )
    if orders := _orders(config):
        config.stash[JUDGE] = LiveJudge(pickle.loads(orders["briefing"]), config.workerinput["workerid"])  # type: ignore[attr-defined]
        config.add_cleanup(config.stash[JUDGE].close)
    elif wanted and CONTROLLER not in config.stash and not (config.option.collectonly or config.option.help):
        take_control(config, config.stash.get(OPTIONS, None) or _options_from_pytest(config))


def _orders(config: pytest.Config) -> dict[str, Any] | None:
    """What the controller sent, if this process is one of its workers."""
    orders: dict[str, Any] | None = getattr(config, "workerinput", {}).get(BRIEFING_KEY)
    return orders


def _options_from_pytest(config: pytest.Config) -> RunOptions:
    try:
        flags = shlex.split(config.option.server_flags)
        return RunOptions.from_arguments(
            config.option, strict="--strict" in config.invocation_params.args, server_flags=flags
        )
    except (ConformanceError, ValueError) as error:
        pytest.exit(str(error), returncode=2)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Each contract is a clause. They all run in the controlling process."""
    if "contract" not in metafunc.fixturenames or not metafunc.definition.path.is_relative_to(SUITES):
        return
    contracts = Contracts([], [])
    if controller := metafunc.config.stash.get(CONTROLLER, None):
        contracts = controller.inputs.contracts
    params = [
        pytest.param(each, id=each.name, marks=pytest.mark.clause(declared=client_clause(each, named)))
        for named, group in ((True, contracts.named), (False, contracts.others))
        for each in group
    ]
    metafunc.parametrize("contract", params)


def pytest_collection_finish(session: pytest.Session) -> None:
    if CONTROLLER in session.config.stash or _orders(session.config):
        gc.freeze()  # Replies come and go by the thousand, and each full collection would walk all the imports.


def pytest_pycollect_makeitem(collector: pytest.Module | pytest.Class, name: str, obj: object) -> pytest.Item | None:
    """A clause needs no `test_` in its name."""
    found = collector.config.stash.setdefault(FOUND, {}).setdefault(collector.path, [])
    if not (inspect.isfunction(obj) and (clause := declared_by(getattr(obj, "pytestmark", ())))):
        return None
    found.append(Declaration(clause, obj))
    return None if collector.istestfunction(obj, name) else pytest.Function.from_parent(collector, name=name)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None, None, None]:
    orders, controller = _orders(config), config.stash.get(CONTROLLER, None)
    if not (orders or controller):
        return (yield)
    suites = controller.inputs.suites if controller else load_suites(config.stash[JUDGE].briefing.options.suites)
    session = config.pluginmanager.get_plugin("session")
    assert isinstance(session, pytest.Session)
    items[:] = without_repeats([*items, *own_items(session, suites)])
    collected = without_repeats([*items, *supporting_items(session)])
    yield
    if controller:
        items[:] = controller.plan(collected, items)
    elif orders:
        by_id = {item.nodeid: item for item in collected}
        items[:] = [by_id[nodeid] for nodeid in orders["nodeids"]]
        config.stash[JUDGE].start_watching(bodies(by_id[nodeid] for nodeid in orders["rules"]))
    return None


def pytest_runtest_setup(item: pytest.Item) -> None:
    if clause_of(item) and JUDGE not in item.config.stash:
        pytest.fail("A clause needs a server: pytest suites --url URL", pytrace=False)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    if (clause := clause_of(pyfuncitem)) is None:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in arguments_of(pyfuncitem.obj)}
    judge = pyfuncitem.config.stash[JUDGE]
    judgement = judge.judge(clause, pyfuncitem.obj, arguments)
    if clause.cases:
        pyfuncitem.user_properties.append((HARVEST_PROPERTY, judge.watch.take().to_text()))
    pyfuncitem.user_properties.append((JUDGEMENT_PROPERTY, judgement.to_text()))
    result = judgement.result
    details = "\n".join(printable(line) for finding in judgement.findings for line in explanation(finding))
    is_a_bystander = clause.family == "client" and not clause.judges  # Only one named with --client counts.
    if result.outcome == "fail" and not is_a_bystander:
        pytest.fail(details, pytrace=False)
    if result.outcome in ("fail", "known"):
        pytest.xfail(details)
    if result.outcome != "pass":
        pytest.skip(f"{result.outcome}: {result.reason or 'nothing to judge'}")
    return True


@pytest.fixture
def target(request: pytest.FixtureRequest) -> Target:
    """What is known about the server and its model."""
    return request.config.stash[JUDGE].target


@pytest.fixture
def server(request: pytest.FixtureRequest) -> Server:
    """For scenarios: sends requests, and records them under the clause's id."""
    clause = clause_of(request.node)
    assert clause and clause.cases, "only scenarios send requests"
    return request.config.stash[JUDGE].server(clause)


@pytest.fixture
def case() -> None:
    """For scenarios: holds the place of the argument that gets each case in turn."""


def _recorded(request: pytest.FixtureRequest, name: str) -> Iterable[Any]:
    """A rule that judges each reply by itself has been given them already, as they came."""
    judge, clause = request.config.stash[JUDGE], clause_of(request.node)
    view = VIEWS[name](() if clause in judge.watch.rules else judge.pooled_replies(clause))
    return shown_to(clause, name, view) if clause else view


@pytest.fixture
def exchanges(request: pytest.FixtureRequest) -> Iterable[Reply]:
    """For the guards: every answer of the run, refusals and unreadable ones included."""
    return _recorded(request, "exchanges")


@pytest.fixture
def replies(request: pytest.FixtureRequest) -> Iterable[Reply]:
    """For reply rules: every reply of the run that fits its schema. A pooled rule can go through them only once."""
    return _recorded(request, "replies")


@pytest.fixture
def completions(request: pytest.FixtureRequest) -> Iterable[Completion]:
    """For reply rules: every choice of those replies."""
    return _recorded(request, "completions")


@pytest.fixture
def reference(request: pytest.FixtureRequest) -> Reference | None:
    """For clauses that need it: the recorded scores beside those of transformers."""
    return request.config.stash[JUDGE].reference
