"""`finish.`: an output ends exactly when that is due, and says why."""

from vllm_conformance import Case, Completion, Server, Target, clause, expect, expect_accepted
from vllm_conformance.checks.conditions import send_counted
from vllm_conformance.checks.endings import (
    could_have_stopped,
    expect_due_text,
    expect_ending,
    forced,
    plain_reason,
    stop_ids,
    token_limit,
    tokens_to_a_stop_string,
)
from vllm_conformance.checks.streams import expect_no_error, expect_scored
from vllm_conformance.families import finish
from vllm_conformance.families.finish import stop_reasons_of
from vllm_conformance.wire.completion import completions_of


@clause(
    "finish.length",
    uses_generate=False,
    harm="silent",
    effect="outputs do not end exactly at `max_tokens`",
)
def test_length_exactly_when_due(completions: list[Completion], target: Target) -> None:
    """An output never exceeds `max_tokens`, and reaches it unless something stops it. Its finish reason is `length`
    exactly when it ends for that reason."""
    for completion in completions:
        count, limit, reason = len(completion.token_ids), token_limit(completion, target), plain_reason(completion)
        # A server may cap an omitted `max_tokens`; `finish.omitted-max-tokens` judges that.
        if "max_tokens" not in completion.params and reason == "length" and count <= limit:
            continue
        # A configured `max_new_tokens` also caps one that is given, except on generate.
        if reason == "length" and limit > count == target.output_cap and completion.request.route != "generate":
            continue
        check = expect(completion, where=f"finish_reason {reason}")
        if reason == "length" or count > limit:
            check.equal("number of tokens", observed=count, expected=limit)
        elif not (reason == "stop" and could_have_stopped(completion, target)):
            detected = reason == "repetition" and "repetition_detection" in completion.params
            if not detected and not stop_ids(completion, target).intersection(completion.token_ids[-1:]):
                expect(completion).equal("finish reason", observed=reason, expected="length")


@clause("finish.stop", harm="silent", effect="outputs run past their EOS or stop id")
def test_stop_exactly_when_due(completions: list[Completion], target: Target) -> None:
    """The first EOS or stop id is the output's last token, and the finish reason is then `stop`."""
    for completion in completions:
        stops = stop_ids(completion, target)
        first = next((index for index, token_id in enumerate(completion.token_ids) if token_id in stops), None)
        if first is None or first < completion.params.get("min_tokens", 0):
            continue
        if expect(completion).equal("number of tokens", observed=len(completion.token_ids), expected=first + 1):
            expect(completion).equal("finish reason", observed=plain_reason(completion), expected="stop")


@clause("finish.stop-reason", harm="cosmetic", effect="`stop_reason` does not name what ended the output")
def test_stop_reason_names_the_cause(completions: list[Completion], target: Target) -> None:
    """On routes that return `stop_reason`, it is the stop id or stop string that ended the output. It is null for the
    tokenizer's EOS and for finish reason `length`."""
    for completion in completions:
        if not (completion.token_ids and target.dialect.has_stop_reason(completion.request.route)):
            continue
        last = completion.token_ids[-1]
        causes: list[int | str | None] = []
        if completion.finish_reason == "length" and last not in stop_ids(completion, target):
            causes = [None] if not completion.request.stop_strings or completion.stop_reason is None else []
        elif completion.finish_reason == "stop" and could_have_stopped(completion, target):
            causes = [*completion.request.stop_strings, *stop_reasons_of(last, completion, target)]
        if causes:
            expected = " or ".join("null" if cause is None else repr(cause) for cause in causes)
            observed = completion.stop_reason
            expect(completion).that("stop_reason", observed in causes, expected=expected, observed=observed)


@clause(
    "finish.eos",
    cases=finish.forced_eos,
    tokens=25,
    needs=["model_facts"],
    harm="silent",
    effect="outputs do not end with their EOS token",
)
def test_every_eos_ends_the_output(server: Server, case: Case) -> None:
    """Each of the model's EOS ids ends the output, as its last token, with finish reason `stop`."""
    for completion in forced(server.complete(case)):
        expect_ending(completion, tokens=1, reason="stop")


@clause(
    "finish.stop-id",
    cases=finish.forced_stop_ids,
    tokens=40,
    harm="silent",
    effect="outputs do not end exactly at their stop id",
)
def test_every_stop_id_ends_the_output(server: Server, case: Case) -> None:
    """Any of the request's stop ids ends the output, with finish reason `stop`. One in the prompt does not."""
    for completion in forced(server.complete(case)):
        if completion.request.favoured_ids[0] in completion.params.get("stop_token_ids", ()):
            expect_ending(completion, tokens=1, reason="stop")
        else:
            expect_ending(completion, tokens=completion.params["max_tokens"], reason="length")


@clause(
    "finish.stop-string",
    cases=finish.forced_stop_strings,
    tokens=60,
    needs=["stop_strings"],
    harm="silent",
    effect="outputs do not end exactly at their stop string",
    harm_by_subject={"text": ("silent", "the text of a reply is not cut exactly at its stop string")},
)
def test_stop_string_ends_the_output(server: Server, target: Target, case: Case) -> None:
    """A stop string ends the output, with `stop`, at the token that completes it. Chat's text is cut before it."""
    for completion in forced(server.complete(case)):
        if count := tokens_to_a_stop_string(completion, target):
            expect_ending(completion, tokens=count, reason="stop")
        else:
            expect_ending(completion, tokens=token_limit(completion, target), reason="length")
        expect_due_text(completion, target)


@clause(
    "finish.inside-a-draft",
    cases=finish.stops_inside_drafts,
    tokens=100,
    needs=["speculation"],
    quiet=True,
    harm="silent",
    effect="with speculative decoding, outputs do not end exactly at their stop or limit",
)
def test_nothing_follows_a_drafted_stop(server: Server, target: Target, case: Case) -> None:
    """With speculative decoding, a stop string, stop id, EOS or `max_tokens` may fall among the tokens of an accepted
    draft. The ids, the logprobs and the text still end there, streamed or not."""
    replies = send_counted(server, case, finish.ACCEPTED_TOKENS) or []
    for completion in forced(completions_of(filter(expect_no_error, replies))):
        tokens, reason = finish.due_after_drafts(completion, target)
        expect_ending(completion, tokens, reason)
        if len(completion.token_ids) == tokens and expect_scored(completion) and completion.request.stop_strings:
            expect_due_text(completion, target)


@clause(
    "finish.immediate-stop",
    cases=finish.immediate_stops,
    tokens=30,
    harm="silent",
    effect="an output that should stop on its first token loses it or runs on",
)
def test_immediate_stop(server: Server, case: Case) -> None:
    """A stop on the very first token still returns that token, with finish reason `stop`."""
    for completion in forced(server.complete(case)):
        expect_ending(completion, tokens=1, reason="stop")


@clause(
    "finish.stop-on-last-token",
    cases=finish.stops_on_the_last_token,
    tokens=30,
    harm="silent",
    effect="outputs that stop on their last allowed token lose it or say `length`",
)
def test_stop_wins_over_length(server: Server, case: Case) -> None:
    """A stop on the last token that `max_tokens` allows gives `stop`, not `length`."""
    for completion in forced(server.complete(case)):
        expect_ending(completion, tokens=completion.params["max_tokens"], reason="stop")


@clause(
    "finish.min-tokens",
    cases=finish.delayed_stops,
    tokens=50,
    needs=["logit_bias"],
    harm="silent",
    effect="outputs stop before `min_tokens`, or cannot stop right after it",
)
def test_min_tokens(server: Server, case: Case) -> None:
    """No EOS, stop id or stop string ends the output within its first `min_tokens` tokens; the next token can."""
    control, *replies = server.send(case)
    if control.only and control.only.token_ids == control.request.params["stop_token_ids"]:
        for completion in forced(completions_of(replies)):
            expect_ending(completion, tokens=completion.params["min_tokens"] + 1, reason="stop")


@clause(
    "finish.min-tokens-alone",
    cases=finish.long_minimums,
    needs=["logit_bias"],
    private=True,
    harm="silent",
    effect="without `max_tokens`, outputs are shorter than `min_tokens`",
)
def test_min_tokens_without_max_tokens(server: Server, target: Target, case: Case) -> None:
    """`min_tokens` may be large while `max_tokens` is omitted."""
    for reply in server.send(case):
        if expect_accepted(reply) and reply.only:
            minimum = reply.request.params["min_tokens"]
            expect(reply.only).at_least("number of tokens", observed=len(reply.only.token_ids), limit=minimum)


@clause(
    "finish.ignore-eos",
    cases=finish.ignored_eos,
    tokens=30,
    needs=["model_facts"],
    harm="silent",
    effect="outputs with `ignore_eos` end at the wrong token",
)
def test_ignore_eos(server: Server, case: Case) -> None:
    """With `ignore_eos`, no EOS id ends the output, but the request's own stop ids still do."""
    for completion in forced(server.complete(case)):
        if completion.request.favoured_ids[0] in completion.params.get("stop_token_ids", ()):
            expect_ending(completion, tokens=1, reason="stop")
        else:
            expect_ending(completion, tokens=completion.params["max_tokens"], reason="length")


@clause(
    "finish.omitted-max-tokens",
    cases=finish.unlimited_outputs,
    tokens=200,
    harm="silent",
    effect="outputs without `max_tokens` do not run to the end of the context",
)
def test_omitted_max_tokens(server: Server, target: Target, case: Case) -> None:
    """Without `max_tokens`, an output that does not stop runs on to the end of the context."""
    for completion in forced(server.complete(case)):
        expect_ending(completion, tokens=target.context_length - len(completion.prompt_ids), reason="length")


@clause(
    "finish.context-limit",
    cases=finish.outputs_at_the_context_limit,
    tokens=100,
    harm="silent",
    effect="outputs that should fill the context end too early or too late",
)
def test_context_limit(server: Server, target: Target, case: Case) -> None:
    """When `max_tokens` reaches or passes the context limit, prompt and output together fill the context exactly, and
    the finish reason is `length`."""
    for completion in forced(server.complete(case)):
        expect_ending(completion, tokens=token_limit(completion, target), reason="length")
