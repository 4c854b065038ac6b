"""`reference.`: the logprobs are the model's. A server that is consistently wrong also agrees with itself."""

from collections.abc import Callable

from vllm_conformance.harness.clause import clause
from vllm_conformance.reference.causes import likely_cause
from vllm_conformance.reference.reference import Reference
from vllm_conformance.reference.scored import Scored
from vllm_conformance.rules.agreement import expect_close


def expect_like_the_reference(
    subject: str, sequences: list[Scored], differences: Callable[[Scored], list[float]], reference: Reference
) -> None:
    def diagnose(failing: list[int]) -> str | None:
        return likely_cause([sequences[index] for index in failing], sequences)

    comparisons = [each.comparison(differences(each)) for each in sequences]
    expect_close(subject, comparisons, reference.tolerance, diagnose)


@clause("reference.sampled", needs=["reference"])
def test_sampled_logprobs(reference: Reference) -> None:
    """Each generated token's logprob is the one that transformers gives it, in the server's logprobs mode."""
    expect_like_the_reference("logprobs against the reference", reference.outputs, Scored.own_differences, reference)


@clause("reference.alternatives", needs=["reference", "alternatives"])
def test_alternatives(reference: Reference) -> None:
    """The alternatives have the logprobs that transformers gives their ids, and include the model's best token."""

    def of_the_best(scored: Scored) -> list[float]:
        listing = zip(scored.scores.values, scored.scores.best, strict=True)
        chosen = "logprob_token_ids" in scored.source.request.params
        # A list cannot hold a token better than the best, so this difference has one sign even when all is well.
        return [
            max(best - max(row) - reference.tolerance.token / 2, 0)
            for row, best in listing
            if len(row) > 2 and not chosen
        ]

    expect_like_the_reference(
        "alternatives against the reference", reference.scored, Scored.alternative_differences, reference
    )
    unscaled = [each for each in reference.scored if not each.job.sampler]
    expect_like_the_reference("best listed against the reference's best", unscaled, of_the_best, reference)


@clause("reference.prompt", needs=["reference"])
def test_prompt_logprobs(reference: Reference) -> None:
    """Each prompt token's logprob is the one that transformers gives it."""
    expect_like_the_reference(
        "prompt logprobs against the reference", reference.prompts, Scored.own_differences, reference
    )
