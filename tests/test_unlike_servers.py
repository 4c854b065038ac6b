"""Our own logic, on made-up servers that differ from a miniature on a CPU. It claims nothing about vLLM."""

import json
import time
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle
from types import SimpleNamespace

import pytest
from hypothesis import Phase, find, settings
from made_up import TARGET, exchange, target

from vllm_conformance.contract.depth import Depth
from vllm_conformance.contract.expect import Ledger, recording_into
from vllm_conformance.families import cache_keys
from vllm_conformance.families.rollout import cases, crowd
from vllm_conformance.families.sampling import contests, late
from vllm_conformance.probe.defaults import probe_output_cap
from vllm_conformance.runner.suites import our_suite
from vllm_conformance.wire.metrics import CACHE_HITS, CACHE_QUERIES
from vllm_conformance.wire.request import Request


def first(strategy):
    # In a function, since Hypothesis warns of a long case that it has to print.
    hidden = strategy.map(lambda case: lambda: case)
    return find(hidden, lambda case: True, settings=settings(phases=[Phase.generate], database=None))()


def outcome(check, *arguments):
    with recording_into(ledger := Ledger(lambda violation: None)):
        check(*arguments)
    return "fail" if ledger.failures else "pass" if ledger.condition_met else "not-run"


def reply(request, token_ids):
    made = exchange(request.params, [{"token_ids": token_ids}], f"main-{time.monotonic_ns()}", request.prompt)
    return TARGET.dialect.read(made)


class SureOfItsFirstToken:
    """As a reasoning model is of `<think>`. After that it likes to repeat a word."""

    tokens_spent = 0

    def __init__(self, strength):
        self.strength = strength

    def send(self, requests):
        return [self._scored(each) if "prompt_logprobs" in each.params else self._decoded(each) for each in requests]

    def _scored(self, request):
        logprob = 0.0 if request.prompt[-1] == request.prompt[-2] else -20.0
        return SimpleNamespace(prompt_positions=[SimpleNamespace(own=SimpleNamespace(logprob=logprob))])

    def _decoded(self, request):
        params, output = request.params, []
        penalty = self.strength * params["presence_penalty"]
        for step in range(params["max_tokens"]):
            scores = {3: -20.0 if output else 20.0}
            for each in request.favoured_ids[: 1 + (step >= params["min_tokens"])]:
                own = 0.0 if output[-1:] == [each] else -20.0
                scores[each] = own + params["logit_bias"][str(each)] - penalty * (each in output)
            output.append(max(scores, key=scores.get))
        return reply(request, output)


@pytest.mark.parametrize(("strength", "due"), [(1.0, "pass"), (1.1, "fail")])
def test_a_contest_is_not_lost_to_a_token_that_the_model_is_sure_of(strength, due):
    case = first(contests.trials(TARGET, "generate", (1,), 2, {"presence_penalty": 2.0}))
    server = SureOfItsFirstToken(strength)
    assert outcome(contests.expect_handicap, server, TARGET, case, "pick", contests.due_bouts) == due


class EnginesInTurn:
    """Each has a cache of its own, keyed by `key` of a request's salt and of its prompt up to a block's end."""

    def __init__(self, engines, key):
        self.caches, self.key = cycle([set() for _ in range(engines)]), key

    def metrics(self):
        return ""

    def send_alone(self, request):
        cache, ends = next(self.caches), range(16, len(request.prompt), 16)
        keys = [self.key(request.cache_salt, tuple(request.prompt[:end])) for end in ends]
        hits = 16 * next((nth for nth, key in enumerate(keys) if key not in cache), len(keys))
        cache.update(keys)
        answer = reply(request, [5])
        return SimpleNamespace(exchange=answer.exchange, request=answer.request, cached_tokens=hits)


@pytest.mark.parametrize("engines", [1, 2, 8])
def test_the_cache_clauses_get_their_hit_from_engines_that_take_turns(engines):
    sound, unsalted = (lambda salt, prefix: (salt, prefix)), (lambda salt, prefix: prefix)
    one, near_misses = [Request("generate", list(range(35)))], first(cache_keys.near_misses(TARGET))
    assert outcome(cache_keys.expect_salts_kept_apart, EnginesInTurn(engines, sound), one) == "pass"
    assert outcome(cache_keys.expect_salts_kept_apart, EnginesInTurn(engines, unsalted), one) == "fail"
    server = EnginesInTurn(engines, sound)
    assert outcome(cache_keys.expect_only_shared_prefixes_hit, server, TARGET, near_misses) == "pass"


class CountsLate(EnginesInTurn):
    """Its replies have no counts, and its `/metrics` is one request behind."""

    def __init__(self, key):
        super().__init__(1, key)
        self.counts = []

    def metrics(self):
        asked, hits = (sum(each[nth] for each in self.counts[:-1]) for nth in range(2))
        return f"{CACHE_QUERIES} {asked}\n{CACHE_HITS} {hits}"

    def send_alone(self, request):
        self.counts.append((len(request.prompt), super().send_alone(request).cached_tokens))
        return reply(request, [5])


@pytest.mark.parametrize(("key", "due"), [(lambda *both: both, "pass"), (lambda salt, prefix: prefix, "fail")])
def test_a_hit_that_is_counted_late_is_not_blamed_on_another_salt(key, due):
    assert outcome(cache_keys.expect_salts_kept_apart, CountsLate(key), [Request("generate", list(range(35)))]) == due


@pytest.mark.parametrize(
    ("loads", "judged"),
    [
        pytest.param([(0, 0), (90, 0), (256, 0)], True, id="over before the first look"),
        pytest.param([(8, 240), (8, 240)], True, id="it admits few and does not say so"),
        pytest.param([(8, 0), (8, 0), (8, 0)], False, id="the requests trickle in"),
    ],
)
def test_a_crowd_counts_once_the_engine_is_seen_to_hold_it(monkeypatch, loads, judged):
    left = list(loads)
    monkeypatch.setattr(crowd, "_watching", contextmanager(lambda connection: (yield [left.pop(0)])))
    server, roomy = SimpleNamespace(connection=None, send=list), target(context_length=4096)
    with recording_into(ledger := Ledger(lambda violation: None)):
        crowd.send_together(server, roomy, first(cases.crowd(roomy)))
    assert (not ledger.tried_routes, left) == (judged, [])


@pytest.mark.parametrize(("rendered", "cap"), [(2048, 2048), (8190, None), (16, None)])
def test_render_shows_a_cap_on_outputs_that_the_run_cannot_read(rendered, cap):
    text = json.dumps({"token_ids": [1, 2], "sampling_params": {"max_tokens": rendered}})
    connection = SimpleNamespace(ask=lambda path, body: SimpleNamespace(text=text))
    assert probe_output_cap(connection, target(context_length=8192, absent={"dev_routes": "off"})) == cap


@pytest.mark.parametrize(
    ("route", "cap", "due"), [("chat", 3, "not-run"), ("chat", 4, "fail"), ("generate", 3, "fail")]
)
def test_only_the_configured_cap_may_end_an_output_before_its_max_tokens(route, cap, due):
    (rule,) = (each.body for each in our_suite().declarations if each.clause.id == "finish.length")
    short = reply(request := Request("generate", [7], {"max_tokens": 8}), [5, 5, 5]).only
    assert outcome(rule, [replace(short, request=replace(request, route=route))], target(output_cap=cap)) == due


def test_a_seeded_group_has_a_prompt_of_one_token_only_where_more_could_kill():
    def lengths(**changes):
        return {len(each.prompt) for each in first(cases.seeded_groups(target(**changes)))}

    assert (lengths(), lengths(absent={"split_seeded_prompts": "it kills"})) == ({9}, {1})


def test_a_deep_run_follows_the_penalties_further():
    quick = target(context_length=8192)
    deep = replace(quick, depth=Depth(seconds=60.0))
    assert [first(late.long_outputs(each))[0].params["max_tokens"] for each in (quick, deep)] == [144, 1000]
