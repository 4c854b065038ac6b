"""`shape.`: replies are well formed, and their counts and ids agree."""

from vllm_conformance import Case, Completion, Reply, Request, Server, Target, Usage, clause, expect, expect_accepted
from vllm_conformance.checks.agreement import expect_same_greedy
from vllm_conformance.families.shape import greedy_chats
from vllm_conformance.wire.own_lines import is_refused_line


@clause("shape.accepted", uses_generate=False, harm="loud", effect="valid requests are refused or fail")
def test_valid_requests_are_accepted(exchanges: list[Reply]) -> None:
    """A valid request is answered with HTTP 200."""
    for reply in exchanges:
        if reply.exchange.purpose not in ("probe", "private") and not is_refused_line(reply):
            expect_accepted(reply)


@clause("shape.schema", uses_generate=False, harm="silent", effect="replies have missing or malformed fields")
def test_replies_fit_their_schema(exchanges: list[Reply]) -> None:
    """Every reply is strict JSON that fits the schema for its route and kind of server. Token ids are non-negative
    integers."""
    for reply in exchanges:
        if problem := reply.problem:
            expect(reply, where=problem.path).that("reply", False, expected=problem.expected, observed=problem.observed)
        elif reply.readable and reply.request.asks_for_ids:
            expect(reply).equal("choices with token ids", observed=len(reply.completions), expected=len(reply.indexes))


@clause(
    "shape.vocabulary",
    needs=["model_facts"],
    uses_generate=False,
    harm="loud",
    effect="replies contain token ids outside the model's vocabulary",
)
def test_ids_are_in_the_vocabulary(completions: list[Completion], target: Target) -> None:
    """Every generated id, and every alternative's id, lies inside the model's vocabulary."""
    assert target.model
    for completion in completions:
        if completion.token_ids:
            highest = max(max(completion.token_ids), int(completion.table.alternatives.token_ids.max(initial=0)))
            expect(completion).at_most("highest token id", observed=highest, limit=target.model.vocab_size - 1)


@clause(
    "shape.choices",
    uses_generate=False,
    harm="silent",
    effect="replies lack some of their `n` choices, or number them wrongly",
)
def test_n_choices(replies: list[Reply]) -> None:
    """A request for `n` samples gets `n` choices, with the indexes 0 to n - 1."""
    for reply in replies:
        expected = list(range(reply.request.params.get("n", 1)))
        expect(reply).equal("choice indexes", observed=sorted(reply.indexes), expected=expected)


@clause(
    "shape.usage",
    uses_generate=False,
    harm="cosmetic",
    effect="`usage` does not match the number of tokens in the reply",
)
def test_usage_counts_the_tokens(replies: list[Reply], target: Target) -> None:
    """On routes that return `usage`, it counts the prompt once, and the returned tokens of all choices."""
    for reply in replies:
        counted = reply.prompt_ids and len(reply.completions) == len(reply.indexes)
        if counted and (reply.usage or target.dialect.has_usage(reply.request.route)):
            prompt, generated = len(reply.prompt_ids), sum(len(each.token_ids) for each in reply.completions)
            expect(reply).equal("usage", observed=reply.usage, expected=Usage(prompt, generated, prompt + generated))


@clause(
    "shape.prompt-ids", uses_generate=False, harm="silent", effect="the prompt's token ids come back missing or changed"
)
def test_prompt_ids_come_back(replies: list[Reply], target: Target) -> None:
    """On routes that return the prompt's ids on request, they are there, and are the ids that were sent."""
    for reply in (each for each in replies if each.request.asks_for_prompt_ids):
        if reply.request.route == "chat" or not reply.request.prompt:
            expect(reply).that(
                "prompt ids", bool(reply.echoed_prompt), expected="at least one", observed=reply.echoed_prompt
            )
        elif target.dialect.has_prompt_ids(reply.request.route):
            expect(reply).equal("prompt ids", observed=reply.echoed_prompt, expected=reply.request.prompt)


@clause(
    "shape.routes-agree",
    cases=greedy_chats,
    tokens=60,
    needs=["chat", "alternatives", "greedy"],
    harm="silent",
    effect="generate, completions and chat give different greedy tokens for the same prompt",
)
def test_routes_agree(server: Server, target: Target, case: Case) -> None:
    """Given chat's prompt ids, generate and completions pick the same greedy ids as chat, up to a near-tie."""
    chats = [chat for chat in server.complete(case) if chat.prompt_ids]
    asked = [
        (chat, Request(route, chat.prompt_ids, chat.params)) for chat in chats for route in ("generate", "completions")
    ]
    replies = server.send([request for _, request in asked])
    pairs = [(chat, reply.only) for (chat, _), reply in zip(asked, replies, strict=True) if reply.only]
    expect_same_greedy("greedy ids", pairs, target)
