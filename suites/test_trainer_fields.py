"""Fields that only trainers use: sampling masks, teacher scoring and trace replay."""

from vllm_conformance import (
    Case,
    Phase,
    Reply,
    Request,
    Server,
    Target,
    clause,
    cold,
    expect,
    expect_same_answers,
    not_applicable,
)
from vllm_conformance.checks.conditions import send_warm
from vllm_conformance.checks.endings import expect_ending
from vllm_conformance.checks.rescoring import expect_rescored
from vllm_conformance.families import teacher, traces
from vllm_conformance.families.errors.refusals import expect_refused
from vllm_conformance.families.sampling import masks
from vllm_conformance.families.teacher import expect_teacher_scores
from vllm_conformance.wire.completion import completions_of
from vllm_conformance.wire.masks import outputs_with_masks
from vllm_conformance.wire.traces import TRACE


@clause(
    "sampling.mask",
    needs=["sampling_mask"],
    harm="silent",
    effect="sampling masks are missing, malformed, or lack the sampled token",
)
def test_one_mask_per_token(replies: list[Reply]) -> None:
    """With `--return-sampling-mask`, generate gives one mask for each token, whole or streamed. A mask holds distinct
    ids, and the sampled token is one of them."""
    for reply in replies:
        for output, found in outputs_with_masks(reply):
            masks.expect_a_mask_for_each_token(output, found)


@clause(
    "sampling.mask-logprobs",
    needs=["sampling_mask"],
    harm="silent",
    effect="logprobs are not normalised over the sampling mask that comes with them",
)
def test_logprobs_are_normalised_over_the_mask(replies: list[Reply], target: Target) -> None:
    """The logprobs are normalised over the sampling mask: a listed token has a real logprob exactly if it is in the
    mask, and the probabilities of the mask's tokens add up to 1."""
    for output, found in masks.aligned(replies):
        if "logprob_token_ids" not in output.params:
            masks.expect_normalised(output, found, target)


@clause(
    "sampling.mask-exact",
    cases=masks.filtered,
    tokens=300,
    needs=["sampling_mask", "alternatives"],
    harm="silent",
    effect="sampling masks do not hold exactly the tokens that the filters keep",
)
def test_a_mask_is_what_the_filters_keep(server: Server, target: Target, case: Case) -> None:
    """Up to ties, a mask holds just the tokens that `top_k`, `top_p`, `min_p`, `allowed_token_ids` and `min_tokens`
    keep, whether or not its request asks for logprobs."""
    masks.expect_exact_masks(server, target, case)


@clause(
    "errors.mask-needs-top-k",
    cases=masks.without_top_k,
    needs=["sampling_mask"],
    phase=Phase.INVALID,
    private=True,
    harm="silent",
    effect="a request without `top_k` is answered, though this server's masks need one",
)
def test_a_mask_server_refuses_with_a_reason(server: Server, target: Target, case: Case) -> None:
    """A server that can return sampling masks only with `top_k` refuses a request without `top_k`. It does not pick a
    value itself."""
    if not case:
        not_applicable("this server returns masks without a top_k too", irrelevant=True)
    expect_refused(server, target, case)


@clause(
    "logprobs.teacher",
    cases=teacher.short_prompts,
    tokens=100,
    needs=["teacher_scoring"],
    harm="silent",
    effect="teacher scores in `prompt_token_id_logprobs` are missing or wrong",
)
def test_teacher_scores(server: Server, target: Target, case: Case) -> None:
    """`prompt_token_id_logprobs` has a row for each prompt token after `prompt_logprob_start`. A row holds the logprobs
    of the ids that `prompt_logprob_token_ids` lists for that position, in the same order. Padding is minus infinity."""
    expect_teacher_scores(server, target, case, lambda asked, _: server.send([*map(cold, asked)]))


@clause(
    "logprobs.teacher-cached",
    cases=teacher.cached_prompts,
    needs=["teacher_scoring", "prefix_cache"],
    quiet=True,
    harm="silent",
    effect="teacher scores are missing or wrong when the prompt is cached",
)
def test_teacher_scores_of_a_cached_prompt(server: Server, target: Target, case: Case) -> None:
    """`prompt_token_id_logprobs` is also right for a prompt that is in the prefix cache, whether its rows start inside
    the cached part or after it."""
    expect_teacher_scores(server, target, case, lambda asked, earlier: send_warm(server, asked, earlier))


@clause(
    "logprobs.teacher-chunked",
    cases=teacher.chunked_prompts,
    needs=["teacher_scoring", "chunked_prefill"],
    quiet=True,
    harm="silent",
    effect="teacher scores are missing or wrong when prefill is chunked",
)
def test_teacher_scores_across_chunks(server: Server, target: Target, case: Case) -> None:
    """`prompt_token_id_logprobs` is also right for a prompt whose prefill is cut into chunks, wherever its rows
    start."""

    def each_alone(asked: list[Request], _: Request) -> list[Reply]:
        """A neighbour would move the cut."""
        return [server.send_alone(cold(request)) for request in asked]

    expect_teacher_scores(server, target, case, each_alone)


@clause(
    "sampling.trace",
    cases=traces.overruling,
    tokens=100,
    needs=["trace_replay"],
    harm="silent",
    effect="outputs do not follow `trace_decode_token_ids`",
)
def test_the_output_is_the_trace(server: Server, case: Case) -> None:
    """With `trace_decode_token_ids`, the output is that trace, up to `max_tokens`, with finish reason `length`. No
    filter, EOS or stop changes it."""
    for output in server.complete(case):
        due = output.params[TRACE][: output.params["max_tokens"]]
        if expect(output).equal("token ids", observed=output.token_ids, expected=due):
            expect_ending(output, tokens=len(due), reason="length")


@clause(
    "logprobs.trace",
    cases=traces.neutral,
    tokens=100,
    needs=["trace_replay", "unfiltered", "prompt_logprobs"],
    harm="silent",
    effect="the tokens of a replayed trace have the wrong logprobs",
)
def test_a_trace_has_the_models_logprobs(server: Server, target: Target, case: Case) -> None:
    """A replayed token and its alternatives have the logprobs that they get when the trace is scored as a prompt."""
    expect_rescored(server, target, [each for each in server.complete(case) if each.token_ids == each.params[TRACE]])


@clause(
    "isolation.trace",
    cases=traces.with_neighbours,
    needs=["trace_replay", "alternatives"],
    quiet=True,
    harm="silent",
    effect="replaying a trace changes the answers of other requests",
)
def test_a_trace_stays_in_its_request(server: Server, target: Target, case: Case) -> None:
    """A request without a trace gets the same answer before, during and after a batch of requests with
    `trace_decode_token_ids`."""
    replays, others = [each for each in case if TRACE in each.params], [x for x in case if TRACE not in x.params]
    before = server.send(others)
    beside = server.send(replays + others)[len(replays) :]
    after = server.send(2 * others)
    pairs = list(zip(3 * before, beside + after, strict=True))
    for first, again in pairs:
        if first.request.favoured_ids and len(both := completions_of([again, first])) == 2:
            expect(*both).equal("forced ids around traces", observed=both[0].token_ids, expected=both[1].token_ids)
    expect_same_answers("around traces", pairs, target)
