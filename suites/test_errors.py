"""`errors.`: a bad request is refused at once, with a reason, and the server goes on answering."""

from vllm_conformance import Case, Phase, Server, Target, clause, cold, expect_accepted, note
from vllm_conformance.families.errors import invalid
from vllm_conformance.families.errors.refusals import expect_refused, expect_survived, expect_survived_in_a_batch


@clause(
    "errors.token-ids",
    cases=invalid.token_ids,
    tokens=60,
    phase=Phase.INVALID,
    private=True,
    harm="silent",
    effect="prompts with impossible token ids are answered instead of refused",
)
def test_bad_token_ids(server: Server, target: Target, case: Case) -> None:
    """A prompt with a negative, fractional or out-of-vocabulary id is refused."""
    if not invalid.may_send_ids_outside(target):
        note("Ids beyond the vocabulary were not sent: they can kill a server without a tokenizer. Give --disruptive.")
    expect_refused(server, target, case)


@clause(
    "errors.prompt-length",
    cases=invalid.prompt_lengths,
    tokens=300,
    phase=Phase.INVALID,
    private=True,
    harm="silent",
    effect="empty or overlong prompts are answered instead of refused",
)
def test_bad_prompt_lengths(server: Server, target: Target, case: Case) -> None:
    """An empty prompt is refused, and so is one that leaves no room in the context."""
    expect_refused(server, target, case)


@clause(
    "errors.parameters",
    cases=invalid.parameters,
    tokens=300,
    phase=Phase.INVALID,
    private=True,
    harm="silent",
    effect="sampling parameters that are out of range are accepted instead of refused",
)
def test_parameters_out_of_range(server: Server, target: Target, case: Case) -> None:
    """A sampling parameter outside its range is refused."""
    expect_refused(server, target, case)


@clause(
    "errors.unknown-model",
    cases=invalid.unknown_models,
    tokens=20,
    phase=Phase.INVALID,
    private=True,
    harm="silent",
    effect="requests for a model that is not served are answered anyway",
)
def test_unknown_model(server: Server, target: Target, case: Case) -> None:
    """A request for a model that is not served is refused."""
    expect_refused(server, target, case)


@clause(
    "errors.missing-field",
    cases=invalid.missing_fields,
    phase=Phase.INVALID,
    private=True,
    harm="silent",
    effect="requests without a prompt are answered instead of refused",
)
def test_missing_field(server: Server, target: Target, case: Case) -> None:
    """A request body that lacks the field for its prompt is refused."""
    expect_refused(server, target, case)


@clause(
    "errors.api-key",
    cases=invalid.missing_keys,
    needs=["api_key"],
    phase=Phase.INVALID,
    private=True,
    harm="silent",
    effect="requests without the right API key are served",
)
def test_missing_api_key(server: Server, target: Target, case: Case) -> None:
    """A server that has an API key refuses a request with no key or a wrong one."""
    expect_refused(server, target, case)


@clause(
    "errors.first-id-outside",
    cases=invalid.first_id_outside,
    needs=["model_facts"],
    phase=Phase.LETHAL,
    private=True,
    harm="loud",
    effect="a prompt id just outside the vocabulary kills the server",
    harm_by_subject={
        "answer to an invalid request": (
            "silent",
            "a prompt id just outside the vocabulary is answered instead of refused",
        )
    },
)
def test_the_first_id_outside_the_vocabulary(server: Server, target: Target, case: Case) -> None:
    """A prompt with the id that equals the vocabulary's size is refused, and the server survives it."""
    expect_refused(server, target, case)


@clause(
    "errors.stop-id-outside",
    cases=invalid.stop_ids_outside,
    phase=Phase.LETHAL,
    private=True,
    harm="loud",
    effect="`min_tokens` with a stop id outside the vocabulary kills the server",
)
def test_stop_id_outside_the_vocabulary(server: Server, target: Target, case: Case) -> None:
    """The server survives `min_tokens` with a stop id outside the vocabulary."""
    expect_survived(server, target, case)


@clause(
    "errors.routing-start",
    cases=invalid.routing_starts,
    needs=["routed_experts"],
    phase=Phase.LETHAL,
    private=True,
    harm="loud",
    effect="a `routed_experts_prompt_start` at or past the prompt's end kills the server",
)
def test_routing_start_past_the_prompt(server: Server, target: Target, case: Case) -> None:
    """The server survives a `routed_experts_prompt_start` at or past the prompt's end."""
    expect_survived(server, target, case)


@clause(
    "errors.long-minimum",
    cases=invalid.minimums_past_the_context,
    tokens=20,
    phase=Phase.LETHAL,
    private=True,
    harm="loud",
    effect="a `min_tokens` that does not fit the context kills or hangs the server",
)
def test_min_tokens_past_the_context(server: Server, target: Target, case: Case) -> None:
    """A request whose `min_tokens` does not fit the context ends or is refused, and the server survives it."""
    expect_survived(server, target, case)


@clause(
    "errors.long-id-lists",
    cases=invalid.long_id_lists,
    phase=Phase.LETHAL,
    private=True,
    harm="loud",
    effect="a request with over 1,024 allowed or biased ids kills the server",
)
def test_long_id_lists(server: Server, target: Target, case: Case) -> None:
    """The server survives more than 1,024 allowed or biased ids."""
    expect_survived(server, target, case)


@clause(
    "errors.scored-batch",
    cases=invalid.scored_beside_another,
    needs=["streams"],
    phase=Phase.LETHAL,
    private=True,
    harm="loud",
    effect="asking for prompt logprobs beside another request kills the server",
)
def test_prompt_logprobs_in_a_batch(server: Server, target: Target, case: Case) -> None:
    """A request for prompt logprobs is answered while another is running, and the server survives it."""
    expect_survived_in_a_batch(server, target, *case)


@clause(
    "errors.seeded-chunks",
    cases=invalid.seeded_long_prompts,
    needs=["chunked_prefill", "sampling"],
    phase=Phase.LETHAL,
    private=True,
    harm="loud",
    effect="a seeded request with a long prompt kills the server",
)
def test_a_seed_on_a_long_prompt(server: Server, target: Target, case: Case) -> None:
    """A seeded request whose prefill is cut into chunks is answered, and the server survives it."""
    expect_survived(server, target, [cold(request) for request in case], expect_accepted)
