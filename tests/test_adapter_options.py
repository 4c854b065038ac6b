"""What `--adapter` takes, which flags it gives a server of the run's own, and how narrow its known faults are."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import Phase, find, settings
from made_up import exchange, target
from safetensors.numpy import save_file

from vllm_conformance.contract.expect import Violation
from vllm_conformance.contract.origin import Origin
from vllm_conformance.contract.target import LogprobsMode
from vllm_conformance.errors import ConformanceError
from vllm_conformance.families.adapters import cases, scoring
from vllm_conformance.families.adapters.replacing import OLD_CACHE
from vllm_conformance.families.adapters.sharing import BASE_IN_A_BATCH
from vllm_conformance.judging.known_faults import recognise
from vllm_conformance.options import RunOptions
from vllm_conformance.probe.adapters import RUNTIME_LOADING
from vllm_conformance.runner.adapters import Adapters, provide_adapters
from vllm_conformance.runner.provision import Needs
from vllm_conformance.runner.scratch import Scratch
from vllm_conformance.runner.suites import all_clauses
from vllm_conformance.servers.catalog import load_catalog, resolve_model
from vllm_conformance.wire import adapters
from vllm_conformance.wire.policy import Policy, Span

LORA = ["--enable-lora", "--max-loras", "2"]


def adapter_in(folder, rank):
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    shapes = {f"{module}.lora_A.weight": (rank, 128), f"{module}.lora_B.weight": (256, rank)}
    save_file(
        {name: np.ones(shape, np.float32) for name, shape in shapes.items()}, folder / "adapter_model.safetensors"
    )
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def provision(variant=None, **options):
    entry, installed = resolve_model("mini-qwen3").with_variant(variant), object()
    return provide_adapters(
        Needs(RunOptions(**options), all_clauses(), entry, lambda: None, installed, Scratch(False), print)
    )


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (["./tuned"], "--adapter tuned=./tuned"),
        ([""], "auto or NAME=DIR"),
        (["tuned="], "auto or NAME=DIR"),
        (["=folder"], "auto or NAME=DIR"),
        (["a=one", "a=other"], "twice"),
        (["auto", "auto-1=folder"], "another name"),
        (["a=/no/such/folder"], "does not exist"),
    ],
)
def test_a_mistyped_adapter_is_refused_with_the_cause(given, said):
    with pytest.raises(ConformanceError, match=said):
        Adapters.read(given)


@pytest.mark.parametrize(
    ("variant", "options", "flags", "loads"),
    [
        (None, {}, [], False),
        (None, {"only": ["finish"]}, [], False),
        (None, {"only": ["adapters"]}, LORA, True),
        (None, {"only": ["adapters.batch"]}, LORA, True),
        (None, {"adapters": ["auto"]}, LORA, True),
        ("lora", {}, [], True),
        ("lora", {"server_flags": ["--no-enable-lora"]}, [], False),
        ("dp2", {"adapters": ["auto"]}, [*LORA, "--api-server-count", "1"], True),
        ("lora", {"server_flags": ["--api-server-count", "2"]}, [], False),
    ],
)
def test_a_server_of_our_own_gets_the_flags_that_adapters_need(variant, options, flags, loads):
    given = provision(variant, **options)
    assert (list(given.flags), RUNTIME_LOADING in given.environment) == (flags, loads)


def test_the_rank_of_a_users_adapter_is_made_room_for(tmp_path):
    assert provision(adapters=[f"a={adapter_in(tmp_path, 48)}"]).flags == [*LORA, "--max-lora-rank", "64"]


def test_the_qwen_entries_have_a_lora_variant():
    entries = [entry for name, entry in load_catalog().items() if name.startswith("qwen3")]
    assert ["--enable-lora" in entry.with_variant("lora").flags for entry in entries] == [True] * 3


def answer(adapter=""):
    return replace(exchange({}, [{"token_ids": [5]}]), policies=[Span(Policy(adapter=adapter))])


def load(name, folder):
    return replace(answer(), path=adapters.LOAD, request={"lora_name": name, "lora_path": folder})


def excuse(subject, exchanges, **server):
    found = recognise(Violation(subject, "", "", "", tuple(exchanges), None), target(**server))
    return found and found.id


@pytest.mark.parametrize(
    ("version", "second", "fault"),
    [
        ("0.30.0", load("a", "new"), "adapter-cache-keyed-by-name"),
        ("0.32.0", load("a", "new"), None),
        ("0.32.0", load("a", "old"), "reloaded-adapter-keeps-cache"),
        ("0.30.0", load("b", "old"), None),
    ],
)
def test_an_old_cache_is_excused_only_for_the_key_that_the_release_has(version, second, fault):
    assert excuse(OLD_CACHE, [answer(), load("a", "old"), second], version=version) == fault


@pytest.mark.parametrize(
    ("fits", "server", "excused"),
    [
        (["a"], {"version": "0.32.0", "on_a_cpu": True}, True),
        ([], {"version": "0.32.0", "on_a_cpu": True, "adapter_slots": 1, "adapters": {"a": Origin("a")}}, False),
        ([], {"version": "0.32.0", "on_a_cpu": True, "adapter_slots": 2, "adapters": {"a": Origin("a")}}, True),
        (["a"], {"version": "0.32.0", "on_a_cpu": False}, False),
        (["a"], {"version": "0.35.0", "on_a_cpu": True}, False),
    ],
)
def test_a_wrong_base_answer_is_excused_only_on_a_cpu_and_if_it_may_be_an_adapters(fits, server, excused):
    assert bool(excuse(BASE_IN_A_BATCH, [answer(), answer(), *map(answer, fits)], **server)) == excused


@pytest.mark.parametrize(("version", "has_one", "excused"), [("0.21.0", 1, 1), ("0.21.0", 0, 0), ("0.28.0", 1, 0)])
def test_a_reload_that_kills_is_excused_only_with_lora_before_0_28(version, has_one, excused):
    reload = replace(answer(), path="/collective_rpc", request={"method": "reload_weights"}, status=500)
    given = {"a": Origin("folder")} if has_one else {}
    assert bool(excuse("server after this request", [reload], version=version, adapters=given)) == excused


def simplest(strategy):
    return find(strategy, lambda case: True, settings=settings(database=None, phases=[Phase.generate]))


def test_under_speculation_processed_logprobs_are_compared_among_a_few_ids():
    (probe,) = simplest(cases.short(target(absent={"logit_bias": "speculation"}, mode=LogprobsMode(processed=True))))
    assert len(set(probe.params["allowed_token_ids"])) == 5


def test_rollouts_reach_the_reference_where_only_greedy_ones_can_be_sent():
    sent = [each.with_params(temperature=0.0) for each in simplest(cases.with_rollouts(target()))]
    sender = SimpleNamespace(sender=scoring.SENDER)
    scored = [SimpleNamespace(source=SimpleNamespace(exchange=sender, request=each)) for each in sent]
    assert scoring._sampled(SimpleNamespace(under_policies=scored)) == scored[1:]
