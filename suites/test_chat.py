"""`chat.`: a trainer gets the tokens that it asks for, and can follow them from turn to turn."""

from vllm_conformance import Case, Server, Target, Usage, clause, expect
from vllm_conformance.checks.endings import could_have_stopped, expect_due_endings
from vllm_conformance.families import chat
from vllm_conformance.families.chat import continuations, expect_extension, expect_reasoning_as_templated
from vllm_conformance.strategies.forced_chats import counted
from vllm_conformance.wire.chat_choice import chat_choices


@clause(
    "chat.ids-on-request",
    cases=chat.with_and_without_ids,
    tokens=20,
    needs=["chat"],
    uses_generate=False,
    harm="loud",
    effect="chat leaves out token ids that were asked for, or adds them unasked",
)
def test_ids_only_on_request(server: Server, target: Target, case: Case) -> None:
    """The prompt's ids and each choice's ids come when they are asked for, and only then."""
    for reply in server.send(case):
        if reply.readable:
            asked, check = reply.request.asks_for_ids, expect(reply, cause=target.dialect.outdated)
            check.equal("choices with token ids", observed=len(reply.completions), expected=len(reply.indexes) * asked)
            check.equal("prompt ids came", observed=bool(reply.echoed_prompt), expected=asked)


@clause(
    "chat.logprobs-on-request",
    cases=chat.with_and_without_logprobs,
    tokens=20,
    needs=["chat"],
    uses_generate=False,
    harm="loud",
    effect="chat does not return one logprob per token, or returns logprobs unasked",
)
def test_logprobs_only_on_request(server: Server, case: Case) -> None:
    """A choice has one logprob for each generated token if logprobs are asked for, even when token ids are not.
    Otherwise its `logprobs` is null."""
    for reply in server.send(case):
        for choice in chat_choices(reply):
            due = reply.usage.completion_tokens if reply.usage and "logprobs" in reply.request.params else None
            observed = None if choice.logprobs is None else len(choice.logprobs)
            expect(reply).equal("number of logprobs", observed=observed, expected=due)


@clause(
    "chat.usage",
    cases=counted,
    tokens=20,
    needs=["chat"],
    uses_generate=False,
    harm="cosmetic",
    effect="chat's `usage` does not match the number of tokens",
)
def test_usage(server: Server, case: Case) -> None:
    """Usage counts the templated prompt once and the tokens of every choice, whether or not the ids are asked for."""
    with_ids, without = server.send(case)
    if not (with_ids.echoed_prompt and with_ids.completions):
        return
    prompt, generated = len(with_ids.echoed_prompt), sum(len(each.token_ids) for each in with_ids.completions)
    expect(with_ids).equal("usage", observed=with_ids.usage, expected=Usage(prompt, generated, prompt + generated))
    if [choice.finish_reason for choice in chat_choices(without)] == ["length"]:
        limit = without.request.params["max_tokens"]
        expect(without, with_ids).equal("usage", observed=without.usage, expected=Usage(prompt, limit, prompt + limit))


@clause(
    "chat.finish-reason",
    cases=chat.cut_and_ended,
    tokens=20,
    needs=["chat"],
    uses_generate=False,
    harm="silent",
    effect="chat answers end too early or too late",
)
def test_finish_reason(server: Server, target: Target, case: Case) -> None:
    """An answer that an EOS or a stop id ends says `stop`. Any other has `max_tokens` tokens and says `length`."""
    completions = server.complete(case)
    expect_due_endings(completions, target)
    for completion in completions:
        count, limit = len(completion.token_ids), completion.params["max_tokens"]
        if count < limit and could_have_stopped(completion, target):
            expect(completion).equal("finish reason", observed=completion.finish_reason, expected="stop")
        elif count != limit:
            expect(completion).equal("number of tokens", observed=count, expected=limit)
        elif not could_have_stopped(completion, target):
            expect(completion).equal("finish reason", observed=completion.finish_reason, expected="length")


@clause(
    "chat.ignore-eos",
    cases=chat.past_the_eos,
    tokens=10,
    needs=["chat", "model_facts"],
    uses_generate=False,
    harm="silent",
    effect="chat answers with `ignore_eos` do not run to `max_tokens`",
)
def test_ignore_eos(server: Server, target: Target, case: Case) -> None:
    """With `ignore_eos`, an answer runs on past an EOS to `max_tokens`, and says `length`."""
    for completion in server.complete(case):
        count, limit = len(completion.token_ids), completion.params["max_tokens"]
        if count != limit or not set(target.eos_ids).isdisjoint(completion.token_ids[:-1]):
            check = expect(completion, cause=target.dialect.outdated)
            if check.equal("number of tokens", observed=count, expected=limit):
                check.equal("finish reason", observed=completion.finish_reason, expected="length")


@clause(
    "chat.reasoning-tokens",
    cases=chat.unfinished_thoughts,
    tokens=10,
    needs=["reasoning_parser"],
    uses_generate=False,
    harm="silent",
    effect="reasoning tokens are missing from chat's ids, logprobs or `usage`",
)
def test_reasoning_is_part_of_the_output(server: Server, case: Case) -> None:
    """Under a reasoning parser, the ids, the logprobs and the usage cover the reasoning too."""
    for reply in server.send(case):
        for choice in chat_choices(reply):
            if reply.only and reply.usage and choice.reasoning and choice.finish_reason == "length":
                counts = [len(reply.only.token_ids), len(choice.logprobs or ()), reply.usage.completion_tokens]
                expected = [reply.request.params["max_tokens"]] * 3
                expect(reply).equal("numbers of ids, logprobs and tokens used", observed=counts, expected=expected)


@clause(
    "chat.earlier-reasoning",
    cases=chat.earlier_reasoning,
    tokens=20,
    needs=["chat", "chat_template"],
    uses_generate=False,
    harm="silent",
    effect="earlier turns' reasoning is kept or dropped differently than the chat template says",
)
def test_reasoning_of_earlier_turns(server: Server, target: Target, case: Case) -> None:
    """The chat template alone decides whether reasoning from before the latest user message stays in the prompt."""
    for reply in server.send(case):
        expect_reasoning_as_templated(reply, target)


@clause(
    "chat.tool-loop-reasoning",
    cases=chat.reasoning_in_tool_loops,
    tokens=60,
    needs=["chat_template", "reasoning"],
    uses_generate=False,
    harm="silent",
    effect="reasoning in a tool loop is kept or dropped differently than the template says",
)
def test_reasoning_within_a_tool_loop(server: Server, target: Target, case: Case) -> None:
    """Reasoning that the template keeps reaches the prompt, whether sent as `reasoning` or as `reasoning_content`."""
    for reply in server.send(case):
        expect_reasoning_as_templated(reply, target)


@clause(
    "chat.turns-extend",
    cases=chat.turns,
    tokens=30,
    needs=["chat", "chat_template"],
    uses_generate=False,
    harm="silent",
    effect="a turn's prompt does not begin with the tokens of the turn before",
)
def test_turns_extend_each_other(server: Server, target: Target, case: Case) -> None:
    """A turn's prompt starts with the prompt and the output of the turn before, as far as the chat template keeps them.
    If the template itself rewrites them, that is no failure, and the report has a note."""
    earlier = server.send_alone(case[0])
    for turn in case[1:]:
        replies = server.send(continuations(earlier, turn))
        for later in replies:
            expect_extension(earlier, later, target)
        if not replies:
            return
        earlier = replies[0]


@clause(
    "chat.megatron-fields",
    cases=chat.megatron_switches,
    tokens=20,
    needs=["megatron"],
    uses_generate=False,
    harm="loud",
    effect="Megatron's ids, logprobs or raw text are missing, misplaced or inconsistent",
)
def test_megatron_fields(server: Server, target: Target, case: Case) -> None:
    """Megatron puts ids, logprobs and raw text on the message, not the choice. `raw_text` comes only on request,
    `prevent_retokenization` turns the ids on too, and `generation_log_probs` repeats the choice's logprobs."""
    for reply in server.send(case):
        for choice in chat_choices(reply):
            check, message = expect(reply, cause=target.dialect.outdated), choice.message
            check.equal("fields on the choice", observed=choice.misplaced_fields, expected=[])
            check.equal(
                "raw_text came", observed="raw_text" in message, expected="return_raw_text" in reply.request.extra
            )
            if reply.request.asks_for_ids:
                check.equal("choices with token ids", observed=len(reply.completions), expected=1)
            if reply.only and choice.logprobs:
                check.equal(
                    "generation_log_probs", observed=message.get("generation_log_probs"), expected=choice.logprobs
                )
