"""The package's `__all__`, and the names that release 0.1.0 had."""

import inspect
import json
import re
import subprocess
import sys
from contextlib import closing
from dataclasses import is_dataclass
from importlib import import_module
from pathlib import Path

import pytest
from runs import RELEASED_RUN

import vllm_conformance
from vllm_conformance.old_names import MOVED
from vllm_conformance.resources import DATA_ROOT

# Each module's public names at 19fdf33: a function's parameters, a class's members, or null. Never edit it.
RELEASED = json.loads(Path(__file__).with_name("released_names.json").read_bytes())


def test_the_exported_names_are_those_of_the_reference_page():
    documented = re.findall(r"^### (\w+)", (DATA_ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
    exec("from vllm_conformance import *", imported := {})

    assert sorted(documented) == sorted(vllm_conformance.__all__) == sorted(imported.keys() - {"__builtins__"})


def test_nothing_else_is_exported():
    with pytest.raises(ImportError):
        from vllm_conformance import Ledger  # noqa: F401


def assert_takes(function, released):
    """A call that was written for the released parameters still binds."""
    released = [name for name in released if not name.startswith("_")]
    parameters = [each for each in inspect.signature(function).parameters.values() if not each.name.startswith("_")]
    kept = [each.name + "=" * (each.default is not each.empty) for each in parameters[: len(released)]]
    assert all(now in (was, was + "=") for now, was in zip(kept, released, strict=True)), function
    assert all(each.default is not each.empty for each in parameters[len(released) :]), function


@pytest.mark.parametrize("module", RELEASED)
def test_every_released_name_imports_and_takes_its_arguments(module):
    for name, released in RELEASED[module].items():
        found = getattr(import_module(module), name)
        if isinstance(released, list):
            assert_takes(found, released)
        for member, parameters in released.items() if isinstance(released, dict) else ():
            if parameters is not None:
                assert_takes(getattr(found, member), parameters)
            else:
                assert hasattr(found, member) or (is_dataclass(found) and member in found.__dataclass_fields__)


def test_the_table_hides_no_module_of_today():
    package = Path(vllm_conformance.__file__).parent
    paths = [package / name.replace(".", "/") for name in MOVED]

    assert [path for path in paths if path.with_suffix(".py").exists() or (path / "__init__.py").exists()] == []


def test_an_old_name_is_the_new_object():
    from vllm_conformance.harness import expect
    from vllm_conformance.harness.clause import clause

    from vllm_conformance.strategies import batches, streams

    assert (expect.expect, clause) == (vllm_conformance.expect, vllm_conformance.clause)
    assert expect is sys.modules["vllm_conformance.contract.expect"]
    assert batches.ragged_choices is not streams.ragged_choices


def test_an_old_import_alone_is_enough_to_recognise_known_faults():
    script = """
from vllm_conformance.harness.known_faults import catalogue
from vllm_conformance.symptoms import SYMPTOMS
assert {fault["id"] for fault in catalogue()} == set(SYMPTOMS)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_the_released_judge_reads_a_stored_run():
    from vllm_conformance.harness.judge import Briefing, Judge

    with closing(Judge(Briefing(str(RELEASED_RUN)), "test")) as judge:
        assert len(judge.replies) == json.loads((RELEASED_RUN / "report.json").read_bytes())["requests"]


def test_the_released_event_decoder_takes_and_gives_bytes():
    from vllm_conformance.wire.sse import Events, decode_events

    assert decode_events(b"data: \xff\n\ndata: \xc3") == Events([b"\xff"], b"data: \xc3")


def test_the_released_scenario_takes_a_deadline():
    from hypothesis import strategies as st
    from vllm_conformance.harness.expect import Ledger
    from vllm_conformance.harness.scenario import Scenario

    server, tried = type("Server", (), {"killed": False, "tokens_spent": 1}), []
    Scenario(tried.append, server, Ledger(lambda violation: None), 50, False, 0.0).run(st.lists(st.integers()), "1")

    assert tried == [[]]


@pytest.mark.live
def test_a_program_that_leads_a_run_by_the_released_names(miniature, tmp_path):
    from vllm_conformance.harness.clause import clause_bodies
    from vllm_conformance.harness.expect import Ledger, recording_into
    from vllm_conformance.harness.judge import Judge
    from vllm_conformance.harness.options import RunOptions
    from vllm_conformance.harness.run import Run
    from vllm_conformance.rules.contest import around, expect_handicap

    from vllm_conformance.wire.cases import read_cases

    clause, body = next(each for each in clause_bodies().items() if each[0].id == "sampling.logit-bias")
    run = Run(RunOptions(url=miniature, out=tmp_path, seed=7, budget=5), print)
    run.read_inputs()
    briefing = run.with_shares(run.start([clause]), [clause], 1)
    with closing(Judge(briefing, "main")) as judge, recording_into(ledger := Ledger(lambda violation: None)):
        server = judge.server(clause)
        run.add(clause, judge.judge(clause, body, {"server": server, "target": judge.target}))
        expect_handicap(server, judge.target, next(read_cases(tmp_path / "cases", clause.id)), "x", lambda _: around(9))
        report = run.finish(judge)

    assert (briefing.seed, briefing.token_factor, report.verdict) == (7, 1, "pass")
    assert ledger.failures
