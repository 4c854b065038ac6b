"""Whatever a scenario draws can be stored and, outside `errors.`, is a valid, harmless request."""

import json
from dataclasses import asdict

import pytest
from hypothesis import HealthCheck, find, given, settings
from hypothesis import strategies as st
from made_up import TARGET, target

from vllm_conformance.contract.clause import Phase
from vllm_conformance.contract.origin import Origin
from vllm_conformance.families import traffic
from vllm_conformance.runner.suites import all_clauses
from vllm_conformance.strategies.parameters import MIXED
from vllm_conformance.wire.cases import requests_in
from vllm_conformance.wire.request import PATHS, Request
from vllm_conformance.wire.schemas import first_problem

TRAFFIC = [
    traffic.mixed,
    traffic.filtered,
    traffic.ragged_choices,
    traffic.block_edges,
    traffic.long_sequences,
    traffic.masked,
    traffic.plain_samples,
    traffic.shaped_samples,
    traffic.samples_with_seeds,
]
STRATEGIES = {clause.id: clause.cases for clause in all_clauses() if clause.cases} | {f.__name__: f for f in TRAFFIC}
EXAMPLES = settings(max_examples=15, deadline=None, database=None, suppress_health_check=list(HealthCheck))


@pytest.mark.parametrize("name", STRATEGIES)
@EXAMPLES
@given(data=st.data())
def test_every_request_is_valid_and_can_be_stored(name, data):
    served = target(nightly=data.draw(st.booleans()), checkpoints={"auto-1": Origin("one"), "auto-2": Origin("two")})
    for request in requests_in(data.draw(STRATEGIES[name](served))):
        assert Request(**json.loads(json.dumps(asdict(request)))) == request
        if name.startswith("errors.") or request.route == "other":
            continue
        body, params = request.body("model"), request.params
        assert request.route == "completions" or first_problem(f"{request.route}-request", body) is None
        read_back = Request.from_body(PATHS[request.route], body).params
        assert {name: read_back[name] for name in read_back.keys() - request.extra.keys()} == params
        assert len(request.prompt) + params.get("min_tokens", 0) < TARGET.context_length
        assert all(token_id < TARGET.model.vocab_size for token_id in request.prompt)
        assert params.get("min_tokens", 0) <= params.get("max_tokens", TARGET.context_length)
        assert params.get("n", 1) == 1 or params["temperature"] > 0
        if params.get("min_tokens") and "allowed_token_ids" in params:
            assert set(params["allowed_token_ids"]) - {*params.get("stop_token_ids", ()), *TARGET.eos_ids}


@EXAMPLES
@given(STRATEGIES["errors.token-ids"](TARGET))
def test_a_default_run_never_sends_the_id_that_kills_older_releases(case):
    assert not [request for request in case if TARGET.model.vocab_size in request.prompt]


def test_the_fixed_mixed_case_sets_every_parameter():
    case = find(traffic.mixed(TARGET), lambda case: True, settings=settings(EXAMPLES, phases=["generate"]))
    assert {name for request in case for name in request.params} >= set(MIXED)


@EXAMPLES
@given(traffic.mixed(target(absent=dict.fromkeys(["chat", "logit_bias", "stop_strings"], ""), max_logprobs=3)))
def test_what_the_server_lacks_is_not_sent(case):
    for request in case:
        assert request.route == "generate"
        assert not {"logit_bias", "stop"} & set(request.params)
        assert request.params.get("logprobs", 0) <= 3


@pytest.mark.parametrize(
    "name",
    [each.id for each in all_clauses() if each.phase == Phase.PARALLEL]
    + ["isolation.load"]
    + ["mixed", "ragged_choices", "plain_samples"],
)
@settings(EXAMPLES, max_examples=5)
@given(data=st.data())
def test_no_mask_or_seed_is_batched_where_that_does_harm(name, data):
    case = data.draw(STRATEGIES[name](target(version="0.30.0", absent={"split_seeded_prompts": ""})))
    assert not [request for request in case if {"allowed_token_ids", "seed"} & set(request.params)]
